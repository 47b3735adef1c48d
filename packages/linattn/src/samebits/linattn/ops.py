"""The public functions."""

from typing import NamedTuple

from torch import Tensor

from samebits.core.fast_path import fast_path
from samebits.core.outputs import check_out
from samebits.linattn.cache import Slots, StateCache, checked_append
from samebits.linattn.calls import Attend
from samebits.linattn.checks import checked_call
from samebits.linattn.steps import APPEND, ATTEND


class Checkpoints(NamedTuple):
    """The states along each sequence, which a call with `checkpoint_every` returns.

    `states[offsets[i] + j]` is sequence i's state before its token `j * checkpoint_every`.

    Attributes:
        states: `[tokens // checkpoint_every + N, HV, V, K]`, with no gradient. Unused rows are 0.
        offsets: `[N + 1]` in int64, where each sequence's states start.
    """

    states: Tensor
    offsets: Tensor


class Result(NamedTuple):
    """What `gdn`, `kda` and `gdn2` return.

    Attributes:
        output: in v's shape and dtype.
        final_state: `[N, HV, V, K]` with `output_final_state`, and otherwise None.
        checkpoints: None without `checkpoint_every`.
    """

    output: Tensor
    final_state: Tensor | None
    checkpoints: Checkpoints | None


@fast_path
def gdn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    checkpoint_every: int | None = None,
    cache: StateCache | None = None,
    slots: Slots | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    save_states: bool = False,
    validate: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Result:
    """Gated DeltaNet's linear attention: the delta rule, with one decay for each head.

    Each value head has a state `S` of `K` by `V`. For each token, `S' = exp(g) S`,
    `u = beta (v - S'^T k)`, `S = S' + k u^T`, and the output is `scale S^T q`. States are passed
    and returned transposed, as `[N, HV, V, K]`, for N sequences and HV value heads.

    Args:
        q, k: `[B, T, H, K]`. Value head j uses head `j // (HV / H)`. The kernels take bfloat16 and
            float16; float32 and float64 run on the reference.
        v: `[B, T, HV, V]`, of the same dtype. The output is like it.
        g, beta: `[B, T, HV]`. g is the logarithm of the decay, and may be `-inf`.
        cu_seqlens: `[N + 1]` offsets of sequences packed as `[1, T, ...]` or `[T, ...]`. Tokens
            past the last offset are padding, with zero output and gradients.
        scale: `K ** -0.5` by default.
        initial_state: `[N, HV, V, K]`, the state before each sequence's first token. None is zeros.
        output_final_state: also return the float32 state after each sequence's last token.
        checkpoint_every: also return the state before every nth token; a multiple of `chunk_size`.
        cache: continues the sequences that it holds, and is updated. Such a call has no gradient.
        slots: each sequence's slot in the cache, or -1 for padding. By default sequence i has i.
        use_qk_l2norm_in_kernel: divide q and k by `sqrt(sum(x^2) + 1e-6)`.
        use_gate_in_kernel: the gate is `-exp(A_log) * softplus(g + dt_bias)`, or with a
            `lower_bound`, `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
        A_log, dt_bias: `[HV]`; 0 by default.
        use_beta_sigmoid_in_kernel: take the sigmoid of beta, doubled if `allow_neg_eigval`.
        save_states: keep each chunk's state for backward, which otherwise recomputes it.
        validate: on a GPU, wait and raise for bad offsets or slots; else their output is NaN.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the output. Such a call has no gradient.
    """
    call = checked_call(
        "gdn",
        (q, k, v, g, beta, None),
        cu_seqlens=cu_seqlens,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        checkpoint_every=checkpoint_every,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        save_states=save_states,
        validate=validate,
    )
    return _run("gdn", call, v, cache, slots, backend, out)


@fast_path
def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    checkpoint_every: int | None = None,
    cache: StateCache | None = None,
    slots: Slots | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    save_states: bool = False,
    validate: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Result:
    """Kimi Delta Attention: `gdn` with a decay for each key channel.

    The result, and the arguments not listed here, are those of `gdn`.

    Args:
        g: `[B, T, HV, K]`, the logarithm of the decay.
        dt_bias: `[HV, K]` or `[HV * K]`.
    """
    call = checked_call(
        "kda",
        (q, k, v, g, beta, None),
        cu_seqlens=cu_seqlens,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        checkpoint_every=checkpoint_every,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        save_states=save_states,
        validate=validate,
    )
    return _run("kda", call, v, cache, slots, backend, out)


@fast_path
def gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    checkpoint_every: int | None = None,
    cache: StateCache | None = None,
    slots: Slots | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    save_states: bool = False,
    validate: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Result:
    """Gated DeltaNet 2: `kda` with separate gates for erasing and writing, in place of beta.

    Its update is `u = w * v - S'^T (b * k)`. The result, and the arguments not listed here, are
    those of `kda`.

    Args:
        b: `[B, T, HV, K]`, the erase gate.
        w: `[B, T, HV, V]`, the write gate.
    """
    call = checked_call(
        "gdn2",
        (q, k, v, g, b, w),
        cu_seqlens=cu_seqlens,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        checkpoint_every=checkpoint_every,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        save_states=save_states,
        validate=validate,
    )
    return _run("gdn2", call, v, cache, slots, backend, out)


def _run(
    rule: str,
    call: Attend,
    v: Tensor,
    cache: StateCache | None,
    slots: Slots | None,
    backend: str | None,
    out: Tensor | None,
) -> Result:
    """`v` is the caller's, which may lack the batch dimension of the call's."""
    checkpoints = None
    if out is not None:
        check_out(out, v.shape, v.dtype, v.device)
    given = () if out is None else (out,)
    if cache is not None:
        appended = checked_append(cache, rule, call, slots, backend)
        output, final_state = APPEND[rule](appended, cache.backend, given)
    elif slots is not None:
        raise ValueError("slots are places in a cache, and no cache was given")
    else:
        output, final_state, states, offsets, _, _ = ATTEND[rule](call, backend, given)
        if states is not None and offsets is not None:
            checkpoints = Checkpoints(states, offsets)
    return Result(output if output.ndim == v.ndim else output.squeeze(0), final_state, checkpoints)
