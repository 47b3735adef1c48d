"""Backward: the states' gradients by a scan, then every chunk's gradients in parallel."""

import torch
import triton
from torch import Tensor

from samebits.linattn.calls import AttendGrad, InputGrads, state_shape
from samebits.linattn.triton.feature_gradients import finish_gate_gradient, finish_key_gradient
from samebits.linattn.triton.features import (
    Features,
    beta_activation,
    features_of,
    gate_activation,
)
from samebits.linattn.triton.key_gradients import key_block, key_gradients
from samebits.linattn.triton.plan import fill_padding, plan_of
from samebits.linattn.triton.prepare import prepare
from samebits.linattn.triton.scan import scan, scan_backward
from samebits.linattn.triton.tiles import view
from samebits.linattn.triton.value_gradients import value_gradients


def attend_backward(call: AttendGrad, out: InputGrads) -> None:
    plan, x = plan_of(call), features_of(call)
    states, updates = call.saved_states, call.saved_updates
    prepared = prepare(x, plan, call.scale, with_updates=states is None, with_inverse=True)
    if states is None or updates is None:
        states, updates = x.k.new_empty((len(plan.chunks), *state_shape(call))), prepared.updates
        scan(prepared, plan, call.initial_state, saved_states=states, saved_updates=updates)

    upstream = view(call.grad_output)  # copied once, if at all
    assert upstream is not None
    of_output, of_states = upstream.data, torch.empty_like(states)
    scan_backward(
        prepared,
        plan,
        of_output=of_output,
        of_final=call.grad_final_state,
        of_initial=out.initial_state,
        of_updates=out.v,
        of_states=of_states,
    )
    inverse = prepared.inverse
    del prepared

    grads = _room_for_gradients(call, x, out)
    inner = value_gradients(x, plan, call.scale, grads, inverse, updates, of_output)
    key_gradients(x, plan, call.scale, grads, inner, states, of_states, updates, of_output)

    finish_key_gradient(call.q, grads.q, out.q, call.normalize)
    finish_key_gradient(call.k, grads.k, out.k, call.normalize)
    if grads.g is not out.g:
        gate = gate_activation(call)
        finish_gate_gradient(call.g, grads.g, out.g, gate, plan, out.A_log, out.dt_bias)
    if grads.b is not out.b:
        finish_gate_gradient(call.b, grads.b, out.b, beta_activation(call), plan)
    for grad in (out.q, out.k, out.v, out.g, out.b, out.w):
        if grad is not None:
            fill_padding(plan, grad)


def _room_for_gradients(call: AttendGrad, x: Features, out: InputGrads) -> Features:
    """The outputs themselves, where nothing is left to do to a feature's gradient.

    One value a head gets a term from each block of key channels, and beta one more as w.
    """
    per_head, key_dim = x.v.shape[:3], x.k.shape[3]
    parts = triton.cdiv(key_dim, key_block(x))

    def room(width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return x.k.new_empty((*per_head, width), dtype=dtype)

    grouped = x.k.shape[2] != x.v.shape[2]
    q, k = (room(key_dim, grad.dtype) if grouped else grad for grad in (out.q, out.k))
    g = room(parts) if x.g.ndim == 3 else out.g if call.gate == "log" else room(key_dim)
    if out.w is not None:
        return Features(q, k, out.v, g, out.b, out.w)
    beta = room(parts + 1)
    return Features(q, k, out.v, g, beta, beta)
