"""The forward pass. A cached call recomputes each open chunk as training would, and extends it."""

import triton
import triton.language as tl

from samebits.core.triton import Kernel
from samebits.linattn.calls import Append, Appended, Attend, Attended
from samebits.linattn.triton.inputs import Inputs, activated_inputs
from samebits.linattn.triton.plan import (
    checkpoint_offsets,
    chunk_of,
    fill_padding,
    load_sequence,
    make_plan,
)
from samebits.linattn.triton.prepare import prepare
from samebits.linattn.triton.scan import scan
from samebits.linattn.triton.tiles import (
    CHUNK,
    Chunk,
    View,
    load_rows,
    load_scalars,
    pool_view,
    store_rows,
    store_scalars,
    view,
)


def attend(call: Attend, out: Attended) -> None:
    plan = make_plan(call, call.checkpoint_every)
    scan(
        prepare(activated_inputs(call), plan, call.scale),
        plan,
        call.initial_state,
        output=out.output,
        final=out.final_state,
        checkpoints=out.checkpoint_states,
        checkpoint_every=call.checkpoint_every,
        saved_states=out.saved_states,
        saved_updates=out.saved_updates,
    )
    fill_padding(plan, out.output)
    if out.checkpoint_offsets is not None:
        out.checkpoint_offsets.copy_(checkpoint_offsets(plan))


def append(call: Append, out: Appended) -> None:
    plan, x = make_plan(call), activated_inputs(call)
    cached_w = call.held_b if call.held_w is None else call.held_w
    cached = Inputs._make((None, call.held_k, call.held_v, call.held_g, call.held_b, cached_w))
    prepared = prepare(x, plan, call.scale, cached=cached)
    scan(prepared, plan, call.states, output=out.output, final=out.final_state, commit=True)
    fill_padding(plan, out.output)
    sequences, heads = len(plan.sequences) - 1, x.v.shape[2]
    if sequences and x.v.numel():
        _append_to_cache(
            (sequences * heads,),
            **{name: view(getattr(x, name)) for name in "kvgbw"},
            **{f"cached_{name}": pool_view(getattr(cached, name)) for name in "kvgbw"},
            sequences=plan.sequences,
            lengths=call.lengths,
            length_stride=call.lengths.stride(0),
            heads=heads,
            group=heads // x.k.shape[2],
            K=x.k.shape[3],
            V=x.v.shape[3],
            CHANNEL_GATES=x.g.ndim == 4,
            GDN2=x.b.ndim == 4,
            num_stages=1,
        )


@Kernel
def _append_to_cache(
    k: View,
    v: View,
    g: View,
    b: View,
    w: View,
    cached_k: View,
    cached_v: View,
    cached_g: View,
    cached_b: View,
    cached_w: View,
    sequences: tl.tensor,
    lengths: tl.tensor,
    length_stride: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    CHANNEL_GATES: tl.constexpr,
    GDN2: tl.constexpr,
) -> None:
    """Grid: sequences x value heads. A program appends the new rows that lie past the last chunk
    boundary to the cache. Head 0 advances the slot's length."""
    sequence, head = load_sequence(sequences, tl.program_id(0) // heads), tl.program_id(0) % heads
    if (sequence.slot < 0) | (sequence.length == 0):
        return
    source = chunk_of(sequence, (sequence.cached + sequence.length) // CHUNK)
    target = Chunk(sequence.slot, 0, source.cached, source.count, sequence.slot)
    if head % group == 0:
        _copy(k, cached_k, source, target, head // group, K, True)
    _copy(v, cached_v, source, target, head, V, True)
    _copy(g, cached_g, source, target, head, K, CHANNEL_GATES)
    _copy(b, cached_b, source, target, head, K, GDN2)
    if GDN2:
        _copy(w, cached_w, source, target, head, V, True)
    if head == 0:
        tl.atomic_add(lengths + sequence.slot * length_stride, sequence.length, sem="relaxed")


@triton.jit
def _copy(
    x: View,
    cached: View,
    source: Chunk,
    target: Chunk,
    head: tl.tensor,
    WIDTH: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> None:
    if PER_CHANNEL:
        for start in range(0, WIDTH, 64):
            column = start + tl.arange(0, 64)
            store_rows(
                cached, target, head, column, load_rows(x, None, source, head, column, WIDTH), WIDTH
            )
    else:
        store_scalars(cached, target, head, 0, load_scalars(x, None, source, head))
