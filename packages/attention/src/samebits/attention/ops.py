"""The public attention functions and their gradient."""

from typing import Any

from torch import Tensor

from samebits.attention.calls import (
    Attended,
    Attention,
    AttentionGrad,
    allocate_attended,
    allocate_grads,
)
from samebits.attention.checks import (
    Options,
    checked_attention,
    checked_paged_attention,
    with_unit_stride,
)
from samebits.attention.contract import ATTENTION
from samebits.attention.indices import check_values
from samebits.core.autocast import any_autocast, autocast_input
from samebits.core.fast_path import fast_path
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.core.outputs import check_out


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_range: Tensor | None = None,
    query_range: Tensor | None = None,
    dropped_keys: Tensor | None = None,
    validate: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Softmax attention, where a token has the same bits in training, prefill and decode.

    For each head it is `softmax(scale * q @ k.T) @ v`, and the result is like q. Tokens come before
    heads, unlike in PyTorch's `scaled_dot_product_attention`. If a sequence has fewer queries than
    keys, the queries are its last tokens.

    A row in no sequence, such as padding, may hold anything and gives zeros, as does a query that
    sees no key. Under autocast q, k, v and the sinks are first rounded to its dtype. Offsets and
    ranges are int32 or int64, on q's device.

    Args:
        q: `[B, T, H, D]`, in bfloat16, float16 or float32. If packed, `[T, H, D]` or a B of 1.
        k: `[B, L, G, D]`, or `[L, G, D]` if q is `[T, H, D]`. G divides H.
        v: like k.
        causal: whether a query sees only the keys up to its own.
        scale: above 0. None is `D ** -0.5`.
        window: how many keys a causal query sees, its own included.
        sinks: `[H]`, in q's dtype or float32. A logit for each head, which takes a share of the
            softmax and has no value.
        softcap: turns each logit x into `softcap * tanh(x / softcap)`.
        cu_seqlens: `[S + 1]`, the offsets of packed sequences in q.
        cu_seqlens_k: their offsets in k and v, if those differ.
        key_range: `[B, 2]`, the start and end of each entry's real keys in a padded batch.
        query_range: `[B, 2]`, likewise for the queries. None is every row, but in a causal call
            with `key_range` it is the rows that lie at real keys, if q is the last T of L tokens.
            So a static cache, whose queries lie before its unfilled part, needs both.
        dropped_keys: `[B]` or `[S]`, how many keys a sliding cache has dropped from the start of
            each sequence. The bits depend on a key's position in its whole sequence.
        validate: raises `ValueError` for a bad offset or range. This waits for the GPU. On a CPU,
            offsets that descend always raise.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the result, which has q's shape. Such a call has no gradient.
    """
    if any_autocast():
        q, k, v, sinks = map(autocast_input, (q, k, v, sinks))
    options = Options(causal, scale, window, sinks, softcap, validate)
    layout = (cu_seqlens, cu_seqlens_k, key_range, query_range, dropped_keys)
    run = _fast_attention if getattr(q, "is_cuda", False) else _attention
    return run(q, k, v, layout, options, backend, out)


def paged_attention(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    validate: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`attention` whose keys and values are in a paged cache, with the same bits and no gradient.

    Call `write_kv` for the new tokens first. The result is like q, and the options not listed here
    are those of `attention`.

    Args:
        q: `[T, H, D]` with `cu_seqlens`, and otherwise `[S, H, D]` or `[S, T, H, D]`.
        key_pages: `[P, page_size, G, D]`, in any strides. The page size is a multiple of 16.
        value_pages: like key_pages.
        block_table: `[S, pages]`, each sequence's pages in order. An entry that no query sees may
            be anything. Otherwise a page outside the pool gives NaN to the queries that see it.
        kv_lengths: `[S]`, each sequence's keys, those of the queries included. A padded step has 0.
        cu_seqlens: `[S + 1]`, the offsets of the sequences' queries. Rows past the last are zeros.
        validate: raises on a bad offset, length or page. This waits for the GPU.
    """
    if any_autocast():
        q, sinks = autocast_input(q), autocast_input(sinks)
    options = Options(causal, scale, window, sinks, softcap, validate)
    layout = (block_table, kv_lengths, cu_seqlens)
    run = _fast_paged_attention if getattr(q, "is_cuda", False) else _paged_attention
    return run(q, key_pages, value_pages, layout, options, backend, out)


def _attention(
    q: Any, k: Any, v: Any, layout: tuple[Any, ...], options: Options, backend: Any, out: Any
) -> Tensor:
    return _run(_ATTENTION, checked_attention(q, k, v, options, *layout), q, backend, out)


def _paged_attention(
    q: Any, k: Any, v: Any, layout: tuple[Any, ...], options: Options, backend: Any, out: Any
) -> Tensor:
    call = checked_paged_attention(q, k, v, options, *layout)
    return _run(_PAGED_ATTENTION, call, q, backend, out)


# On a CPU, looking for a plan would add a sixth to a decode step.
_fast_attention, _fast_paged_attention = fast_path(_attention), fast_path(_paged_attention)


def _run(
    op: Op[Attention, Attended], call: Attention, q: Tensor, backend: str | None, out: Tensor | None
) -> Tensor:
    """The caller's q may lack a dimension of the call's, and then so does the result."""
    missing = 0 if call.packed else 1
    if out is None:
        result = op(call, backend).result
        return result if q.ndim == 4 else result.squeeze(missing)
    check_out(out, q.shape, q.dtype, q.device)
    op(call, backend, (out if q.ndim == 4 else out.unsqueeze(missing),))
    return out


def _input_gradients(backward: Backward[Attention, Attended]) -> dict[str, Tensor | None]:
    call = backward.call
    # A saved-tensor hook may hand a tensor back in other strides.
    upstream, q, k, v = map(with_unit_stride, (backward.grads.result, call.q, call.k, call.v))
    result, lse = backward.out.result.contiguous(), backward.out.lse.contiguous()
    shared = (getattr(call, name) for name in AttentionGrad._fields[6:])
    grads = backward.run(AttentionGrad(upstream, result, lse, q, k, v, *shared))
    return dict(zip(("q", "k", "v", "sinks"), grads, strict=True))


_STEP = Step("attention", allocate_attended, check_values)
_RANGES = ("query_starts", "query_ends", "key_starts", "key_ends")
_GRADIENT = Gradient(
    Step("attention_backward", allocate_grads),
    _input_gradients,
    saves=("q", "k", "v", "sinks", *_RANGES, "result", "lse"),
    constants=("lse",),
)
_ATTENTION = Op(ATTENTION, "attention", _STEP, _GRADIENT)
_PAGED_ATTENTION = Op(ATTENTION, "paged_attention", _STEP)
