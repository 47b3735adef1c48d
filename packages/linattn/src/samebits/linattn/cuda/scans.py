"""The scans over each sequence's chunks: forward, recomputed, and backward."""

import torch
from torch import Tensor

from samebits.core.cuda import Fields, launch, multiprocessors
from samebits.linattn.calls import Attend, Attended, AttendGrad, Call, most_chunks, sequence_count
from samebits.linattn.contract import CHUNK
from samebits.linattn.cuda.fields import (
    _C,
    aligned,
    as_states,
    call_fields,
    new_per_chunk,
    rows_fields,
    scan_fields,
)

_CTA_CHANNELS = 64
# A sequence's average length from which a second launch pays. A scalar gate has less to prepare.
_MIN_SCALAR_GATE_TOKENS, _MIN_CHANNEL_GATE_TOKENS = 1024, 256


def attend(call: Attend, out: Attended) -> None:
    inputs = call_fields(call)
    scan = scan_fields(as_states(call.initial_state), out.final_state, inputs["v"], out.output)
    scan["saved"] = {"states": out.saved_states, "v_new": out.saved_updates}
    scan["checkpoints"] = {
        "states": out.checkpoint_states,
        "offsets": out.checkpoint_offsets,
        "every": min(call.checkpoint_every // CHUNK, 2**30),
    }
    scan["prepared"] = prepared_fields(call, inputs)
    launch(_C.attend, call.q, call=inputs, scan=scan)


def saved_or_recomputed(call: AttendGrad, inputs: Fields, *, needs_v_new: bool) -> Fields:
    """The state before each chunk, and its v_new: from the forward pass, or from another scan."""
    if call.saved_states is not None:
        launch(_C.plan, call.q, call=inputs, checkpoints=None)
        return {"states": aligned(call.saved_states), "v_new": aligned(call.saved_updates)}
    saved = {
        "states": new_per_chunk(call, call.k.shape[3]),
        "v_new": new_per_chunk(call, CHUNK) if needs_v_new else None,
    }
    scan = scan_fields(as_states(call.initial_state), None, inputs["v"], None)
    scan |= {"saved": saved, "prepared": prepared_fields(call, inputs)}
    launch(_C.attend, call.q, call=inputs, scan=scan)
    return saved


def scan_backward(
    call: AttendGrad, inputs: Fields, grad_residual: Tensor, grad_initial: Tensor | None
) -> Tensor:
    """Fills the two gradients, and returns that of the state after each chunk."""
    grad_states = new_per_chunk(call, call.k.shape[3])
    grad_final, grad_output = as_states(call.grad_final_state), rows_fields(call.grad_output)
    scan = scan_fields(grad_final, grad_initial, grad_output, grad_residual)
    scan["saved"] = {"states": grad_states, "v_new": None}
    scan["prepared"] = prepared_fields(call, inputs)
    launch(_C.scan_backward, call.q, call=inputs, scan=scan)
    return grad_states


def prepared_fields(call: Call, inputs: Fields) -> Fields | None:
    """Scratch that sends a call to the scan for few heads, if that is the faster one."""
    if not has_few_long_heads(call):
        return None
    shape = (most_chunks(call) + sequence_count(call), call.v.shape[2])
    size = _C.prepared_bytes(inputs["rule"], call.normalize)
    return {
        "chunks": call.q.new_empty((*shape, size), dtype=torch.uint8),
        "ready": call.q.new_empty(shape, dtype=torch.int32),
        "count": shape[0],
    }


def has_few_long_heads(call: Call) -> bool:
    """Whether the scan would leave half the SMs idle, for long enough to repay another launch."""
    batch, tokens, heads, value_dim = call.v.shape
    sequences = sequence_count(call)
    ctas = sequences * heads * -(-value_dim // _CTA_CHANNELS)
    min_tokens = _MIN_SCALAR_GATE_TOKENS if call.g.ndim == 3 else _MIN_CHANNEL_GATE_TOKENS
    return (
        sequences <= _C.MAX_PREPARED_SEQUENCES
        and batch * tokens >= min_tokens * sequences
        and 0 < 2 * ctas <= multiprocessors(call.q.get_device())
    )
