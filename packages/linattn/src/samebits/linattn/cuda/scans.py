"""The scans over each sequence's chunks: forward, recomputed, and backward."""

from torch import Tensor

from samebits.core.cuda import Fields, launch
from samebits.linattn.calls import Attend, Attended, AttendGrad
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


def attend(call: Attend, out: Attended) -> None:
    inputs = call_fields(call)
    scan = scan_fields(as_states(call.initial_state), out.final_state, inputs["v"], out.output)
    scan["saved"] = {"states": out.saved_states, "v_new": out.saved_updates}
    scan["checkpoints"] = {
        "states": out.checkpoint_states,
        "offsets": out.checkpoint_offsets,
        "every": min(call.checkpoint_every // CHUNK, 2**30),
    }
    launch(_C.attend, call.q, call=inputs, scan=scan)


def saved_or_recomputed(call: AttendGrad, inputs: Fields) -> Fields:
    """The state before each chunk, and its v_new: from the forward pass, or from another scan."""
    if call.saved_states is not None:
        launch(_C.plan, call.q, call=inputs, checkpoints=None)
        return {"states": aligned(call.saved_states), "v_new": aligned(call.saved_updates)}
    saved = {"states": new_per_chunk(call, call.k.shape[3]), "v_new": new_per_chunk(call, CHUNK)}
    scan = scan_fields(as_states(call.initial_state), None, inputs["v"], None)
    launch(_C.attend, call.q, call=inputs, scan=scan | {"saved": saved})
    return saved


def scan_backward(
    call: AttendGrad, inputs: Fields, grad_residual: Tensor, grad_initial: Tensor | None
) -> Tensor:
    """Fills the two gradients, and returns that of the state after each chunk."""
    grad_states = new_per_chunk(call, call.k.shape[3])
    grad_final, grad_output = as_states(call.grad_final_state), rows_fields(call.grad_output)
    scan = scan_fields(grad_final, grad_initial, grad_output, grad_residual)
    scan["saved"] = {"states": grad_states, "v_new": None}
    launch(_C.scan_backward, call.q, call=inputs, scan=scan)
    return grad_states
