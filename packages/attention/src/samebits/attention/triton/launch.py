"""Describes a call to the kernels, and divides its sequences between prefill and decode."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.attention.calls import (
    Attended,
    Attention,
    AttentionGrad,
    Grads,
    count_key_rows,
    count_sequences,
)
from samebits.attention.triton import tiles
from samebits.attention.triton.backward import (
    QUERIES_A_RECORD,
    grad_kv_kernel,
    grad_q_kernel,
    grad_sinks_kernel,
)
from samebits.attention.triton.decode import (
    SEQUENCES_A_LAUNCH,
    Workspace,
    decode_kernel,
    fold_kernel,
)
from samebits.attention.triton.offsets import with_ascending_offsets
from samebits.attention.triton.prefill import CHANNELS_A_LAUNCH, prefill_kernel
from samebits.attention.triton.rows import pages_argument, strided_argument
from samebits.attention.triton.sequences import count_blocks, indices_argument, sequences_argument
from samebits.attention.triton.softmax import SEGMENT
from samebits.core.assembly import check_assembly
from samebits.core.availability import interpreting
from samebits.core.cuda import multiprocessors
from samebits.core.triton import Kernel, next_power_of_2

WORKSPACE_BYTES = 32 * 2**20  # unless one slot for each decoded query needs more
_MOST_DECODED = 16  # queries of one sequence
_LARGEST_STEP = 4096  # queries in all
_MOST_ROWS = 2**30 - 2**10  # the kernels add two counts of rows in int32


def unsupported(call: Attention) -> str | None:
    _, rows, heads, head_size = call.q.shape
    if call.q.dtype not in (torch.bfloat16, torch.float16):
        return f"q must be bfloat16 or float16, not {call.q.dtype}"
    if head_size % 8 or head_size > 256:
        return f"the head size must be a multiple of 8 up to 256, not {head_size}"
    if max(rows * heads, count_key_rows(call)) > _MOST_ROWS:
        return f"queries x heads, and keys, must each be at most {_MOST_ROWS}"
    if tiles.capability(call.q.get_device()) < 8:
        return "it needs compute capability 8.0 or later"
    return None


def attention(call: Attention, out: Attended) -> None:
    if call.q.numel() == 0 or count_sequences(call) == 0:
        out.result.zero_()
        out.lse.fill_(torch.inf)
        return
    call = with_ascending_offsets(call)
    pages, most_decoded = None, choose_most_decoded(call)
    if call.block_table is not None:
        pages = pages_argument(call.block_table, *call.k.shape[:2])
        if len(call.k) == 0:  # the kernels read page 0 in the place of a bad one
            page = call.k.new_zeros(1, *call.k.shape[1:])
            call = call._replace(k=page, v=page)
    inputs = _inputs(call) | {
        "dropped_keys": indices_argument(call.dropped_keys),
        "block_table": pages,
        "most_decoded": most_decoded,
    }
    outputs = {"result": strided_argument(out.result), "lse": out.lse, "sinks": call.sinks}
    if call.q.shape[1] > most_decoded:
        tile = _tiles(call).prefill
        if pages is not None:  # their addresses take registers
            tile = tile._replace(resident=min(tile.resident, 2))
        programs = _query_programs(call, tile)
        for channel in range(0, call.q.shape[3], CHANNELS_A_LAUNCH.value):
            _launch(prefill_kernel, programs, tile, **inputs, **outputs, channel=channel)
    if most_decoded > 0:
        _decode(call, inputs, outputs)


def choose_most_decoded(call: Attention) -> int:
    """Sequences of up to this many queries go to decode, which reads the keys once for each query.

    Prefill reads them once for all, but few sequences leave most SMs idle. No bit depends on this.
    """
    rows, sequences = call.q.shape[1], count_sequences(call)
    spare = 2 * multiprocessors(call.q.get_device()) // (sequences * call.k.shape[2])
    few = min(max(spare, 1), _MOST_DECODED)
    if rows <= few or (call.packed and rows <= min(sequences, _LARGEST_STEP)):
        return rows  # most likely a decode step, which then needs no prefill launch
    return few if call.packed and call.block_table is not None else 0


def _decode(call: Attention, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
    _, rows, heads, head_size = call.q.shape
    sequences, most_decoded = count_sequences(call), inputs["most_decoded"]
    tile, block_d = _tiles(call).decode, inputs["BLOCK_D"]

    queries = min(sequences, SEQUENCES_A_LAUNCH.value) * most_decoded
    queries = min(queries, rows) if call.packed else queries
    keys = min(count_key_rows(call), (call.window or _MOST_ROWS) + most_decoded)
    affordable = WORKSPACE_BYTES // (heads * block_d * 4)
    slots = max(queries, min(queries * (keys // SEGMENT.value + 2), affordable))
    items = slots * inputs["kv_heads"] * -(-inputs["ratio"] // tile.rows)
    programs = min(items, tile.resident * multiprocessors(call.q.get_device()))
    partials = slots * heads + programs * min(inputs["ratio"], tile.rows)
    # From Hopper on, the fold can begin before decode ends, and wait for it inside.
    overlap = not interpreting() and tiles.capability(call.q.get_device()) >= 9
    floats = partial(call.q.new_empty, dtype=torch.float32)
    workspace = {
        "workspace": Workspace(
            floats(partials),
            floats(partials),
            floats((partials, block_d)),
            call.q.new_empty((SEQUENCES_A_LAUNCH.value, 2), dtype=torch.int32),
        ),
        "slots": slots,
        "OVERLAP": overlap,
    }
    lanes = min(most_decoded, -(-rows // sequences)) if call.packed else rows
    for first in range(0, sequences, SEQUENCES_A_LAUNCH.value):
        _launch(decode_kernel, programs, tile, **inputs, **workspace, first_sequence=first)
        fold_kernel(
            (min(sequences - first, SEQUENCES_A_LAUNCH.value) * lanes * heads,),
            **workspace,
            **outputs,
            sequences=inputs["sequences"],
            first_sequence=first,
            lanes=lanes,
            heads=heads,
            head_size=head_size,
            BLOCK_D=block_d,
            num_warps=1,
            maxnreg=255,  # else ptxas puts the loads one after another
            launch_pdl=overlap,
        )


def attention_backward(call: AttentionGrad, out: Grads) -> None:
    if call.q.numel() == 0 or call.k.numel() == 0 or count_sequences(call) == 0:
        for gradient in out:
            if gradient is not None:
                gradient.zero_()
        return
    call = with_ascending_offsets(call)
    batches, heads, rows = call.lse.shape
    records = batches * rows // QUERIES_A_RECORD.value + count_sequences(call) + 1
    statistics = call.lse.new_zeros((records, heads, 2, QUERIES_A_RECORD.value))
    inputs = _inputs(call) | {"upstream": strided_argument(call.upstream), "statistics": statistics}
    result, grad_q, grad_k, grad_v = map(strided_argument, (call.result, *out[:3]))
    tile = _tiles(call).grad_q
    saved = {"result": result, "lse": call.lse.contiguous()}
    _launch(grad_q_kernel, _query_programs(call, tile), tile, **inputs, **saved, grad_q=grad_q)

    tile = _tiles(call).grad_kv
    programs = count_blocks(call, call.k.shape[1], tile.rows) * call.k.shape[2]
    # Registers hold one gradient of the widest heads, or both of the others.
    apart = inputs["BLOCK_D"] == 256
    for of_k, of_v in [(grad_k, None), (None, grad_v)] if apart else [(grad_k, grad_v)]:
        _launch(grad_kv_kernel, programs, tile, **inputs, grad_k=of_k, grad_v=of_v)

    if out.grad_sinks is not None:
        grad_sinks_kernel(
            (heads,),
            sinks=call.sinks,
            statistics=statistics,
            grad_sinks=out.grad_sinks,
            records=records,
            num_warps=8,
        )


def _inputs(call: Attention | AttentionGrad) -> dict[str, Any]:
    """What every kernel with a product takes."""
    (heads, head_size), kv_heads = call.q.shape[2:], call.k.shape[2]
    return {
        "q": strided_argument(call.q),
        "k": strided_argument(call.k),
        "v": strided_argument(call.v),
        "sequences": sequences_argument(call),
        "kv_heads": kv_heads,
        "ratio": heads // kv_heads,
        "head_size": head_size,
        "scale": call.scale,
        "softcap": call.softcap,
        "BLOCK_D": _block_d(call.q),
    }


def _block_d(q: Tensor) -> int:
    return max(next_power_of_2(q.shape[-1]), 64)


def _tiles(call: Attention | AttentionGrad) -> tiles.Tiles:
    return tiles.tiles_for(call.q.get_device(), _block_d(call.q))


def _query_programs(call: Attention | AttentionGrad, tile: tiles.Tile) -> int:
    (_, rows, heads, _), kv_heads = call.q.shape, call.k.shape[2]
    return count_blocks(call, rows * heads // kv_heads, tile.rows) * kv_heads


def _launch(kernel: Kernel, programs: int, tile: tiles.Tile, **arguments: Any) -> None:
    binary = kernel(
        (programs,),
        **arguments,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.step,
        STAGES=tile.stages,
        num_warps=tile.warps,
        num_stages=1,  # the loops that gain from more say so
        maxnreg=min(2048 // (tile.warps * tile.resident) // 8 * 8, 255),
    )
    if tile.rows >= 64 > tile.step:
        check_assembly(binary)
