"""Chooses between the two forward kernels, and plans the grid. Nothing here changes a bit."""

import importlib
from functools import lru_cache

import torch

from samebits.attention.calls import Attended, Attention, count_key_rows, count_sequences
from samebits.attention.cuda.fields import indices_fields, problem_fields
from samebits.core.cuda import Fields, launch, multiprocessors

_C = importlib.import_module("samebits.attention._C")

_HEAD_SIZES = (64, 128, 256)
_MOST_ROWS = 2**29  # the kernels count in int32
_SEGMENT_KEYS = 1024  # kSegmentKeys
_SHARED_COLUMNS = 64  # of a prefill tile's total; the others are in the workspace
_DECODE_ROWS = 16  # kRows
_LARGEST_CLUSTER = 8
_SPLIT_WORDS = 8  # sizeof(Split) / 4
_MOST_PARTIAL_BYTES = 32 * 2**20


def unsupported(call: Attention) -> str | None:
    if call.q.dtype not in (torch.bfloat16, torch.float16):
        return f"q must be bfloat16 or float16, got {call.q.dtype}"
    if call.q.shape[3] not in _HEAD_SIZES:
        return f"the head size must be 64, 128 or 256, got {call.q.shape[3]}"
    if max(call.q.shape[1], count_key_rows(call)) > _MOST_ROWS:
        return f"q, k and v may have at most {_MOST_ROWS} rows"
    return None


def attention(call: Attention, out: Attended) -> None:
    if call.q.numel() == 0:
        return
    if count_sequences(call) == 0 or count_key_rows(call) == 0:
        out.result.zero_()
        out.lse.fill_(torch.inf)
        return
    pages = None
    if call.block_table is not None:
        count, size = call.k.shape[:2]
        pages = {"table": indices_fields(call.block_table), "count": count, "size": size}
        if count == 0:  # TMA needs an address, though it will read nothing
            page = call.k.new_empty((1, *call.k.shape[1:]))
            call = call._replace(k=page, v=page)
    fields = {
        "problem": problem_fields(call),
        "dropped_keys": indices_fields(call.dropped_keys),
        "pages": pages,
        "result": out.result,
        "lse": out.lse,
    }
    if decode_plan := _plan_decode(call):
        launch(_C.decode, call.q, call=fields, plan=decode_plan)
    else:
        plan, workspace = _plan_prefill(call)
        launch(_C.prefill, call.q, call=fields, plan=plan, workspace=workspace)


def _mean_queries(call: Attention) -> int:
    return -(-call.q.shape[0] * call.q.shape[1] // count_sequences(call))


def _plan_decode(call: Attention) -> Fields | None:
    """`struct DecodePlan`, or None if the call is one for the prefill kernel."""
    queries, heads, kv_heads = _mean_queries(call), call.q.shape[2], call.k.shape[2]
    query_tiles = -(-queries * (heads // kv_heads) // _DECODE_ROWS)
    if queries > 1 and (call.packed or query_tiles > 2):
        return None
    clusters = count_sequences(call) * kv_heads * query_tiles
    sms = multiprocessors(call.q.get_device())
    cluster = _cluster_size(clusters, _most_segments(call, queries), sms)
    # A CTA that has an SM to itself keeps more in flight. Large clusters can't fill every SM.
    alone = clusters * cluster <= (sms if cluster <= 2 else sms * 3 // 4)
    return {"query_tiles": query_tiles, "cluster": cluster, "lookahead": 2 if alone else 1}


def _cluster_size(clusters: int, segments: int, sms: int) -> int:
    """Enough to fill the GPU, and that a sequence as long as the table allows isn't left last."""
    cluster = 1
    while cluster < min(segments, _LARGEST_CLUSTER) and (
        2 * cluster * clusters <= sms or cluster < min(segments / 8, 4)
    ):
        cluster *= 2
    return cluster


def _plan_prefill(call: Attention) -> tuple[Fields, Fields]:
    """`struct PrefillPlan` and `struct Workspace`, from shapes alone."""
    batch, rows, heads, head_size = call.q.shape
    sequences, sms = count_sequences(call), multiprocessors(call.q.get_device())
    tile_rows = 128 if head_size == 256 else 192  # kTileRows
    tile_heads = _tile_heads(heads // call.k.shape[2], _mean_queries(call), tile_rows)
    tile_tokens, head_groups = min(tile_rows // tile_heads, rows), heads // tile_heads

    segments = _most_segments(call, tile_tokens)
    decodes = call.block_table is not None or count_key_rows(call) > rows
    splits = segments > 1 and decodes and (call.packed or rows <= tile_tokens)
    # Each packed sequence may end in a partial tile.
    tiles = min(batch * -(-rows // tile_tokens) + sequences - batch, batch * rows)
    items = tiles * head_groups * (segments if splits else 1)
    ctas = min(items, sms)

    slots = 0
    if splits:
        queries = min(batch * rows, sequences * tile_tokens)
        slots = min(queries * heads * segments, _MOST_PARTIAL_BYTES // (4 * head_size))

    def words(count: int, needed: bool) -> torch.Tensor | None:
        return call.q.new_empty(count, dtype=torch.int32) if needed else None

    plan = {"ctas": ctas, "tile_heads": tile_heads, "tile_tokens": tile_tokens}
    return plan, {
        "next_item": words(1, items > ctas),
        "totals": words(ctas * tile_rows * (head_size - _SHARED_COLUMNS), segments > 1),
        "slots": slots,
        "partials": words(slots * (head_size + 2), splits),
        "splits": words(sequences * _SPLIT_WORDS, splits),
        "split_count": words(1, splits),
    }


def _most_segments(call: Attention, tile_tokens: int) -> int:
    """That one tile of queries may see."""
    keys = count_key_rows(call)
    unaligned = -(-(min(keys, (call.window or keys) + tile_tokens) - 1) // _SEGMENT_KEYS) + 1
    if call.dropped_keys is not None:
        return unaligned
    return min(unaligned, -(-keys // _SEGMENT_KEYS))


@lru_cache(maxsize=1024)
def _tile_heads(group_size: int, queries: int, tile_rows: int) -> int:
    """How many of the heads that share keys go in one tile: whatever makes the fewest tiles."""
    divisors = [n for n in range(min(group_size, tile_rows), 0, -1) if group_size % n == 0]
    return min(divisors, key=lambda n: group_size // n * -(-queries // (tile_rows // n)))
