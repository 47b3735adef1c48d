"""The fast path, on a stand-in for an extension that reads and writes through addresses."""

import ctypes
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

from samebits.core import QualificationError, cuda, plan, recording, strict, trace, use_backend
from samebits.core import fast_path as module
from samebits.core.fast_path import fast_path
from samebits.core.op import Gradient, Op, Step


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


def launch_product(x, other, y):
    cuda.launch(launcher, x, x=x, other=other, y=y, count=x.numel())


@pytest.fixture
def backend_state(toy, monkeypatch):
    """The toy's CUDA backend launches. `.fills` counts the steps that ran its Python."""

    def fill(call, out):
        state.fills += 1
        state.kernel(call.x.contiguous(), call.other.contiguous(), out.y)

    state = SimpleNamespace(fills=0, kernel=launch_product)
    monkeypatch.setattr("samebits.toy.cuda.multiply", fill)
    monkeypatch.setattr("samebits.core.dispatch.why_unavailable", lambda *_: None)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: -1, raising=False)  # the CPU's index
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(plan, "_allocate", torch._C._dynamo.guards._empty_strided_cpu)
    return state


@pytest.fixture
def product(toy, backend_state, monkeypatch):
    """`.run(x, other, then)` is a decorated function, and `.full` counts its full runs."""

    def allocate(call: toy.Product, *given: torch.Tensor) -> toy.Result:
        return toy.Result(*given) if given else toy.allocate(call)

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


def leaf(*values):
    return vector(*values).requires_grad_()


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


def test_a_gradient_for_a_later_argument_takes_the_full_path(product):
    product.warm(vector(0, 0), leaf(0, 0))
    assert product.run(vector(1, 2), leaf(3, 4)).requires_grad
    assert product.full == 1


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


@cache
def differentiable_product(toy):
    """`x * other`, with a gradient for x."""

    def rule(backward):
        return {"x": backward.run(toy.Product(backward.grads.y, backward.call.other)).y}

    return Op(toy.TOY, "toy_product", toy.STEP, Gradient(toy.STEP, rule, saves=("other",)))


@pytest.fixture
def training(toy, backend_state):
    """`.run(x, other)` is a decorated function, and `.warm()` plans both of its steps."""
    state = backend_state
    state.op = differentiable_product(toy)
    state.run = fast_path(lambda x, other: state.op(toy.Product(x, other)).y)

    def warm():
        for _ in range(2):
            state.run(leaf(0, 0), vector(0, 0)).backward(vector(0, 0))
        state.fills = 0

    state.warm = warm
    return state


def result_and_gradient(run, upstream=None):
    x = leaf(1, 2)
    y = run(x, vector(3, 4))
    y.backward(vector(5, 6) if upstream is None else upstream)
    return y.tolist(), x.grad.tolist()


EXPECTED = ([3, 8], [15, 24])


def test_a_third_call_with_a_gradient_runs_neither_step_in_python(training):
    results = [(result_and_gradient(training.run), training.fills) for _ in range(4)]
    assert results == [(EXPECTED, fills) for fills in (2, 4, 4, 4)]


@pytest.mark.parametrize(
    ("upstream", "gradient", "fills"),
    [
        (vector(5).expand(2), [15, 20], 3),
        (vector(5, 0, 6, 0)[::2], [15, 24], 3),
        (vector(0, 5, 6)[1:], [15, 24], 2),  # misaligned, so it gets a plan of its own
        (torch._neg_view(vector(-5, -6)), [15, 24], 0),
    ],
)
def test_a_gradient_in_another_layout_is_not_misread(training, upstream, gradient, fills):
    training.warm()
    for _ in range(3):
        assert result_and_gradient(training.run, upstream) == ([3, 8], gradient)
    assert training.fills == fills


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_by_plan(training, reentrant):
    def run(x, other):
        return checkpoint(training.run, x, other, use_reentrant=reentrant)

    for _ in range(3):
        training.fills = 0
        assert result_and_gradient(run) == EXPECTED
    assert training.fills == 0


@pytest.mark.parametrize(
    ("unpack", "fills"), [(torch.clone, 0), (lambda x: x.repeat_interleave(2)[::2], 1)]
)
def test_a_planned_backward_reads_what_a_hook_returns(training, unpack, fills):
    training.warm()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x * 2, unpack):
        assert result_and_gradient(training.run) == ([3, 8], [30, 48])
    assert training.fills == fills


def test_a_planned_call_notices_that_a_saved_tensor_has_changed(training):
    training.warm()
    y = training.run(leaf(1, 2), other := vector(3, 4))
    other.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(vector(5, 6))
    assert training.fills == 0


def test_a_planned_result_may_be_changed_in_place(training):
    training.warm()
    assert result_and_gradient(lambda *x: training.run(*x).mul_(2)) == ([6, 16], [30, 48])
    assert training.fills == 0


def test_a_planned_backward_refuses_a_second_order(training):
    for _ in range(3):
        training.fills, x = 0, leaf(1, 2)
        y = training.run(x, vector(3, 4))
        (grad,) = torch.autograd.grad(y, x, leaf(5, 6), create_graph=True)
        assert grad.tolist() == [15, 24]
        with pytest.raises(RuntimeError, match="no second-order gradients"):
            grad.sum().backward()
    assert training.fills == 0


def test_planned_steps_are_traced_and_strict_and_follow_the_backend(training):
    training.warm()
    with trace() as records:
        y = training.run(leaf(1, 2), vector(3, 4))
    with strict():  # backward goes where its forward went
        y.backward(vector(5, 6))
    assert [(x.direction, x.backend) for x in records] == [
        ("forward", "cuda"),
        ("backward", "cuda"),
    ]
    with strict(), pytest.raises(QualificationError):
        training.run(leaf(1, 2), vector(3, 4))
    with use_backend("reference"), mock.patch.object(plan.Plan, "run", side_effect=AssertionError):
        assert result_and_gradient(training.run) == EXPECTED
    assert training.fills == 0


def test_a_planned_step_still_checks_values(training, monkeypatch):
    def check_values(call):
        if call.other.min() < 0:
            raise ValueError("other is negative")

    monkeypatch.setattr(training.op, "step", replace(training.op.step, check_values=check_values))
    training.warm()
    assert (result_and_gradient(training.run), training.fills) == (EXPECTED, 0)
    with pytest.raises(ValueError, match="other is negative"):
        training.run(leaf(1, 2), vector(3, -4))


def test_a_compiled_function_takes_no_plan(training, toy):
    training.warm()
    op = training.op
    torch.compiler.reset()
    run = torch.compile(lambda *x: op(toy.Product(*x)).y, fullgraph=True, backend="aot_eager")
    assert (result_and_gradient(run), training.fills) == (EXPECTED, 2)


def test_threads_share_the_plans_of_steps(training):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(result_and_gradient, [training.run] * 40))
    assert results == [EXPECTED] * 40
    training.warm()
    assert (result_and_gradient(training.run), training.fills) == (EXPECTED, 0)


def test_recordings_in_two_threads_leave_no_mode_behind():
    """Autograd has a thread for each GPU. The first recording to begin is here the first to end."""
    begun, may_end = threading.Event(), threading.Event()

    def record():
        with recording.Recorder([]):
            begun.set()
            may_end.wait()

    thread = threading.Thread(target=record)
    with recording.Recorder([]):
        thread.start()
        begun.wait()
    may_end.set()
    thread.join()
    assert not is_in_torch_dispatch_mode()


@pytest.mark.parametrize("returns_input", [False, True])
def test_recording_a_step_keeps_no_tensor_alive(training, toy, monkeypatch, returns_input):
    """Returning a view of an input, as `inplace_backward` does, is what no plan repeats."""

    def allocate(call):
        return toy.Result(call.x.detach()) if returns_input else toy.allocate(call)

    monkeypatch.setattr(training.op, "step", Step("multiply", allocate))
    gc.disable()
    try:
        for _ in range(3):
            x = leaf(1, 2)
            y = training.run(x, vector(3, 4))
            assert (y.tolist(), y.data_ptr() == x.data_ptr()) == ([3, 8], returns_input)
            references = [weakref.ref(x), weakref.ref(y)]
            del x, y
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert training.fills == (3 if returns_input else 2)


def test_a_backend_that_launches_unseen_is_never_cut_short(training):
    """As the 0.1.0 operators do, while another thread's launches make them worth recording."""

    def kernel(x, other, y):
        recording.launch_count += 1
        multiply(x.data_ptr(), other.data_ptr(), y.data_ptr(), x.numel())

    training.kernel = kernel
    training.warm()
    assert (result_and_gradient(training.run), training.fills) == (EXPECTED, 2)


@pytest.mark.parametrize(("spare_bytes", "held"), [(16, [False, True]), (15, [False] * 3)])
def test_a_step_keeps_its_freed_workspace_only_if_that_is_small(
    training, monkeypatch, spare_bytes, held
):
    def kernel(x, other, y):
        workspace = torch.empty_like(x)
        launch_product(x, other, workspace)
        first = weakref.ref(workspace)
        del workspace
        launch_product(x, other, torch.empty_like(x))
        seen.append(first() is not None)
        launch_product(x, other, y)

    training.kernel, seen = kernel, []
    monkeypatch.setattr(module, "_STEP_SPARE_BYTES", spare_bytes)
    for _ in range(3):
        assert training.run(leaf(1, 2), vector(3, 4)).tolist() == [3, 8]
    assert seen == held
