"""The CUDA backend: plans each GEMM's launch, and hands it to the kernels in csrc/linear/."""

import importlib
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.core.cuda import DTYPE_CODES, Fields, launch, multiprocessors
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
    launch(
        _C.project,
        out.logits,
        projection=_projection(call, slice(None)),
        logits=_matrix(out.logits),
        plan=_plan_for(out.logits),
    )


def multiply(a: Tensor, b: Tensor, out: Tensor, resume: bool = False) -> None:
    transposed = a.stride(1) != 1
    launch(
        _C.multiply,
        out,
        a=_matrix(a.T if transposed else a),
        transposed=transposed,
        b=_matrix(b),
        out=_matrix(out),
        resume=resume,
        plan=_plan_for(out),
    )


def summarize(call: Head, out: Message) -> None:
    score, rows = as_score(call), len(call.hidden)
    if rows == 0:
        return
    span = shard_span(score)
    if span.width == 0:
        return logprob.summarize(score, out)
    call = call._replace(hidden=chunks.aligned(call.hidden), weight=chunks.aligned(call.weight))
    columns = span.start % GROUP + span.width  # tiles start where a group does
    chosen = plan(rows, columns, call.hidden.get_device())._replace(group_m=FORWARD_GROUP_M)

    def sum_products(**arguments: Any) -> None:
        launch(
            _C.sum_products,
            call.hidden,
            projection=_projection(call, slice(span.width)),
            allowed=_allowed(call, span.start, columns),
            cap=call.softcap or 0.0,
            plan=chosen._asdict(),
            **arguments,
        )

    logprob.write_message(score, out, chosen.splits, sum_products)


def merge(call: Head, out: Scores) -> None:
    logprob.merge(chunks.score_to_merge(call), out)


def project_backward(call: ProjectGrad, out: Grads) -> None:
    chunks.project_backward(multiply, call, out)


def score_backward(call: HeadGrad, out: Grads) -> None:
    chunks.score_backward(multiply, _fill_gradient, call, out, scratch_bytes=0)


def _fill_gradient(call: HeadGrad, chunk: chunks.Chunk) -> None:
    launch(
        _C.logits_gradient,
        chunk.grad,
        projection=_projection(call, chunk.ids),
        allowed=_allowed(call, chunk.ids.start, chunk.grad.shape[1]),
        cap=call.softcap or 0.0,
        targets={
            "ids": call.targets,
            "is_int64": True,
            "per_row": 0 if call.grad_logprob is None else call.targets.shape[1],
            "ignore_index": LOCAL_IGNORE_INDEX,
        },
        first_id=chunk.ids.start,
        states=call.state,
        upstream={
            "logprob": call.grad_logprob,
            "entropy": call.grad_entropy,
            "logsumexp": call.grad_logsumexp,
            "sum_p_squared": call.grad_sum_p_squared,
            "dense": None,
            "dense_sums": None,
        },
        grad=_matrix(chunk.grad),
        plan=_plan_for(chunk.grad),
    )


def _plan_for(out: Tensor) -> Fields:
    return plan(*out.shape, out.get_device())._asdict()


def _matrix(matrix: Tensor) -> Fields:
    rows, columns = matrix.shape
    return {
        "data": matrix,
        "dtype": DTYPE_CODES[matrix.dtype],
        "rows": rows,
        "columns": columns,
        "stride": matrix.stride(0),
    }


def _projection(call: Project | Head | HeadGrad, ids: slice) -> Fields:
    return {
        "hidden": _matrix(call.hidden),
        "weight": _matrix(call.weight[ids]),
        "bias": None if call.bias is None else call.bias[ids],
        "scale": call.logit_scale,
    }


def _allowed(call: Head | HeadGrad, first_id: int, columns: int) -> Fields | None:
    if call.allowed is None:
        return None
    (rows, per_row), words = call.allowed.shape, -(-columns // 32)
    return {
        "ids": call.allowed,
        "per_row": per_row,
        "first_id": first_id,
        "bits": call.allowed.new_zeros((rows, words), dtype=torch.int32),
        "words": words,
    }
