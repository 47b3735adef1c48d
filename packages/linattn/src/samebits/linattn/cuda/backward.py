"""The gradients of a call's inputs."""

from functools import partial

import torch
from torch import Tensor

from samebits.core.cuda import launch, multiprocessors
from samebits.linattn.calls import AttendGrad, InputGrads
from samebits.linattn.cuda.fields import _C, aligned, array_fields, call_fields, token_fields
from samebits.linattn.cuda.scans import saved_or_recomputed, scan_backward


def attend_backward(call: AttendGrad, out: InputGrads) -> None:
    inputs = call_fields(call)
    run = partial(launch, call=inputs)
    call = call._replace(grad_output=aligned(call.grad_output))  # so it is copied at most once
    saved = saved_or_recomputed(call, inputs)

    # This leaves the gradient of the residual in `out.v`. That is v's, or in GDN-2 that of w v.
    grad_initial = _float32_buffer(out.initial_state)
    grad_states = scan_backward(call, inputs, out.v, grad_initial)
    if out.initial_state is not None and grad_initial is not None:
        out.initial_state.copy_(grad_initial)  # nothing to do if they are one tensor

    grad_gate = out.g if call.gate == "log" else _float32_buffer(out.g)
    ctas, group_sums = multiprocessors(call.q.get_device()), None
    if call.k.shape[2] != call.v.shape[2]:
        group_sums = call.k.new_empty((ctas, _C.GROUP_SUMS), dtype=torch.float32)
    grads = {
        "saved": saved,
        "grad_states": grad_states,
        "grad_output": token_fields(call.grad_output),
        "grad_residual": token_fields(out.v),
        "q": token_fields(out.q),
        "k": token_fields(out.k),
        "g": token_fields(grad_gate),
        "b": token_fields(out.b),
        "max_ctas": ctas,
        "group_sums": group_sums,
    }
    run(_C.backward_dqkg, call.q, grads=grads)

    if call.gate != "log":
        tiles = -(-call.g.shape[:2].numel() // _C.GATE_TILE)
        grads = {
            "grad_gate": grad_gate,
            "sums": call.g.new_empty((tiles, *call.g.shape[2:], 2), dtype=torch.float32),
            "g": array_fields(out.g),
            "log_rate": array_fields(out.A_log),
            "bias": array_fields(out.dt_bias),
        }
        run(_C.gate_backward, call.q, grads=grads)
    if out.w is not None:
        run(_C.write_gate_backward, call.q, grad_v=token_fields(out.v), grad_w=token_fields(out.w))
    if call.cu_seqlens is not None:
        for grad in (out.q, out.k, out.g, out.b, *(() if out.w is None else (out.v, out.w))):
            run(_C.fill_tail, call.q, out=array_fields(grad), width=grad.shape[2:].numel())


def _float32_buffer(out: Tensor | None) -> Tensor | None:
    """`out` itself, if it is float32."""
    if out is None or out.dtype == torch.float32:
        return out
    return torch.empty_like(out, dtype=torch.float32)
