"""The CUDA backend, for Hopper: hands tensors and sizes to the kernels in csrc/.

Each dict here is a struct of csrc/linattn.h.
"""

import importlib
from functools import partial

import torch
from torch import Tensor

from samebits.core.cuda import DTYPE_CODES, Fields, launch, multiprocessors
from samebits.core.layout import VECTOR_BYTES, starts_rows_on_vectors
from samebits.linattn.calls import (
    Append,
    Appended,
    Attend,
    Attended,
    AttendGrad,
    Call,
    InputGrads,
    most_chunks,
    sequence_count,
    slot_count,
    state_shape,
)
from samebits.linattn.contract import CHUNK

_C = importlib.import_module("samebits.linattn._C")

_GDN, _KDA, _GDN2 = range(3)
_GATE_KINDS = {"log": 0, "softplus": 1, "sigmoid": 2}
_DTYPES = (torch.bfloat16, torch.float16)
_VECTOR = VECTOR_BYTES // 2


def unsupported(call: Call) -> str | None:
    if call.q.dtype not in _DTYPES:
        return f"q must be bfloat16 or float16, got {call.q.dtype}"
    key_dim, value_dim = call.k.shape[3], call.v.shape[3]
    if max(key_dim, value_dim) > _C.MAX_HEAD_DIM or (key_dim | value_dim) % _VECTOR:
        return (
            f"K and V must be multiples of {_VECTOR} and at most {_C.MAX_HEAD_DIM}, "
            f"got {key_dim} and {value_dim}"
        )
    return None


def attend(call: Attend, out: Attended) -> None:
    inputs = _call_fields(call)
    scan = _scan_fields(_as_states(call.initial_state), out.final_state, inputs["v"], out.output)
    scan["saved"] = {"states": out.saved_states, "v_new": out.saved_updates}
    scan["checkpoints"] = {
        "states": out.checkpoint_states,
        "offsets": out.checkpoint_offsets,
        "every": min(call.checkpoint_every // CHUNK, 2**30),
    }
    launch(_C.attend, call.q, call=inputs, scan=scan)


def append(call: Append, out: Appended) -> None:
    inputs = _call_fields(call)
    cache = {
        "lengths": call.lengths,
        "length_stride": call.lengths.stride(0),
        "slots": _array(call.slots),
        "slot_count": slot_count(call),
        "k": _tokens(call.held_k),
        "v": _tokens(call.held_v),
        "g": _tokens(call.held_g),
        "b": _tokens(call.held_b),
    }
    scan = _scan_fields(call.states, out.final_state, inputs["v"], out.output)
    launch(_C.append, call.q, call=inputs, cache=cache, scan=scan)


def attend_backward(call: AttendGrad, out: InputGrads) -> None:
    inputs = _call_fields(call)
    run = partial(launch, call=inputs)
    saved, grad_output = _saved_or_recomputed(call, inputs), _rows(call.grad_output)

    # This leaves the gradient of the residual in `out.v`. That is v's, or in GDN-2 that of w v.
    grad_states = _new_per_chunk(call, call.k.shape[3])
    grad_initial = _float32_buffer(out.initial_state)
    scan = _scan_fields(_as_states(call.grad_final_state), grad_initial, grad_output, out.v)
    scan["saved"] = {"states": grad_states, "v_new": None}
    run(_C.scan_backward, call.q, scan=scan)
    if out.initial_state is not None and grad_initial is not None:
        out.initial_state.copy_(grad_initial)  # nothing to do if they are one tensor

    grad_gate = out.g if call.gate == "log" else _float32_buffer(out.g)
    ctas, group_sums = multiprocessors(call.q.get_device()), None
    if call.k.shape[2] != call.v.shape[2]:
        group_sums = call.k.new_empty((ctas, _C.GROUP_SUMS), dtype=torch.float32)
    grads = {
        "saved": saved,
        "grad_states": grad_states,
        "grad_output": grad_output,
        "grad_residual": _tokens(out.v),
        "q": _tokens(out.q),
        "k": _tokens(out.k),
        "g": _tokens(grad_gate),
        "b": _tokens(out.b),
        "max_ctas": ctas,
        "group_sums": group_sums,
    }
    run(_C.backward_dqkg, call.q, grads=grads)

    if call.gate != "log":
        tiles = -(-call.g.shape[:2].numel() // _C.GATE_TILE)
        grads = {
            "grad_gate": grad_gate,
            "sums": call.g.new_empty((tiles, *call.g.shape[2:], 2), dtype=torch.float32),
            "g": _array(out.g),
            "log_rate": _array(out.A_log),
            "bias": _array(out.dt_bias),
        }
        run(_C.gate_backward, call.q, grads=grads)
    if out.w is not None:
        run(_C.write_gate_backward, call.q, grad_v=_tokens(out.v), grad_w=_tokens(out.w))
    if call.cu_seqlens is not None:
        for grad in (out.q, out.k, out.g, out.b, *(() if out.w is None else (out.v, out.w))):
            run(_C.fill_tail, call.q, out=_array(grad), width=grad.shape[2:].numel())


def _saved_or_recomputed(call: AttendGrad, inputs: Fields) -> Fields:
    """The state before each chunk, and its v_new: from the forward pass, or from another scan."""
    if call.saved_states is not None:
        launch(_C.plan, call.q, call=inputs, checkpoints=None)
        return {"states": _aligned(call.saved_states), "v_new": _aligned(call.saved_updates)}
    saved = {"states": _new_per_chunk(call, call.k.shape[3]), "v_new": _new_per_chunk(call, CHUNK)}
    scan = _scan_fields(_as_states(call.initial_state), None, inputs["v"], None)
    launch(_C.attend, call.q, call=inputs, scan=scan | {"saved": saved})
    return saved


def _call_fields(call: Call) -> Fields:
    batch, tokens, key_heads, key_dim = call.k.shape
    _, _, heads, value_dim = call.v.shape
    offsets = call.cu_seqlens
    rule = _GDN2 if call.w is not None else _KDA if call.g.ndim == 4 else _GDN
    return {
        "rule": rule,
        "sizes": {
            "batch": batch,
            "tokens": tokens,
            "sequences": sequence_count(call),
            "key_heads": key_heads,
            "heads": heads,
            "key_dim": key_dim,
            "value_dim": value_dim,
        },
        "q": _rows(call.q),
        "k": _rows(call.k),
        "v": _rows(call.v),
        "g": _tokens(call.g) if rule == _GDN else _rows(call.g),
        "b": _rows(call.b) if rule == _GDN2 else _tokens(call.b),
        "w": _rows(call.w),
        "offsets": _array(offsets),
        "malformed": None if offsets is None else offsets.new_empty(1, dtype=torch.int32),
        "gate": {
            "kind": _GATE_KINDS[call.gate],
            "lower_bound": call.lower_bound,
            "log_rate": _array(call.A_log),
            "bias": _array(_aligned(call.dt_bias)),
        },
        "scale": call.scale,
        "normalize": call.normalize,
        "beta_range": call.beta_range,
    }


def _scan_fields(
    state_in: Tensor | None, state_out: Tensor | None, rows: Fields | None, output: Tensor | None
) -> Fields:
    return {
        "state_in": state_in,
        "state_in_stride": 0 if state_in is None else state_in.stride(0),
        "state_out": state_out,
        "input": rows,
        "output": _tokens(output),
        "saved": None,
        "checkpoints": None,
    }


def _aligned(x: Tensor | None) -> Tensor | None:
    """The tensor, or a copy if its rows can't be read as whole vectors."""
    if x is None or (x.data_ptr() % VECTOR_BYTES == 0 and x.is_contiguous()):
        return x
    return x if starts_rows_on_vectors(x) else x.clone(memory_format=torch.contiguous_format)


def _as_states(x: Tensor | None) -> Tensor | None:
    return _aligned(x if x is None or x.dtype == torch.float32 else x.float())


def _new_per_chunk(call: Call, width: int) -> Tensor:
    heads, value_dim, _ = state_shape(call)
    return call.k.new_empty((most_chunks(call), heads, value_dim, width))


def _float32_buffer(out: Tensor | None) -> Tensor | None:
    """`out` itself, if it is float32."""
    if out is None or out.dtype == torch.float32:
        return out
    return torch.empty_like(out, dtype=torch.float32)


def _rows(x: Tensor | None) -> Fields | None:
    return _tokens(_aligned(x))


def _tokens(x: Tensor | None) -> Fields | None:
    if x is None:
        return None
    strides, size = x.stride(), x.itemsize
    return {
        "data": x,
        "dtype": DTYPE_CODES[x.dtype],
        "item_bytes": size,
        "batch_bytes": strides[0] * size,
        "token_bytes": strides[1] * size,
        "head_bytes": strides[2] * size,
    }


def _array(x: Tensor | None) -> Fields | None:
    return None if x is None else {"data": x, "dtype": DTYPE_CODES[x.dtype]}
