"""The CUDA backend: plans each GEMM's launch, and hands it to the kernels in csrc/linear/."""

import importlib
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.core.cuda import DTYPE_CODES, multiprocessors, pointer, rows_struct, stream_struct
from samebits.logprob import cuda as logprob
from samebits.logprob.calls import Message, Scores, shard_span
from samebits.logprob.contract import GROUP
from samebits.logprob.linear import chunks
from samebits.logprob.linear.calls import (
    Grads,
    Head,
    HeadGrad,
    Logits,
    Project,
    ProjectGrad,
    as_score,
)
from samebits.logprob.message import LOCAL_IGNORE_INDEX

_C = importlib.import_module("samebits.logprob.linear._C")

BLOCK_M, BLOCK_N = 128, 256  # as in csrc/linear/gemm.cuh
GROUP_M = 8  # clusters' rows that run together, so that a wave of tiles is about square
FORWARD_GROUP_M = 16  # more of hidden stays in L2, so the weight is read less often
MAX_PARTS = 2**20  # partial sums of all rows, where that leaves enough splits


class Plan(NamedTuple):
    """A work item is one cluster's rows, and every `splits`-th tile of columns.

    No bit depends on the plan.
    """

    clusters: int
    cluster_size: int
    splits: int
    group_m: int


@lru_cache(maxsize=1024)
def plan(rows: int, columns: int, device_index: int) -> Plan:
    """Chooses the number of splits with which the last work item ends soonest."""
    cluster_size = 2 if rows > BLOCK_M else 1
    clusters = multiprocessors(device_index) // cluster_size
    m_blocks, n_blocks = -(-rows // (BLOCK_M * cluster_size)), -(-columns // BLOCK_N)
    fewest = min(clusters // GROUP_M or 1, n_blocks)
    most = max(min(n_blocks, 2 * clusters, MAX_PARTS // rows), fewest)

    def duration(splits: int) -> float:
        waves, tiles_per_item = -(-m_blocks * splits // clusters), -(-n_blocks // splits)
        return waves * (tiles_per_item + 0.03)  # beginning and ending an item costs a little

    splits = min(range(fewest, most + 1), key=duration)
    return Plan(min(clusters, m_blocks * splits), cluster_size, splits, GROUP_M)


def unsupported(call: Project | Head) -> str | None:
    if call.hidden.dtype == torch.float32:
        return "its tensor cores need bfloat16 or float16, and hidden is float32"
    return None


def project(call: Project, out: Logits) -> None:
    if out.logits.numel() == 0:
        return
    call = call._replace(hidden=chunks.aligned(call.hidden), weight=chunks.aligned(call.weight))
    _C.project(_projection(call, slice(None)), _matrix(out.logits), *_launch(out.logits))


def multiply(a: Tensor, b: Tensor, out: Tensor, resume: bool = False) -> None:
    transposed = a.stride(1) != 1
    stored = _matrix(a.T if transposed else a)
    _C.multiply(stored, transposed, _matrix(b), _matrix(out), resume, *_launch(out))


def summarize(call: Head, out: Message) -> None:
    score, rows = as_score(call), len(call.hidden)
    if rows == 0:
        return
    span, stream = shard_span(score), stream_struct(call.hidden)
    if span.width == 0:
        return logprob.summarize(score, out)
    call = call._replace(hidden=chunks.aligned(call.hidden), weight=chunks.aligned(call.weight))
    columns = span.start % GROUP + span.width  # tiles start where a group does
    jobs = plan(rows, columns, stream[0])._replace(group_m=FORWARD_GROUP_M)
    bits = _allowed_bits(call, columns)

    def sum_products(*arguments: Any) -> None:
        projection, allowed = _projection(call, slice(span.width)), _allowed(call, span.start, bits)
        _C.sum_products(projection, allowed, call.softcap or 0.0, *arguments, jobs, stream)

    logprob.write_message(score, out, jobs.splits, sum_products)


def merge(call: Head, out: Scores) -> None:
    logprob.merge(chunks.score_to_merge(call), out)


def project_backward(call: ProjectGrad, out: Grads) -> None:
    chunks.project_backward(multiply, call, out)


def score_backward(call: HeadGrad, out: Grads) -> None:
    chunks.score_backward(multiply, _fill_gradient, call, out, scratch_bytes=0)


def _fill_gradient(call: HeadGrad, chunk: chunks.Chunk) -> None:
    bits = _allowed_bits(call, chunk.grad.shape[1])
    per_row = 0 if call.grad_logprob is None else call.targets.shape[1]
    upstream = (call.grad_logprob, call.grad_entropy, call.grad_logsumexp, call.grad_sum_p_squared)
    _C.logits_gradient(
        _projection(call, chunk.ids),
        _allowed(call, chunk.ids.start, bits),
        call.softcap or 0.0,
        (pointer(call.targets), True, per_row, LOCAL_IGNORE_INDEX),
        chunk.ids.start,
        pointer(call.state),
        (*map(pointer, upstream), rows_struct(None), 0),
        _matrix(chunk.grad),
        *_launch(chunk.grad),
    )


def _launch(out: Tensor) -> tuple[Plan, tuple[int, int]]:
    return plan(*out.shape, out.get_device()), stream_struct(out)


def _matrix(matrix: Tensor) -> tuple[int, ...]:
    return matrix.data_ptr(), DTYPE_CODES[matrix.dtype], *matrix.shape, matrix.stride(0)


def _projection(call: Project | Head | HeadGrad, ids: slice) -> tuple[Any, ...]:
    bias = None if call.bias is None else call.bias[ids]
    return _matrix(call.hidden), _matrix(call.weight[ids]), pointer(bias), call.logit_scale


def _allowed_bits(call: Head | HeadGrad, columns: int) -> Tensor | None:
    if call.allowed is None:
        return None
    return call.allowed.new_zeros((len(call.allowed), -(-columns // 32)), dtype=torch.int32)


def _allowed(call: Head | HeadGrad, first_id: int, bits: Tensor | None) -> tuple[int, ...]:
    if call.allowed is None or bits is None:
        return 0, 0, 0, 0, 0
    return pointer(call.allowed), call.allowed.shape[1], first_id, pointer(bits), bits.shape[1]
