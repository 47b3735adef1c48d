"""The gradients of a call's inputs."""

from functools import cache, partial

import torch
from torch import Tensor

from samebits.core.cuda import Fields, launch, multiprocessors
from samebits.linattn.calls import AttendGrad, InputGrads, sequence_count
from samebits.linattn.contract import CHUNK
from samebits.linattn.cuda.fields import (
    _C,
    aligned,
    array_fields,
    as_states,
    call_fields,
    token_fields,
)
from samebits.linattn.cuda.scans import saved_or_recomputed, scan_backward

# What the fused kernel needs to be the faster way.
_MIN_FUSED_TOKENS = 4 * CHUNK  # a sequence, on average
_MIN_FUSED_OCCUPANCY = 0.8  # the share of the SMs that work, over all waves of CTAs
_MIN_PACKED_WAVES = 3.5  # lengths are unknown here, and the longest must not set the time


def attend_backward(call: AttendGrad, out: InputGrads) -> None:
    inputs = call_fields(call)
    run = partial(launch, call=inputs)
    call = call._replace(grad_output=aligned(call.grad_output))  # so it is copied at most once

    # This leaves the gradient of the residual in `out.v`. That is v's, or in GDN-2 that of w v.
    grad_initial = None if out.initial_state is None else _float32_buffer(out.initial_state)
    grad_gate = out.g if call.gate == "log" else _float32_buffer(out.g)
    fused = _can_fuse(call) and _fusing_pays(call)
    backward = _fused_backward if fused else _scan_then_dqkg
    backward(call, inputs, out._replace(g=grad_gate, initial_state=grad_initial))
    if out.initial_state is not None and grad_initial is not None:
        out.initial_state.copy_(grad_initial)  # nothing to do if they are one tensor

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
        others = (out.v, out.w) if out.w is not None else (out.v,) if fused else ()
        for grad in (out.q, out.k, out.g, out.b, *others):
            run(_C.fill_tail, call.q, out=array_fields(grad), width=grad.shape[2:].numel())


def _can_fuse(call: AttendGrad) -> bool:
    (key_heads, key_dim), (heads, value_dim) = call.k.shape[2:], call.v.shape[2:]
    full_heads = key_dim == value_dim == _C.MAX_HEAD_DIM
    return call.g.ndim == 3 and full_heads and 0 < heads <= _C.MAX_FUSED_GROUP * key_heads


def _fusing_pays(call: AttendGrad) -> bool:
    """The fused kernel gives a sequence's head one SM, where dqkg spreads its chunks over all."""
    device, sequences = call.q.get_device(), sequence_count(call)
    ctas = sequences * call.v.shape[2]
    if not ctas or call.q.shape[:2].numel() < _MIN_FUSED_TOKENS * sequences:
        return False
    resident = _resident_fused_ctas(device, call.v.shape[2] // call.k.shape[2])
    if not resident:
        return False
    if call.cu_seqlens is not None:
        return ctas >= _MIN_PACKED_WAVES * resident
    return ctas >= _MIN_FUSED_OCCUPANCY * multiprocessors(device) * -(-ctas // resident)


@cache
def _resident_fused_ctas(device: int, group: int) -> int:
    return multiprocessors(device) if device < 0 else _C.resident_fused_ctas(device, group)


def _fused_backward(call: AttendGrad, inputs: Fields, out: InputGrads) -> None:
    grad_final = as_states(call.grad_final_state)
    grads = {
        "states": saved_or_recomputed(call, inputs, needs_v_new=False)["states"],
        "grad_output": token_fields(call.grad_output),
        "grad_final_state": grad_final,
        "grad_final_stride": 0 if grad_final is None else grad_final.stride(0),
        **{name: token_fields(getattr(out, name)) for name in "qkvgb"},
        "initial_state": out.initial_state,
    }
    launch(_C.fused_backward, call.q, call=inputs, grads=grads)


def _scan_then_dqkg(call: AttendGrad, inputs: Fields, out: InputGrads) -> None:
    saved = saved_or_recomputed(call, inputs, needs_v_new=True)
    grad_states = scan_backward(call, inputs, out.v, out.initial_state)
    ctas, group_sums = multiprocessors(call.q.get_device()), None
    if call.k.shape[2] != call.v.shape[2]:
        group_sums = call.k.new_empty((ctas, _C.GROUP_SUMS), dtype=torch.float32)
    grads = {
        "saved": saved,
        "grad_states": grad_states,
        "grad_output": token_fields(call.grad_output),
        "grad_residual": token_fields(out.v),
        **{name: token_fields(getattr(out, name)) for name in "qkgb"},
        "max_ctas": ctas,
        "group_sums": group_sums,
    }
    launch(_C.backward_dqkg, call.q, call=inputs, grads=grads)


def _float32_buffer(out: Tensor) -> Tensor:
    """`out` itself, if it is float32."""
    if out.dtype == torch.float32:
        return out
    return torch.empty_like(out, dtype=torch.float32)
