"""The fast path, on a stand-in for an extension that reads and writes through addresses."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from samebits.core import QualificationError, cuda, plan, strict, trace, use_backend
from samebits.core import fast_path as module
from samebits.core.fast_path import fast_path
from samebits.core.op import Op, Step


def floats_at(address, count):
    return (ctypes.c_float * count).from_address(address)


def multiply(x, other, y, count):
    pairs = zip(floats_at(x, count), floats_at(other, count), strict=True)
    floats_at(y, count)[:] = [a * b for a, b in pairs]


def launcher(arguments, device, stream, recording):
    """What samebits/launcher.h makes of `multiply`."""
    *tensors, count = arguments.values()

    def relauncher(sources):
        return lambda addresses, _: multiply(*(addresses[at] + by for at, by in sources), count)

    if recording is not None:
        recording.append((tensors, relauncher))
    multiply(*(x.data_ptr() for x in tensors), count)


@pytest.fixture
def product(toy, monkeypatch):
    """`.run(x, other, then)` is a decorated function, and `.full` counts its full runs."""

    def kernel(call, out):
        x, other = call.x.contiguous(), call.other.contiguous()
        cuda.launch(launcher, x, x=x, other=other, y=out.y, count=x.numel())

    def allocate(call: toy.Product, *given: torch.Tensor) -> toy.Result:
        return toy.Result(*given) if given else toy.allocate(call)

    monkeypatch.setattr("samebits.toy.cuda.multiply", kernel)
    monkeypatch.setattr("samebits.core.dispatch.why_unavailable", lambda *_: None)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(plan, "_allocate", torch._C._dynamo.guards._empty_strided_cpu)
    monkeypatch.setattr(toy._square, "step", Step("multiply", allocate))
    state = SimpleNamespace(full=0, after=lambda y: y)

    @fast_path
    def run(x, other, option=None, out=None):
        state.full += 1
        other = other[1:] if len(other) > len(x) else other
        given = () if out is None else (out,)
        return state.after(toy._square(toy.Product(x, other), None, given).y)

    def warm(*args, **kwargs):
        for _ in range(2):
            run(*args, **kwargs)
        state.full = 0

    state.run, state.warm = run, warm
    return state


def vector(*values):
    return torch.tensor(values, dtype=torch.float32)


def test_a_third_call_runs_on_its_own_tensors_and_skips_the_function(product):
    product.warm(vector(1, 1), vector(1, 1, 1))
    first = product.run(vector(2, 3), vector(0, 4, 5))
    second = product.run(vector(1, 2), vector(0, 3, 4))
    assert (first.tolist(), second.tolist(), product.full) == ([8, 15], [3, 8], 0)


def test_views_of_one_tensor_are_told_apart(product):
    product.warm(*vector(*range(8)).chunk(2))
    assert product.run(vector(1, 2, 3, 4), vector(2, 2, 2, 2)).tolist() == [2, 4, 6, 8]
    assert product.full == 0


def test_one_tensor_given_twice_is_not_taken_for_two(product):
    x = vector(1, 2)
    product.warm(x, x)
    assert product.run(x, vector(3, 4)).tolist() == [3, 8]


@pytest.mark.parametrize(
    ("known", "other"), [(1, True), (1.0, 1), (0.0, -0.0), ("a", "b"), ((1, 2), (1, 3)), (1, [1])]
)
def test_another_option_takes_the_full_path(product, known, other):
    product.warm(vector(1), vector(1), known)
    product.run(vector(1), vector(1), known)
    assert product.full == 0
    product.run(vector(1), vector(1), other)
    assert product.full == 1


@pytest.mark.parametrize(
    "x",
    [
        vector(1, 0, 2, 0)[::2],
        vector(0, 1, 2)[1:],
        torch._neg_view(vector(-1, -2)),
        vector(1, 2).requires_grad_(),
    ],
)
def test_another_tensor_takes_the_full_path(product, x):
    product.warm(vector(0, 0), vector(0, 0))
    assert (product.run(x, vector(3, 4)).tolist(), product.full) == ([3, 8], 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("x", "after", "expected"),
    [
        (vector(1, 0, 2, 0)[::2], lambda y: y, [3, 8]),  # a copy of an input
        (vector(1, 2), lambda y: y.add_(1), [4, 9]),
        (vector(1, 2), lambda y: y.double(), [3, 8]),
        (vector(1, 2), lambda y: y[1:], [8]),
        (vector(1, 2), lambda y: y.flip(0), [8, 3]),
    ],
)
def test_a_call_that_does_more_than_launch_is_never_cut_short(product, mode, x, after, expected):
    product.after = after
    with mode():
        product.warm(x, vector(0, 0))
        assert (product.run(x, vector(3, 4)).tolist(), product.full) == (expected, 1)


def test_a_result_keeps_its_structure_and_shape(product, toy):
    product.after = lambda y: (toy.Result(y.view(2, 1)), None)
    product.warm(vector(0, 0), vector(0, 0))
    result, nothing = product.run(vector(1, 2), vector(3, 4))
    assert (result.y.tolist(), nothing, product.full) == ([[3], [8]], None, 0)


def test_out_is_written_and_an_overlap_is_refused(product):
    product.warm(vector(0, 0), vector(0, 0), out=vector(0, 0))
    x, out = vector(1, 2), vector(0, 0)
    assert product.run(x, vector(3, 4), out=out) is out
    assert (out.tolist(), out._version, product.full) == ([3, 8], 1, 0)
    with pytest.raises(ValueError, match="out overlaps the memory that x spans"):
        product.run(x, vector(3, 4), out=x[:])


def test_a_plan_is_traced_and_strict_and_follows_the_backend(product):
    x, other = vector(1, 2), vector(3, 4)
    product.warm(x, other)
    with trace() as records:
        product.run(x, other)
    assert [(record.op, record.backend) for record in records] == [("toy_square", "cuda")]
    with strict(), pytest.raises(QualificationError):
        product.run(x, other)
    with mock.patch("samebits.core.qualification.require"), strict():
        assert product.run(x, other).tolist() == [3, 8]
    assert product.full == 0
    with use_backend("reference"), trace() as records:
        product.run(x, other)
    assert [record.backend for record in records] == ["reference"]


def test_recomputation_takes_the_full_path(product):
    x, other, weight = vector(1, 2), vector(3, 4), vector(1, 1).requires_grad_()
    product.warm(x, other)
    checkpoint(lambda w: product.run(x, other) * w, weight, use_reentrant=False).sum().backward()
    assert (weight.grad.tolist(), product.full) == ([3, 8], 1)


def test_ever_new_signatures_take_bounded_memory(product, monkeypatch):
    monkeypatch.setattr(module, "_MOST_SIGNATURES", 4)
    for option in range(10):
        product.run(vector(1), vector(1), option)
    assert len(module._plans) <= 4


def test_one_op_name_is_registered_once(toy):
    with pytest.raises(ValueError, match="samebits::toy_square is already registered"):
        Op(toy.TOY, "toy_square", toy.STEP)
