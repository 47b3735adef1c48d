"""The backward pass: a scan for the states' gradients, then all chunks' gradients in parallel."""

import torch
import triton
from torch import Tensor

from samebits.linattn.calls import AttendGrad, InputGrads, state_shape
from samebits.linattn.triton.dqkg import dqkg, key_block_size
from samebits.linattn.triton.dv import dv
from samebits.linattn.triton.input_gradients import activation_backward, norm_backward
from samebits.linattn.triton.inputs import (
    Inputs,
    activated_inputs,
    beta_activation,
    gate_activation,
)
from samebits.linattn.triton.plan import fill_padding, make_plan
from samebits.linattn.triton.prepare import prepare
from samebits.linattn.triton.scan import scan, scan_backward
from samebits.linattn.triton.tiles import view


def attend_backward(call: AttendGrad, out: InputGrads) -> None:
    plan, x = make_plan(call), activated_inputs(call)
    states, v_new = call.saved_states, call.saved_updates
    prepared = prepare(x, plan, call.scale, with_wy_v=states is None, with_inverse=True)
    if states is None or v_new is None:
        states, v_new = x.k.new_empty((len(plan.chunks), *state_shape(call))), prepared.wy_v
        scan(prepared, plan, call.initial_state, saved_states=states, saved_updates=v_new)

    upstream = view(call.grad_output)  # copied once, if at all
    assert upstream is not None
    grad_output, grad_states = upstream.data, torch.empty_like(states)
    scan_backward(
        prepared,
        plan,
        grad_output=grad_output,
        grad_final=call.grad_final_state,
        grad_initial=out.initial_state,
        grad_v_new=out.v,
        grad_states=grad_states,
    )
    inverse = prepared.inverse
    del prepared

    grads = _gradient_buffers(call, x, out)
    intra = dv(x, plan, call.scale, grads, inverse, v_new, grad_output)
    dqkg(x, plan, call.scale, grads, intra, states, grad_states, v_new, grad_output)

    norm_backward(call.q, grads.q, out.q, call.normalize)
    norm_backward(call.k, grads.k, out.k, call.normalize)
    if grads.g is not out.g:
        gate = gate_activation(call)
        activation_backward(call.g, grads.g, out.g, gate, plan, out.A_log, out.dt_bias)
    if grads.b is not out.b:
        activation_backward(call.b, grads.b, out.b, beta_activation(call), plan)
    for grad in (out.q, out.k, out.v, out.g, out.b, out.w):
        if grad is not None:
            fill_padding(plan, grad)


def _gradient_buffers(call: AttendGrad, x: Inputs, out: InputGrads) -> Inputs:
    """Where the gradients of the activated inputs go: straight to `out` if nothing more is to do.

    A scalar gate or beta gets one partial sum from each block of key channels, and beta one more
    for its use as w.
    """
    per_head, key_dim = x.v.shape[:3], x.k.shape[3]
    parts = triton.cdiv(key_dim, key_block_size(x))

    def buffer(width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return x.k.new_empty((*per_head, width), dtype=dtype)

    grouped = x.k.shape[2] != x.v.shape[2]
    q, k = (buffer(key_dim, grad.dtype) if grouped else grad for grad in (out.q, out.k))
    g = buffer(parts) if x.g.ndim == 3 else out.g if call.gate == "log" else buffer(key_dim)
    if out.w is not None:
        return Inputs(q, k, out.v, g, out.b, out.w)
    beta = buffer(parts + 1)
    return Inputs(q, k, out.v, g, beta, beta)
