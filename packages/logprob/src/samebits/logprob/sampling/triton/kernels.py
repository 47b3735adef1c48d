"""One kernel reduces each group of 32 logits to its maximum and sum. Another filters and draws from
those, and reads again only the few groups that matter: see sampling/reference.py."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from samebits.core.layout import as_rows
from samebits.core.numerics.triton import INF, LOG2E, divide, nan
from samebits.core.triton import (
    Kernel,
    RowsArgument,
    row_and_tile,
    row_start,
    rows_argument,
    whole_vectors,
)
from samebits.logprob.sampling import contract
from samebits.logprob.sampling.calls import Draw, Drawn
from samebits.logprob.sampling.triton.filters import BUCKETS, filter_row
from samebits.logprob.sampling.triton.row import (
    GROUP,
    WARP,
    Row,
    add_groups,
    first_past,
    group_weights,
    load_groups,
    load_summaries,
    log_sums,
    shares,
    sum_groups,
    token_weights,
)
from samebits.logprob.triton.elements import log_probability
from samebits.logprob.triton.rows import in_range

SUM_WARPS = 8  # a thread takes one group
DRAW_WARPS = 16  # a warp takes one share
LIST_TILE = 128  # listed groups that a filter reads at a time
MAXIMA = 8192  # that a program holds for the filters' bounds; more are folded into these
_NO_TOKEN = tl.constexpr(contract.NO_TOKEN)


def draw(call: Draw, out: Drawn) -> None:
    if call.logits.numel() == 0:
        return
    logits = as_rows(call.logits)
    groups = triton.cdiv(logits.width, GROUP.value)
    both = {
        "logits": rows_argument(logits),
        "width": logits.width,
        "groups": out.tokens.new_empty(logits.rows * groups),
        **_option("temperature", call.temperatures, call.temperature, out.cutoff),
        "ALIGNED": logits.aligned,
        "EARLY": _can_start_early(call.logits.device),
    }
    tile = 32 * SUM_WARPS
    _sum_groups((logits.rows * triton.cdiv(groups, tile),), **both, TILE=tile, num_warps=SUM_WARPS)
    _draw(
        (logits.rows,),
        **both,
        seeds=call.seeds,
        **_option("position", call.positions, call.position, out.tokens),
        **_option("top_k", call.top_ks, call.top_k, out.tokens),
        **_option("top_p", call.top_ps, call.top_p, out.cutoff),
        **_option("min_p", call.min_ps, call.min_p, out.cutoff),
        ids=out.tokens.new_empty(logits.rows * groups, dtype=torch.int32)
        if call.filtered
        else None,
        histograms=out.tokens.new_empty(logits.rows * BUCKETS.value) if call.filtered else None,
        **out._asdict(),
        SHARES=DRAW_WARPS,
        TILE=LIST_TILE,
        BEST=MAXIMA,
        num_warps=DRAW_WARPS,
        launch_pdl=both["EARLY"],
    )


@cache
def _can_start_early(device: torch.device) -> bool:
    """Whether the second kernel may start before the first ends."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _option(
    name: str, values: torch.Tensor | None, number: float, unread: torch.Tensor
) -> dict[str, Any]:
    """A flag in place of None, since each mix of tensors and numbers would compile again."""
    by_row = values is not None
    return {f"{name}s": values if by_row else unread, f"{name}_by_row": by_row, name: number}


@triton.jit
def _value_of(values: tl.tensor, by_row: tl.tensor, number: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.where(by_row != 0, tl.load(values + row, mask=by_row != 0, other=0), number)


@triton.jit
def _scoring(temperature: tl.tensor) -> tl.tensor:
    """A greedy row is scored at temperature 1, and an invalid one isn't scored."""
    return tl.where(in_range(temperature), temperature, 1.0)


@Kernel
def _sum_groups(
    logits: RowsArgument,
    width: tl.int32,
    groups: tl.tensor,
    temperatures: tl.tensor,
    temperature_by_row: tl.int32,
    temperature: tl.float32,
    ALIGNED: tl.constexpr,
    EARLY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Grid: rows x tiles. Each thread sums one group."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
    count = tl.cdiv(width, GROUP)
    row, tile = row_and_tile(tl.cdiv(count, TILE))
    ids = tile * TILE + tl.arange(0, TILE)
    scale = divide(LOG2E, _scoring(_value_of(temperatures, temperature_by_row, temperature, row)))
    start, end = row_start(logits, row, ALIGNED), whole_vectors(width, logits.data, ALIGNED)
    summaries = sum_groups(start, end, ids, ids < count, scale, None)
    tl.store(groups + row * count + ids, summaries, mask=ids < count)


@triton.jit
def _uniforms(seed: tl.tensor, position: tl.tensor) -> tl.tuple:
    """Two numbers in [0, 1), from Philox4x32-10: the seed is key, and the position counter."""
    low, high = position.to(tl.uint32), (position >> 32).to(tl.uint32)
    c0, c1, c2, c3 = tl.philox(seed.to(tl.int64), low, high, low * 0, low * 0, 10)
    first = (c0.to(tl.int64) << 21) | (c1 >> 11).to(tl.int64)
    second = (c2.to(tl.int64) << 21) | (c3 >> 11).to(tl.int64)
    return first.to(tl.float64) * 2.0**-53, second.to(tl.float64) * 2.0**-53


@triton.jit
def _point_in(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    return (uniform * tl.sum(weights).to(tl.float64)).to(tl.int64)


@Kernel
def _draw(
    logits: RowsArgument,
    width: tl.int32,
    groups: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    position_by_row: tl.int32,
    position: tl.int64,
    temperatures: tl.tensor,
    temperature_by_row: tl.int32,
    temperature: tl.float32,
    top_ks: tl.tensor,
    top_k_by_row: tl.int32,
    top_k: tl.int64,
    top_ps: tl.tensor,
    top_p_by_row: tl.int32,
    top_p: tl.float32,
    min_ps: tl.tensor,
    min_p_by_row: tl.int32,
    min_p: tl.float32,
    ids: tl.tensor,
    histograms: tl.tensor,
    tokens: tl.tensor,
    logprob: tl.tensor,
    filtered_logprob: tl.tensor,
    cutoff: tl.tensor,
    ALIGNED: tl.constexpr,
    EARLY: tl.constexpr,
    SHARES: tl.constexpr,
    TILE: tl.constexpr,
    BEST: tl.constexpr,
) -> None:
    """Grid: one program a row. It finds the cutoff, then picks a share, a group and a token."""
    index, count = tl.program_id(0).to(tl.int64), tl.cdiv(width, GROUP)
    given = _value_of(temperatures, temperature_by_row, temperature, index)
    top_k = _value_of(top_ks, top_k_by_row, top_k, index)
    top_p = _value_of(top_ps, top_p_by_row, top_p, index)
    min_p = _value_of(min_ps, min_p_by_row, min_p, index)
    position = _value_of(positions, position_by_row, position, index)
    group_uniform, token_uniform = _uniforms(tl.load(seeds + index), position)
    top_k = tl.where((top_k > 0) & (top_k < width), top_k, 0)
    temperature, greedy = _scoring(given), given == 0

    # The options can be read before this: the first kernel waited for them, and doesn't write them.
    if EARLY:
        tl.extra.cuda.gdc_wait()
    groups += index * count
    best = tl.full((BEST,), -INF, tl.float32)
    for first in range(0, count, BEST):
        at = first + tl.arange(0, BEST)
        best = tl.maximum(best, load_summaries(groups, at, at < count)[0])
    max_logit = tl.max(best)
    max_logit = tl.where(max_logit == 0, 0.0, max_logit)  # turns -0 into +0
    valid = (greedy | in_range(given)) & (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    if not (valid & (tl.abs(max_logit) < INF)):
        tl.store(tokens + index, _NO_TOKEN)
        tl.store(logprob + index, nan())
        tl.store(filtered_logprob + index, nan())
        tl.store(cutoff + index, nan())
        return

    if ids is not None:
        ids += index * count
    start, end = row_start(logits, index, ALIGNED), whole_vectors(width, logits.data, ALIGNED)
    scale = divide(LOG2E, temperature)
    row = Row(start, end, groups, ids, scale, max_logit)
    weights, whole_sum = add_groups(row, count, False, greedy, SHARES)
    lowest, kept_sum, listed = -INF, whole_sum, False
    if ids is not None:
        listed = ~greedy & ((top_k > 0) | (top_p < 1) | (min_p > 0))
        if listed:
            settings, histogram = (temperature, top_k, top_p, min_p), histograms + index * BUCKETS
            lowest, count, weights, kept_sum = filter_row(
                row, settings, best, weights, histogram, TILE
            )

    # Greedy is a draw at the point 0, where only the largest logits have any weight.
    share, point = first_past(weights, tl.where(greedy, 0, _point_in(weights, group_uniform)))
    lanes, window = tl.arange(0, GROUP), tl.arange(0, SHARES * WARP)
    place, passed = share * shares(count, SHARES)[1], tl.full((), SHARES * WARP, tl.int32)
    while passed == SHARES * WARP:
        _, group_maxima, group_sums = load_groups(row, place + window, count, listed)
        passed, point = first_past(group_weights(row, group_maxima, group_sums, greedy)[0], point)
        place += passed
    group, group_max, _ = load_groups(row, place, count, listed)
    z = tl.load(start + group * GROUP + lanes, mask=group * GROUP + lanes < width, other=-INF)
    # One logarithm serves both, while that load is under way.
    whole_log_sum, kept_log_sum = tl.split(log_sums(row, tl.join(whole_sum, kept_sum)))
    z = z.to(tl.float32)
    inside = tl.where(z < lowest, 0, token_weights(z, group_max, scale))
    inside = tl.where(greedy, (z == max_logit).to(tl.int64), inside)
    lane, _ = first_past(inside, tl.where(greedy, 0, _point_in(inside, token_uniform)))

    logit, inverse = tl.load(start + group * GROUP + lane).to(tl.float32), divide(1.0, temperature)
    tl.store(tokens + index, group * GROUP + lane)
    tl.store(logprob + index, log_probability(logit, max_logit, whole_log_sum, inverse))
    tl.store(filtered_logprob + index, log_probability(logit, max_logit, kept_log_sum, inverse))
    tl.store(cutoff + index, lowest)
