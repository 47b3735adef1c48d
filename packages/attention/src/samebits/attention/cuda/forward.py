"""Plans the forward kernel's grid and workspace. Nothing here changes a bit."""

import importlib
from functools import lru_cache

import torch

from samebits.attention.calls import Attended, Attention, count_key_rows, count_sequences
from samebits.attention.cuda.fields import indices_fields, problem_fields
from samebits.core.cuda import Fields, launch, multiprocessors

_C = importlib.import_module("samebits.attention._C")

_HEAD_SIZES = (64, 128, 256)
_MOST_ROWS = 2**29  # the kernels count in int32
_TILE_ROWS = 128  # kTileRows
SEGMENT_KEYS = 512  # kSegmentKeys
VARIANT = 0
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
    plan, workspace = _plan(call)
    fields = {
        "problem": problem_fields(call),
        "dropped_keys": indices_fields(call.dropped_keys),
        "pages": pages,
        "result": out.result,
        "lse": out.lse,
        "plan": plan,
        "workspace": workspace,
    }
    launch(_C.forward, call.q, call=fields)


def _plan(call: Attention) -> tuple[Fields, Fields]:
    """`struct Plan` and `struct Workspace`, from shapes alone."""
    batch, rows, heads, head_size = call.q.shape
    sequences, sms = count_sequences(call), multiprocessors(call.q.get_device())
    mean_queries = -(-batch * rows // sequences)
    tile_heads = _tile_heads(heads // call.k.shape[2], mean_queries)
    tile_tokens, head_groups = min(_TILE_ROWS // tile_heads, rows), heads // tile_heads

    segments = _most_segments(call, tile_tokens)
    decodes = call.block_table is not None or count_key_rows(call) > rows
    splits = segments > 1 and decodes and (call.packed or rows <= tile_tokens)
    # Each packed sequence may end in a partial tile.
    tiles = min(batch * -(-rows // tile_tokens) + sequences - batch, batch * rows)
    items = tiles * head_groups * (segments if splits else 1)
    # A small batch of decodes splits into equal items, which need no balancing.
    even = splits and mean_queries <= tile_tokens and sequences * head_groups <= sms
    ctas = min(items, sms)

    slots = 0
    if splits:
        queries = min(batch * rows, sequences * tile_tokens)
        slots = min(queries * heads * segments, _MOST_PARTIAL_BYTES // (4 * head_size))

    def words(count: int, needed: bool) -> torch.Tensor | None:
        return call.q.new_empty(count, dtype=torch.int32) if needed else None

    plan = {"ctas": ctas, "tile_heads": tile_heads, "tile_tokens": tile_tokens}
    plan |= {"segment_tiles": SEGMENT_KEYS // (64 if head_size == 256 else 128), "variant": VARIANT}
    return plan, {
        "next_item": words(1, items > ctas and not even),
        "totals": words(ctas * _TILE_ROWS * head_size, head_size == 256 and segments > 1),
        "slots": slots,
        "partials": words(slots * (head_size + 2), splits),
        "splits": words(sequences * _SPLIT_WORDS, splits),
        "split_count": words(1, splits),
    }


def _most_segments(call: Attention, tile_tokens: int) -> int:
    """That one tile of queries may see."""
    keys = count_key_rows(call)
    unaligned = -(-(min(keys, (call.window or keys) + tile_tokens) - 1) // SEGMENT_KEYS) + 1
    if call.dropped_keys is not None:
        return unaligned
    return min(unaligned, -(-keys // SEGMENT_KEYS))


@lru_cache(maxsize=1024)
def _tile_heads(group_size: int, queries: int) -> int:
    """How many of the heads that share keys go in one tile: whatever makes the fewest tiles."""
    divisors = [n for n in range(min(group_size, _TILE_ROWS), 0, -1) if group_size % n == 0]
    return min(divisors, key=lambda n: group_size // n * -(-queries // (_TILE_ROWS // n)))
