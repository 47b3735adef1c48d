"""The forward arithmetic: online softmax over tiles of keys, restarted at each segment.

A partial result is a tuple: each row's largest logit, its sum of weights, and its weighted sum of
values. Logits are in base 2. No row's arithmetic looks at another row or follows a layout, and a
tile or segment with none of a row's keys leaves that row as it was.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.attention.triton.rows import Pages, Strided, between, load_rows, locate_keys
from samebits.attention.triton.sequences import within
from samebits.core.numerics.triton import INF, LOG2E, divide, nan, tree_sum

SEGMENT = tl.constexpr(512)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # an empty maximum; -inf minus itself would be NaN


class Keys(NamedTuple):
    """The keys and values that a program reads: those from `start` to `end` of one sequence."""

    k: Strided
    v: Strided
    batch: Any
    first_row: Any
    head: Any
    head_size: Any
    value_size: Any  # the channels of v, which may be the upper part of a head
    dropped: Any  # key 0's place in its segment
    start: Any
    end: Any


@triton.jit
def logits_of(scores: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """The logits, and their slope against the uncapped ones."""
    if softcap is None:
        logits, slope = scores * (scale * LOG2E), 1.0
    else:
        x = scores * (scale / softcap)
        tanh = tl.fma(1.0 / (tl.exp2(x * (2 * LOG2E)) + 1.0), -2.0, 1.0)
        tanh = tl.where(tl.abs(x) < 1 / 128, x, tanh)  # near 0, that difference cancels
        logits, slope = tanh * (softcap * LOG2E), 1.0 - tanh * tanh
    return logits, slope


@triton.jit
def row_sums(x: tl.tensor) -> tl.tensor:
    """A fixed tree, whose first levels stay within a thread of a tensor core's result."""
    ROWS: tl.constexpr = x.shape[0]
    for _ in tl.static_range(5):
        if x.shape[1] > 8:
            x = tl.sum(tl.reshape(x, (ROWS, 2, x.shape[1] // 2)), axis=1)
    return tree_sum(tl.sum(tl.reshape(x, (ROWS, 4, 2)), axis=2))


@triton.jit
def empty(ROWS: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    maximum = tl.full((ROWS,), LOWEST, tl.float32)
    return maximum, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, BLOCK_D), tl.float32)


@triton.jit
def fold(total: tl.tuple, segment: tl.tuple) -> tl.tuple:
    maximum = tl.maximum(total[0], segment[0])
    old, new = tl.exp2(total[0] - maximum), tl.exp2(segment[0] - maximum)
    weights = tl.fma(total[1], old, segment[1] * new)
    return maximum, weights, tl.fma(total[2], old[:, None], segment[2] * new[:, None])


@triton.jit
def attend(
    total: tl.tuple,
    segment: tl.tuple,
    q: tl.tensor,
    keys: Keys,
    pages: Pages,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    seen: tl.tuple,
    scale: tl.tensor,
    softcap: tl.tensor,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Adds tiles to the open `segment`, which is folded into `total` when the next one begins.

    `seen` is the start and end of the keys that the rows see. It takes three forms:
    - None, for prefill's inner tiles, of which every row sees every key;
    - vectors, for the tiles around those;
    - scalars, for decode. Its rows are one query, and its tiles are in one segment.
    """
    ROWS: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    BLOCK_V: tl.constexpr = segment[2].shape[1]
    MASKED: tl.constexpr = seen is not None
    PER_ROW: tl.constexpr = MASKED and len(seen[0].shape) == 1
    # Triton shares its stages between the block table's loads and those that they lead to.
    DEPTH: tl.constexpr = STAGES if pages is None else 2 * STAGES - 1
    # What a masked loop would hoist takes more registers than there are.
    for tile in tl.range(first_tile, end_tile, num_stages=DEPTH, disable_licm=MASKED):
        first_key = tile * BLOCK_N - keys.dropped
        key = first_key + tl.arange(0, BLOCK_N)
        wanted = tl.full((BLOCK_N,), True, tl.int1)
        if MASKED:
            wanted = between(key, keys.start, keys.end)
        batch, row, flags, tile_scale = keys.batch, keys.first_row + key, 0.0, scale
        if pages is not None:
            end = keys.end if MASKED else None
            batch, row, flags, flag_sum = locate_keys(pages, first_key, keys.start, end, BLOCK_N)
            if not PER_ROW:
                tile_scale += flag_sum
        k = load_rows(keys.k, batch, row, keys.head, wanted, keys.head_size, BLOCK_D)
        v = load_rows(keys.v, batch, row, keys.head, wanted, keys.value_size, BLOCK_V)
        if PER_ROW:
            # A weight of 0 doesn't hide a NaN. So move it from the value to the logit.
            spoiled = _nan_unless_finite(v) + flags
            v = tl.where(spoiled[:, None] == 0, v, tl.zeros_like(v))
        logits = logits_of(tl.dot(q, tl.trans(k)), tile_scale, softcap)[0]
        if PER_ROW:
            visible = within(seen[0] - first_key, seen[1] - seen[0], BLOCK_N)
            logits = tl.where(visible, logits + spoiled[None, :], -INF)
        elif MASKED:
            start = tl.full((ROWS,), seen[0] - first_key, tl.int32)
            logits = tl.where(within(start, seen[1] - seen[0], BLOCK_N), logits, -INF)

        # The branch that folds uses the logits. Else Triton moves it before their product, which
        # then can't be issued while the last tile's is running.
        maximum = tl.max(logits, axis=1)
        if MASKED and not PER_ROW:
            maximum = tl.maximum(maximum, segment[0])
        elif tl.cast(tile, tl.int32) % (SEGMENT // BLOCK_N) == 0:
            total, segment = fold(total, segment), empty(ROWS, BLOCK_V)
            maximum = tl.maximum(maximum, LOWEST)
        else:
            maximum = tl.maximum(maximum, segment[0])
        old, weights = tl.exp2(segment[0] - maximum), tl.exp2(logits - maximum[:, None])
        segment = (
            maximum,
            tl.fma(segment[1], old, row_sums(weights)),
            tl.dot(weights.to(v.dtype), v, segment[2] * old[:, None]),
        )
    return total, segment


@triton.jit
def finish(total: tl.tuple, sinks: tl.tensor, head: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Folds the sinks last. Returns the result, and log2 of its denominator."""
    maximum, weights, values = total
    no_key, old = weights == 0, 1.0
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2E
        with_sink = tl.maximum(maximum, sink)
        old = tl.exp2(maximum - with_sink)
        maximum, weights = with_sink, tl.fma(weights, old, tl.exp2(sink - with_sink))
    factor = tl.where(no_key, 0.0, divide(old + tl.zeros_like(weights), weights))
    result = (values * factor[:, None]).to(DTYPE).to(tl.float32) + 0.0  # -0 becomes +0
    finite = _nan_unless_finite(result) == 0
    lse = tl.where(no_key, INF, maximum + tl.log2(weights))
    return tl.where(finite[:, None], result, nan()), tl.where(finite, lse, nan())


@triton.jit
def _nan_unless_finite(x: tl.tensor) -> tl.tensor:
    """0 for each row of finite numbers, and NaN for the others."""
    return tl.sum(x.to(tl.float32) * 0.0, axis=1)
