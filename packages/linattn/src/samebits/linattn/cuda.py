"""The CUDA backend, for Hopper: hands pointers and sizes to the kernels in csrc/."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from samebits.core.cuda import DTYPE_CODES, multiprocessors, pointer, stream_struct
from samebits.core.layout import VECTOR_BYTES, contiguous_like, starts_rows_on_vectors
from samebits.linattn.calls import (
    Append,
    Appended,
    Attend,
    Attended,
    AttendGrad,
    Call,
    InputGrads,
    most_chunks,
    slot_count,
    state_shape,
)
from samebits.linattn.contract import CHUNK

_C = importlib.import_module("samebits.linattn._C")

Struct = tuple[object, ...]
_GDN, _KDA, _GDN2 = range(3)
_GATE_KINDS = {"log": 0, "softplus": 1, "sigmoid": 2}
_DTYPES = (torch.bfloat16, torch.float16)
_VECTOR = VECTOR_BYTES // 2
_NO_ARRAY: Struct = (0, 0)
_NO_TOKENS, _NOT_SAVED, _NO_CHECKPOINTS = (0,) * 5, (0, 0), (0, 0, 0)


def unsupported(call: Call) -> str | None:
    if call.q.dtype not in _DTYPES:
        return f"q must be bfloat16 or float16, got {call.q.dtype}"
    key_dim, value_dim = call.k.shape[3], call.v.shape[3]
    if key_dim > _C.WIDEST or value_dim > _C.WIDEST or (key_dim | value_dim) % _VECTOR:
        return (
            f"K and V must be multiples of {_VECTOR} and at most {_C.WIDEST}, "
            f"got {key_dim} and {value_dim}"
        )
    return None


def attend(call: Attend, out: Attended) -> None:
    x = _Inputs(call)
    every = min(call.checkpoint_every // CHUNK, 2**30)
    scan = (
        *x.states(call.initial_state),
        pointer(out.final_state),
        x.v,
        _tokens(out.output),
        (pointer(out.saved_states), pointer(out.saved_updates)),
        (pointer(out.checkpoint_states), pointer(out.checkpoint_offsets), every),
    )
    _C.attend(x.call, scan, x.stream)


def append(call: Append, out: Appended) -> None:
    x = _Inputs(call)
    _C.append(*_appending(call, x, out), x.stream)


def append_launcher(call: Append, out: Appended) -> Callable[[Tensor, list[int]], Tensor] | None:
    """For `repeats`: this call on other addresses, unless an input has to be copied."""
    x = _Inputs(call)
    if x.kept:
        return None
    launch = _C.append_launcher(*_appending(call, x, out))
    packed = call.cu_seqlens is not None

    def launcher(v: Tensor, addresses: list[int]) -> Tensor:
        output, malformed = contiguous_like(v), _flag_like(v) if packed else None
        launch(addresses, output.data_ptr(), pointer(malformed), stream_struct(v))
        return output

    return launcher


def attend_backward(call: AttendGrad, out: InputGrads) -> None:
    x = _Inputs(call)
    saved, of_output = _saved(call, x), x.rows(call.grad_output)
    of_states = _room_for_chunks(call, call.k.shape[3])
    of_initial = _float32_room(out.initial_state)
    ends = *x.states(call.grad_final_state), pointer(of_initial)
    scan = (*ends, of_output, _tokens(out.v), (of_states.data_ptr(), 0), _NO_CHECKPOINTS)
    _C.scan_backward(x.call, scan, x.stream)
    if out.initial_state is not None and of_initial is not None:
        out.initial_state.copy_(of_initial)  # nothing to do if they are one

    g = out.g if call.gate == "log" else _float32_room(out.g)
    blocks, group_sums = multiprocessors(call.q.get_device()), None
    if call.k.shape[2] != call.v.shape[2]:
        group_sums = call.k.new_empty((blocks, _C.GROUP_SUMS), dtype=torch.float32)
    tensors = of_output, *map(_tokens, (out.v, out.q, out.k, g, out.b))
    grads = (saved, of_states.data_ptr(), *tensors, blocks, pointer(group_sums))
    _C.key_gradients(x.call, grads, x.stream)

    if call.gate != "log":
        tiles = -(-call.g.shape[:2].numel() // _C.GATE_TILE)
        sums = call.g.new_empty((tiles, *call.g.shape[2:], 2), dtype=torch.float32)
        targets = map(_array, (out.g, out.A_log, out.dt_bias))
        _C.finish_gates(x.call, (pointer(g), sums.data_ptr(), *targets), x.stream)
    if out.w is not None:
        _C.finish_values(x.call, _tokens(out.v), _tokens(out.w), x.stream)
    if call.cu_seqlens is not None:
        for rest in (out.q, out.k, out.g, out.b, *(() if out.w is None else (out.v, out.w))):
            _C.fill_tail(x.call, _array(rest), rest.shape[2:].numel(), x.stream)


class _Inputs:
    """A call's inputs as the kernels take them. It keeps alive the copies that they need."""

    def __init__(self, call: Call) -> None:
        self.kept: list[Tensor] = []
        self.stream = stream_struct(call.q)
        self.q, self.k, self.v = self.rows(call.q), self.rows(call.k), self.rows(call.v)
        if call.w is not None:
            rule, gates = _GDN2, (self.rows(call.g), self.rows(call.b), self.rows(call.w))
        elif call.g.ndim == 4:
            rule, gates = _KDA, (self.rows(call.g), _tokens(call.b), _NO_TOKENS)
        else:
            rule, gates = _GDN, (_tokens(call.g), _tokens(call.b), _NO_TOKENS)
        batch, tokens, key_heads, key_dim = call.k.shape
        _, _, heads, value_dim = call.v.shape
        sequences, offsets = batch, (_NO_ARRAY, 0)
        if (packed := call.cu_seqlens) is not None:
            self.malformed = _flag_like(packed)
            sequences, offsets = len(packed) - 1, (_array(packed), self.malformed.data_ptr())
        sizes = batch, tokens, sequences, key_heads, heads, key_dim, value_dim
        parameters = _array(call.A_log), _array(self.aligned(call.dt_bias))
        gate = _GATE_KINDS[call.gate], call.lower_bound, *parameters
        options = gate, call.scale, call.normalize, call.beta_range
        self.call = rule, sizes, self.q, self.k, self.v, *gates, *offsets, *options

    def rows(self, x: Tensor) -> Struct:
        return _tokens(self.aligned(x))

    def states(self, x: Tensor | None) -> tuple[int, int]:
        if x is not None and x.dtype != torch.float32:
            self.kept.append(x := x.float())
        return pointer(self.aligned(x)), 0 if x is None else x.shape[1:].numel()

    def aligned(self, x: Tensor | None) -> Tensor | None:
        """With rows that can be read as whole vectors."""
        if x is None or _is_dense(x) or starts_rows_on_vectors(x):
            return x
        self.kept.append(x.clone(memory_format=torch.contiguous_format))
        return self.kept[-1]


def _appending(call: Append, x: _Inputs, out: Appended) -> tuple[Struct, Struct, Struct]:
    held = map(_tokens, (call.held_k, call.held_v, call.held_g, call.held_b))
    cache = (
        call.lengths.data_ptr(),
        call.lengths.stride(0),
        _array(call.slots),
        slot_count(call),
        *held,
    )
    states = call.states.data_ptr(), call.states.stride(0), pointer(out.final_state)
    return x.call, cache, (*states, x.v, _tokens(out.output), _NOT_SAVED, _NO_CHECKPOINTS)


def _flag_like(x: Tensor) -> Tensor:
    return x.new_empty(1, dtype=torch.int32)


def _is_dense(x: Tensor) -> bool:
    return x.data_ptr() % VECTOR_BYTES == 0 and x.is_contiguous()


def _saved(call: AttendGrad, x: _Inputs) -> Struct:
    """Each chunk's first state and its updates: the forward's, or else from another scan."""
    if call.saved_states is not None:
        _C.plan(x.call, x.stream)
        return pointer(x.aligned(call.saved_states)), pointer(x.aligned(call.saved_updates))
    rooms = [_room_for_chunks(call, width) for width in (call.k.shape[3], CHUNK)]
    x.kept += rooms
    saved = tuple(map(pointer, rooms))
    scan = (*x.states(call.initial_state), 0, x.v, _NO_TOKENS, saved, _NO_CHECKPOINTS)
    _C.attend(x.call, scan, x.stream)
    return saved


def _room_for_chunks(call: Call, width: int) -> Tensor:
    heads, value_dim, _ = state_shape(call)
    return call.k.new_empty((most_chunks(call), heads, value_dim, width))


def _float32_room(out: Tensor | None) -> Tensor | None:
    if out is None or out.dtype == torch.float32:
        return out
    return torch.empty_like(out, dtype=torch.float32)


def _tokens(x: Tensor | None) -> Struct:
    if x is None:
        return _NO_TOKENS
    steps = x.stride()
    return x.data_ptr(), DTYPE_CODES[x.dtype], steps[0], steps[1], steps[2]


def _array(x: Tensor | None) -> Struct:
    return _NO_ARRAY if x is None else (x.data_ptr(), DTYPE_CODES[x.dtype])
