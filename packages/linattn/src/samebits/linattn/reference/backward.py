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
    of_state = torch.zeros_like(state)
    if call.grad_final_state is not None:
        of_state.copy_(call.grad_final_state[sequences.order])
    of_query, of_key, of_eraser, of_gate = (torch.empty_like(x.k) for _ in range(4))
    of_value = torch.empty_like(x.v)

    for start in reversed(range(0, sequences.longest, CHUNK)):
        state, steps = starts[start // CHUNK], []
        for at in range(start, min(start + CHUNK, sequences.longest)):
            decayed, update, state = recurrence.step(at, state)
            steps.append((sequences.rows(at), decayed, update[..., None], state))
        for rows, decayed, update, state in reversed(steps):
            of_output = upstream[rows, :, :, None]
            of_query[rows] = _over_values(state * of_output)
            of_written = of_state[: len(state)] + of_output * recurrence.query[rows, :, None]
            of_key[rows] = _over_values(of_written * update)
            of_value[rows] = tree_sum(of_written * x.k[rows, :, None])
            of_update = of_value[rows, :, :, None]
            of_eraser[rows] = -_over_values(decayed * of_update)
            of_decayed = of_written - of_update * recurrence.eraser[rows, :, None]
            of_gate[rows] = _over_values(of_decayed * decayed)
            of_state[: len(state)] = of_decayed * recurrence.decay[rows, :, None]

    grads = Features(
        q=of_query * call.scale,
        k=of_key + of_eraser * x.b,
        v=of_value * x.w,
        g=_narrowed(of_gate, x.g),
        b=_narrowed(of_eraser * x.k, x.b),
        w=_narrowed(of_value * x.v, x.w),
    )
    found = input_gradients(call, Features._make(map(sequences.by_sequence, grads)))
    for name in Features._fields:  # whatever padding holds, its gradient is 0
        found[name] = sequences.by_sequence(sequences.by_position(found[name]))
    found["initial_state"] = sequences.unsorted(of_state)
    for name, grad in out._asdict().items():
        if grad is not None:
            grad.copy_(found[name].reshape(grad.shape))


def _over_values(x: Tensor) -> Tensor:
    return tree_sum(x.transpose(-1, -2))


def _narrowed(grad: Tensor, like: Tensor) -> Tensor:
    return grad if grad.shape == like.shape else tree_sum(grad)[..., None]
