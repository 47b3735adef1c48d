"""FLA's six delta-rule functions, under their signatures and layouts.

States are K-major unless `state_v_first`. Each `fused_recurrent_` function runs the arithmetic of
its `chunk_` twin, but a plain state tensor continues a sequence exactly only from a chunk boundary:
for decode with the bits of training, use `StateCache`.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from samebits.linattn.contract import CHUNK
from samebits.linattn.ops import Result, gdn, gdn2, kda

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn2",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn2",
    "fused_recurrent_kda",
]

Outputs = tuple[Any, ...]  # the output, the final state or None, and any intermediate states

_CHUNK_SIZES = (16, 32, CHUNK)  # FLA's, which give the same result but for rounding
_GATE_OPTIONS = ("A_log", "dt_bias", "lower_bound")
_KEYWORDS = {
    *_GATE_OPTIONS,
    "use_gate_in_kernel",
    "transpose_state_layout",
    "chunk_size",
    "backend",
}
# These help FLA's kernels or allow it a shortcut, and don't change what is computed.
_HINTS = ("cu_seqlens_cpu", "chunk_indices", "safe_gate", "use_graph", "max_num_seqs")


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Outputs:
    """FLA's function of this name, with its arguments, run by `samebits.linattn.gdn`.

    States are `[N, HV, K, V]`, or `[N, HV, V, K]` with `state_v_first`. Arguments that only tune
    FLA's kernels, such as `cu_seqlens_cpu`, are accepted and have no effect.

    Returns:
        `(output, final_state)`, and then each chunk's state if `return_intermediate_states`.
            `final_state` is None without `output_final_state`.

    Raises:
        NotImplementedError: for a `cp_context`, since a sequence runs on one device.
        TypeError: for a keyword that isn't supported.
    """
    return _call(
        gdn,
        (q, k, v, g, beta),
        kwargs,
        typed_as=q,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        disable_recompute=disable_recompute,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Outputs:
    """FLA's function of this name. It computes as `chunk_gated_delta_rule` does.

    Passing the state on token by token doesn't give training's bits: use a `StateCache` for that.

    Args:
        gk: a decay for each key channel, which makes the rule KDA.
        gv: not supported. It raises `NotImplementedError`.

    Returns:
        `(output, final_state)`.
    """
    if gv is not None:
        raise NotImplementedError("gv isn't supported: no rule here decays by value channel")
    if use_gate_in_kernel and (g is None or gk is not None):
        raise ValueError("use_gate_in_kernel needs g, and no gk")
    if beta is None:
        beta, use_beta_sigmoid_in_kernel, allow_neg_eigval = v.new_ones(v.shape[:-1]), False, False
    if gk is not None:
        g = gk if g is None else gk.float() + g[..., None]
    return _call(
        gdn if gk is None else kda,
        (q, k, v, v.new_zeros(v.shape[:-1]) if g is None else g, beta),
        kwargs,
        typed_as=v,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Outputs:
    """FLA's function of this name, with its arguments, run by `samebits.linattn.kda`.

    States, results and errors are as in `chunk_gated_delta_rule`.
    """
    return _call(
        kda,
        (q, k, v, g, beta),
        kwargs,
        typed_as=q,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        disable_recompute=disable_recompute,
        return_intermediate_states=return_intermediate_states,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cp_context=cp_context,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Outputs:
    """FLA's function of this name. It computes as `chunk_kda` does, and returns the same pair."""
    return _call(
        kda,
        (q, k, v, g, beta),
        kwargs,
        typed_as=v,
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
    )


def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: Any = None,
    **kwargs: Any,
) -> Outputs:
    """FLA's function of this name, with its arguments, run by `samebits.linattn.gdn2`.

    States, results and errors are as in `chunk_gated_delta_rule`.
    """
    return _call(
        gdn2,
        (q, k, v, g, b, w),
        kwargs,
        typed_as=q,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        cu_seqlens=cu_seqlens,
        lower_bound=lower_bound,
        disable_recompute=disable_recompute,
        return_intermediate_states=return_intermediate_states,
        state_v_first=state_v_first,
        cp_context=cp_context,
    )


def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Outputs:
    """FLA's function of this name. It computes as `chunk_gdn2` does, and returns the same pair."""
    return _call(
        gdn2,
        (q, k, v, g, b, w),
        kwargs,
        typed_as=v,
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        lower_bound=lower_bound,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
    )


def _call(
    function: Callable[..., Result],
    tokens: tuple[Tensor, ...],
    keywords: dict[str, Any],
    *,
    typed_as: Tensor,  # the input whose dtype FLA gives the output
    **arguments: Any,
) -> Outputs:
    if unknown := [name for name in keywords if name not in _KEYWORDS and name not in _HINTS]:
        raise TypeError(f"unsupported keyword arguments: {', '.join(unknown)}")
    arguments.update({name: value for name, value in keywords.items() if name not in _HINTS})
    if arguments.pop("cp_context", None) is not None:
        raise NotImplementedError("cp_context isn't supported: a sequence runs on one device")
    every = CHUNK if arguments.pop("return_intermediate_states", False) else None
    if (size := arguments.pop("chunk_size", CHUNK)) not in _CHUNK_SIZES:
        raise ValueError(f"chunk_size must be one of {_CHUNK_SIZES}, got {size}")
    if every not in (None, size):
        raise ValueError(f"chunk_size must be {CHUNK} with return_intermediate_states, got {size}")
    if not arguments.get("use_gate_in_kernel"):  # then FLA ignores these, and its layers pass them
        for name in _GATE_OPTIONS:
            arguments.pop(name, None)
    for name in ("A_log", "dt_bias"):  # FLA reads them flat, and Kimi's A_log is [1, 1, HV, 1]
        if isinstance(arguments.get(name), Tensor):
            arguments[name] = arguments[name].flatten()
    transposed = arguments.pop("transpose_state_layout", False)
    v_first = arguments.pop("state_v_first") or transposed

    def laid_out(state: Any) -> Any:
        return state.mT.contiguous() if isinstance(state, Tensor) and not v_first else state

    state, (_, k, v, *_) = arguments["initial_state"], tokens
    if not v_first and all(isinstance(x, Tensor) for x in (state, k, v)):
        sizes = [*k.shape[-1:], *v.shape[-1:]]
        if list(state.shape[-2:]) != sizes:
            raise ValueError(
                f"initial_state must end in [K, V], {sizes}, unless state_v_first; "
                f"got {list(state.shape)}"
            )
    arguments["initial_state"] = laid_out(arguments["initial_state"])
    arguments["save_states"] = arguments.pop("disable_recompute", False)
    tokens = (*_promoted(tokens[:3]), *tokens[3:])
    output, final_state, checkpoints = function(*tokens, **arguments, checkpoint_every=every)
    output = output.to(typed_as.dtype)
    if checkpoints is None:
        return output, laid_out(final_state)
    if arguments["cu_seqlens"] is None:
        shape = (len(output), -(-output.shape[1] // CHUNK))
    else:
        shape = (1, int(checkpoints.offsets[-1]))  # this size has to be read back
    states = checkpoints.states[: shape[0] * shape[1]].unflatten(0, shape)
    return output, laid_out(final_state), laid_out(states.to(k.dtype))


def _promoted(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """In the narrowest type that holds them all exactly. The rule refuses all but floats."""
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in tensors):
        return tensors
    dtype = reduce(torch.promote_types, (x.dtype for x in tensors))
    return tuple(x.to(dtype) for x in tensors)
