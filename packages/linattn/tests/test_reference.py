"""What the reference costs on a packed batch, and which slots it touches."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from samebits.core.testing import assert_same_bits, normal
from samebits.linattn import calls, gdn, reference
from samebits.linattn.samples import sample

STEPS = {
    "attend": (calls.Attend, calls.allocate_attended),
    "attend_backward": (calls.AttendGrad, calls.allocate_input_grads),
    "append": (calls.Append, calls.allocate_appended),
}


def tokens(lengths):
    return sample("gdn", lengths, heads=(1, 1), dims=(4, 4), dtype=torch.float32)


def as_call(kind, inputs, **fields):
    fields |= {"b": inputs["beta"], "scale": 0.5, "gate": "log"} | inputs
    return kind._make(map(fields.get, kind._fields))


class Work(TorchDispatchMode):
    """Counts the elements that operations other than views return."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.elements += sum(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
        return result


def work(lengths, step):
    kind, allocate = STEPS[step]
    inputs, count = tokens(lengths), len(lengths) + 1
    pools = {"states": torch.zeros(count, 1, 4, 4), "lengths": torch.zeros(count).long()}
    call = as_call(kind, inputs, grad_output=inputs["v"], **pools)
    with Work() as counter:
        getattr(reference, step)(call, allocate(call))
    return counter.elements


@pytest.mark.parametrize("step", STEPS)
def test_the_work_follows_the_tokens(step):
    long, short = [100], [1] * 100
    assert work(short[:50] + long + short[50:], step) < 1.2 * (work(long, step) + work(short, step))


@pytest.mark.parametrize("slots", [[-1, 2, -1, 1], [-1] * 4], ids=str)
def test_a_cached_call_writes_only_its_own_slots_of_a_strided_pool(slots):
    inputs, first = tokens([2, 3, 1, 2]), normal((5, 2, 1, 4, 4), 0)
    states, lengths = first.clone(), torch.zeros(5, 2, dtype=torch.int64)
    pools = {"states": states[:, 0], "lengths": lengths[:, 0]}
    call = as_call(calls.Append, inputs, slots=torch.tensor(slots), **pools)
    reference.append(call, calls.allocate_appended(call))

    finals = gdn(**inputs, initial_state=first[slots, 0], output_final_state=True).final_state
    expected = first.clone(), torch.zeros_like(lengths)
    for slot, final, length in zip(slots, finals, inputs["cu_seqlens"].diff(), strict=True):
        if slot != -1:
            expected[0][slot, 0], expected[1][slot, 0] = final, length
    assert_same_bits((states, lengths), expected)
