"""The CUDA backend: hands pointers and sizes to the kernels in csrc/."""

import importlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor

from samebits.core.cuda import multiprocessors, pointer, rows_struct, stream_struct
from samebits.core.layout import as_rows
from samebits.logprob.calls import (
    LogitsGrad,
    Message,
    Score,
    ScoreGrad,
    Scores,
    shard_span,
    targets_per_row,
)
from samebits.logprob.contract import GROUP
from samebits.logprob.message import PART_WORDS

_C = importlib.import_module("samebits.logprob._C")


@lru_cache(maxsize=1024)
def launch_shape(rows: int, vocab_size: int, device_index: int, stats: bool) -> tuple[int, int]:
    """(threads a block, blocks a row). No bit depends on them."""
    warps = -(-vocab_size // (32 * GROUP))
    if rows >= 4 * multiprocessors(device_index):
        # The statistics make a row's merge dearer, so fewer warps pay for it.
        return 32 * min(4 if stats else 6, -(-warps // 4)), 1
    most = _C.max_blocks_per_row(device_index)
    blocks = min(most, -(-warps // 4), -(-2 * multiprocessors(device_index) // rows))
    return 32 * min(12, -(-warps // blocks)), blocks


def score(call: Score, out: Scores) -> None:
    if call.logits.numel() == 0:
        return
    logits = as_rows(call.logits)
    stream = stream_struct(call.logits)
    _C.score(
        (rows_struct(logits), call.vocab_size, call.softcap or 0.0),
        _targets_struct(call, call.targets),
        _options_struct(call),
        [*map(pointer, out)],
        call.targets is None,
        launch_shape(logits.rows, call.vocab_size, stream[0], call.with_stats),
        stream,
    )


def score_backward(call: ScoreGrad, out: LogitsGrad) -> None:
    if call.logits.numel() == 0:
        return
    logits, upstream = as_rows(call.logits), call.grad_logprob
    dense, dense_sums = None, None
    if call.targets is None and upstream is not None:
        dense, dense_sums = as_rows(upstream), call.state.new_empty(logits.rows)
    of_stats = (call.grad_entropy, call.grad_logsumexp, call.grad_sum_p_squared)
    _C.score_backward(
        (rows_struct(logits), call.vocab_size, call.softcap or 0.0),
        _targets_struct(call, None if upstream is None else call.targets),
        pointer(call.state),
        (*map(pointer, (upstream, *of_stats)), rows_struct(dense), pointer(dense_sums)),
        rows_struct(as_rows(out.logits)),
        stream_struct(call.logits),
    )


def summarize(call: Score, out: Message) -> None:
    rows, width = call.logits.shape[:-1].numel(), shard_span(call).width
    if rows == 0:
        return
    stream = stream_struct(call.logits)
    # A warp a split: enough of them to fill the GPU, while each has work to do.
    splits = min(-(-48 * multiprocessors(stream[0]) // rows), -(-width // (32 * GROUP)))

    def sum_shard(*arguments: Any) -> None:
        logits = (rows_struct(as_rows(call.logits)), width, call.softcap or 0.0)
        _C.sum_shard(logits, *arguments, stream)

    write_message(call, out, splits, sum_shard)


def write_message(call: Score, out: Message, splits: int, sum_parts: Callable[..., None]) -> None:
    """`sum_parts(targets, options, with_stats, shard)` writes `splits` parts a row, if any."""
    rows = call.logits.shape[:-1].numel()
    parts = out.message.new_empty((rows, splits, PART_WORDS))
    shard = (*shard_span(call), pointer(out.message), pointer(parts), splits)
    targets, options = _targets_struct(call, call.targets), _options_struct(call)
    if splits:
        sum_parts(targets, options, call.with_stats, shard)
    _C.seal_messages(rows, targets, options, shard, stream_struct(parts))


def merge(call: Score, out: Scores) -> None:
    assert call.messages is not None
    if call.messages.numel() == 0:
        return
    _C.merge_messages(
        pointer(call.messages),
        len(call.messages),
        call.logits.shape[:-1].numel(),
        call.vocab_size,
        _targets_struct(call, call.targets),
        _options_struct(call),
        [*map(pointer, out)],
        stream_struct(call.messages),
    )


def _options_struct(call: Score) -> tuple[int, int, float]:
    return pointer(call.mask), pointer(call.temperatures), call.temperature


def _targets_struct(call: Score | ScoreGrad, targets: Tensor | None) -> tuple[int, ...]:
    if targets is None:
        return 0, False, 0, call.ignore_index
    return targets.data_ptr(), targets.itemsize == 8, targets_per_row(call), call.ignore_index
