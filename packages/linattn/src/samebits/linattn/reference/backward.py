"""The recurrence's gradient, a token at a time. It always recomputes the states."""

import torch
from torch import Tensor

from samebits.core.numerics.reference import tree_sum
from samebits.linattn.calls import AttendGrad, InputGrads
from samebits.linattn.contract import CHUNK
from samebits.linattn.reference.features import Features, input_gradients, widened
from samebits.linattn.reference.forward import Recurrence, first_state


def attend_backward(call: AttendGrad, out: InputGrads) -> None:
    recurrence = Recurrence(call)
    sequences, x = recurrence.sequences, recurrence.x
    upstream = sequences.by_position(widened(call, call.grad_output))
    state = first_state(call, sequences)
    starts = recurrence.run(state, CHUNK)[2]
    grad_state = torch.zeros_like(state)
    if call.grad_final_state is not None:
        grad_state.copy_(call.grad_final_state[sequences.order])
    grad_query, grad_key, grad_eraser, grad_gate = (torch.empty_like(x.k) for _ in range(4))
    grad_value = torch.empty_like(x.v)

    for start in reversed(range(0, sequences.longest, CHUNK)):
        state, steps = starts[start // CHUNK], []
        for at in range(start, min(start + CHUNK, sequences.longest)):
            decayed, update, state = recurrence.step(at, state)
            steps.append((sequences.rows(at), decayed, update[..., None], state))
        for rows, decayed, update, state in reversed(steps):
            grad_output = upstream[rows, :, :, None]
            grad_query[rows] = _over_values(state * grad_output)
            grad_written = grad_state[: len(state)] + grad_output * recurrence.query[rows, :, None]
            grad_key[rows] = _over_values(grad_written * update)
            grad_value[rows] = tree_sum(grad_written * x.k[rows, :, None])
            grad_update = grad_value[rows, :, :, None]
            grad_eraser[rows] = -_over_values(decayed * grad_update)
            grad_decayed = grad_written - grad_update * recurrence.eraser[rows, :, None]
            grad_gate[rows] = _over_values(grad_decayed * decayed)
            grad_state[: len(state)] = grad_decayed * recurrence.decay[rows, :, None]

    grads = Features(
        q=grad_query * call.scale,
        k=grad_key + grad_eraser * x.b,
        v=grad_value * x.w,
        g=_narrowed(grad_gate, x.g),
        b=_narrowed(grad_eraser * x.k, x.b),
        w=_narrowed(grad_value * x.v, x.w),
    )
    found = input_gradients(call, Features._make(map(sequences.by_sequence, grads)))
    for name in Features._fields:  # whatever padding holds, its gradient is 0
        found[name] = sequences.by_sequence(sequences.by_position(found[name]))
    found["initial_state"] = sequences.unsorted(grad_state)
    for name, grad in out._asdict().items():
        if grad is not None:
            grad.copy_(found[name].reshape(grad.shape))


def _over_values(x: Tensor) -> Tensor:
    return tree_sum(x.transpose(-1, -2))


def _narrowed(grad: Tensor, like: Tensor) -> Tensor:
    return grad if grad.shape == like.shape else tree_sum(grad)[..., None]
