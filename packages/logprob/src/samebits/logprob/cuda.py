"""The CUDA backend: hands tensors and sizes to the kernels in csrc/."""

import importlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor

from samebits.core.cuda import Fields, launch, multiprocessors, rows_fields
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

MAX_WARPS = 12  # in a block


@lru_cache(maxsize=1024)
def launch_shape(
    rows: int, vocab_size: int, device_index: int, itemsize: int, most_warps: int
) -> tuple[int, int]:
    """(threads a block, blocks a row). No bit depends on them."""
    steps, sms = -(-vocab_size // (32 * GROUP)), multiprocessors(device_index)
    if rows >= 4 * sms:
        # More warps read longer runs of memory, but each pays for a merge: give it 24 KiB or more.
        warps = max(4, vocab_size * itemsize // (24 * 1024))
        return 32 * min(most_warps, warps, -(-steps // 4)), 1
    # One block an SM at most. Clusters of other sizes than 2^n leave more of the SMs unused.
    spread = 1 << (max(sms // rows, 1).bit_length() - 1)
    if 16 * (rows + 1) > sms:  # a cluster lies in one GPC, and one of those may have fewer SMs
        spread = min(spread, 8)
    blocks = min(_C.max_blocks_per_row(device_index), -(-steps // 4), spread)
    warps = -(-steps // blocks)
    if warps > MAX_WARPS:  # two steps a warp, and fewer for the one that reads the targets
        warps = -(-warps // 2) + 1
    elif blocks > 1:  # one step a warp, and none for that one
        warps += 1
    return 32 * min(warps, MAX_WARPS), blocks


def _most_warps(call: Score) -> int:
    """For a row, if rows fill the GPU. A kernel with more arithmetic is faster in small blocks."""
    if call.logits.itemsize == 4:
        return 8
    return 4 if call.softcap else 6 if call.with_stats else MAX_WARPS


def score(call: Score, out: Scores) -> None:
    if call.logits.numel() == 0:
        return
    rows, device = call.logits.shape[:-1].numel(), call.logits.get_device()
    threads, blocks_per_row = launch_shape(
        rows, call.vocab_size, device, call.logits.itemsize, _most_warps(call)
    )
    launch(
        _C.score,
        call.logits,
        logits=_logits(call, call.vocab_size),
        targets=_targets(call, call.targets),
        options=_options(call),
        out=out._asdict(),
        log_softmax=call.targets is None,
        shape={"threads": threads, "blocks_per_row": blocks_per_row},
    )


def score_backward(call: ScoreGrad, out: LogitsGrad) -> None:
    if call.logits.numel() == 0:
        return
    dense, dense_sums = None, None
    if call.targets is None and call.grad_logprob is not None:
        dense = as_rows(call.grad_logprob)
        dense_sums = call.state.new_empty(dense.rows)
    launch(
        _C.score_backward,
        call.logits,
        logits=_logits(call, call.vocab_size),
        targets=_targets(call, None if call.grad_logprob is None else call.targets),
        state=call.state,
        upstream={
            "logprob": call.grad_logprob,
            "entropy": call.grad_entropy,
            "logsumexp": call.grad_logsumexp,
            "sum_p_squared": call.grad_sum_p_squared,
            "dense": rows_fields(dense),
            "dense_sums": dense_sums,
        },
        grad=rows_fields(as_rows(out.logits)),
    )


def summarize(call: Score, out: Message) -> None:
    rows, width = call.logits.shape[:-1].numel(), shard_span(call).width
    if rows == 0:
        return
    # A warp takes one split. Use enough to fill the GPU, as long as each has work to do.
    warps = 48 * multiprocessors(call.logits.get_device())
    splits = min(-(-warps // rows), -(-width // (32 * GROUP)))

    def sum_shard(**arguments: Any) -> None:
        launch(_C.sum_shard, call.logits, logits=_logits(call, width), **arguments)

    write_message(call, out, splits, sum_shard)


def write_message(call: Score, out: Message, splits: int, sum_parts: Callable[..., None]) -> None:
    """`sum_parts(targets=, options=, with_stats=, shard=)` writes `splits` parts a row, if any."""
    rows, span = call.logits.shape[:-1].numel(), shard_span(call)
    shard = {
        "start": span.start,
        "stop": span.stop,
        "messages": out.message,
        "parts": out.message.new_empty((rows, splits, PART_WORDS)),
        "splits": splits,
    }
    targets, options = _targets(call, call.targets), _options(call)
    if splits:
        sum_parts(targets=targets, options=options, with_stats=call.with_stats, shard=shard)
    launch(
        _C.finalize_messages, out.message, rows=rows, targets=targets, options=options, shard=shard
    )


def merge(call: Score, out: Scores) -> None:
    assert call.messages is not None
    if call.messages.numel() == 0:
        return
    launch(
        _C.merge_messages,
        call.messages,
        messages=call.messages,
        shards=len(call.messages),
        rows=call.logits.shape[:-1].numel(),
        vocab_size=call.vocab_size,
        targets=_targets(call, call.targets),
        options=_options(call),
        out=out._asdict(),
    )


def _logits(call: Score | ScoreGrad, vocab_size: int) -> Fields:
    rows = rows_fields(as_rows(call.logits))
    return {"rows": rows, "vocab_size": vocab_size, "cap": call.softcap or 0.0}


def _options(call: Score) -> Fields:
    return {"mask": call.mask, "temperatures": call.temperatures, "temperature": call.temperature}


def _targets(call: Score | ScoreGrad, targets: Tensor | None) -> Fields:
    return {
        "ids": targets,
        "is_int64": targets is not None and targets.itemsize == 8,
        "per_row": 0 if targets is None else targets_per_row(call),
        "ignore_index": call.ignore_index,
    }
