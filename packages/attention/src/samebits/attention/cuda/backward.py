"""Launches csrc/backward.cu. csrc/backward_schedule.cuh gives the order of its sums."""

import importlib

import torch
from torch import Tensor

from samebits.attention.calls import AttentionGrad, Grads, count_sequences
from samebits.attention.cuda.fields import aligned, heads_fields, problem_fields
from samebits.core.cuda import Fields, launch, multiprocessors

_C = importlib.import_module("samebits.attention._C")

CHUNK_STEPS = 128  # the bits of dk and dv depend on it
_SMALLEST_BLOCK = 64  # of queries or keys, at any head size


def attention_backward(call: AttentionGrad, out: Grads) -> None:
    if call.q.shape[2] == 0:
        out.grad_k.zero_()
        out.grad_v.zero_()
        return
    fields = {
        "problem": problem_fields(call),
        "batches": call.q.shape[0],
        "upstream": heads_fields(aligned(call.upstream)),
        "result": heads_fields(aligned(call.result)),
        "lse": call.lse.contiguous(),
        **out._asdict(),
        "workspace": _workspace(call),
        "chunk_steps": CHUNK_STEPS,
        "multiprocessors": multiprocessors(call.q.get_device()),
    }
    launch(_C.backward, call.q, call=fields)


def _workspace(call: AttentionGrad) -> Fields:
    batches, query_rows, heads, head_size = call.q.shape
    _, key_rows, kv_heads, _ = call.k.shape
    sequences = count_sequences(call)
    dq_counters = (batches * (query_rows // _SMALLEST_BLOCK) + sequences) * heads
    dkv_counters = (batches * (key_rows // _SMALLEST_BLOCK) + sequences) * kv_heads
    most_steps = -(-query_rows // _SMALLEST_BLOCK) * (heads // kv_heads)

    def empty(size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return call.q.new_empty(size, dtype=dtype)

    return {
        "delta": empty(batches * heads * query_rows),
        "dq_sums": empty(batches * heads * query_rows * head_size),
        "dkv_sums": empty(2 * call.k.numel()) if most_steps > CHUNK_STEPS else None,
        "work_ends": empty(sequences, torch.int32),
        "counters": empty(1 + dq_counters + dkv_counters, torch.int32),
        "dq_counters": dq_counters,
        "dkv_counters": dkv_counters,
    }
