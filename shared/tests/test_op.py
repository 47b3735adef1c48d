"""The paths of `Op` that the operators' shared promises don't reach."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from samebits.core import QualificationError, library, strict, trace, use_backend
from samebits.core.op import Gradient, Op, Step

X = torch.tensor([1.0, 2.0, 3.0])


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_eager_calls_skip_the_dispatcher(toy, monkeypatch):
    monkeypatch.setattr(toy._square, "_registered", None)
    assert toy.square(X).tolist() == toy.square(torch.nn.Parameter(X)).tolist() == [1, 4, 9]


def test_the_registration_passes_opcheck(toy):
    arguments = (X.clone().requires_grad_(), None, None)
    assert set(torch.library.opcheck(torch.ops.samebits.toy_square, arguments).values()) == {
        "SUCCESS"
    }


def test_a_compiled_function_follows_the_settings(toy, monkeypatch):
    square = compiled(toy.square)

    def backends():
        with trace() as records:
            square(X.clone().requires_grad_()).sum().backward()
        return [record.backend for record in records]

    assert backends() == ["reference"] * 2
    with use_backend("triton"):
        assert backends() == ["triton"] * 2
    assert backends() == ["reference"] * 2
    with strict(), pytest.raises(QualificationError):
        backends()
    monkeypatch.setenv("SAMEBITS_BACKEND", "triton")
    assert backends() == ["triton"] * 2


def test_a_compiled_backward_keeps_its_forwards_backend(toy):
    with use_backend("triton"):
        y = compiled(toy.square)(X.clone().requires_grad_())
    with use_backend("cuda"), trace() as records:
        y.sum().backward()
    assert [(record.direction, record.backend) for record in records] == [("backward", "triton")]


def test_compiled_autograd_traces_the_backward_of_an_eager_call(toy):
    x = X.clone().requires_grad_()
    loss = toy.square(x).sum()
    with compiled_autograd._enable(torch.compile(fullgraph=True, backend="aot_eager")):
        loss.backward()
    assert x.grad.tolist() == [2, 4, 6]


def test_tracers_see_one_op_and_meta_tensors_run_nothing(toy):
    assert "samebits.toy_square" in make_fx(lambda x: toy.square(x))(X).code
    with trace() as records:
        assert toy.square(X.to("meta")).shape == (3,)
    assert records == []


def test_a_backend_never_sees_a_lazy_negation(toy, monkeypatch):
    def reads_memory(call, out):
        out.y.copy_(torch.from_numpy(call.x.detach().numpy()))

    monkeypatch.setattr("samebits.toy.reference.multiply", reads_memory)
    assert toy.square(torch.complex(X, X).conj().imag).tolist() == [-1, -2, -3]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(toy, reentrant):
    x = X.clone().requires_grad_()
    checkpoint(toy.square, x, use_reentrant=reentrant).sum().backward()
    assert x.grad.tolist() == [2, 4, 6]


def test_forward_mode_raises_in_place_of_dropping_the_tangent(toy):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        toy.square(forward_ad.make_dual(X, X))
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(toy.square, (X,), (X,))


def test_a_step_without_a_gradient_raises_in_backward(toy):
    y = Op(toy.TOY, "toy_no_gradient", toy.STEP)(toy.Product(X.clone().requires_grad_(), X)).y
    with pytest.raises(RuntimeError, match="toy_no_gradient has no gradient"):
        y.sum().backward()


def test_a_compiled_step_may_write_its_arguments(toy, monkeypatch):
    def accumulate(call, out):
        out.y.copy_(call.other.add_(call.x))

    monkeypatch.setattr("samebits.toy.reference.accumulate", accumulate, raising=False)
    op = Op(toy.TOY, "toy_accumulate", Step("accumulate", toy.allocate, mutates=("other",)))
    total = torch.ones(3)
    compiled(lambda x, total: op(toy.Product(x, total)).y)(X, total)
    assert total.tolist() == [2, 3, 4]
    assert not library.tracing()


def test_importing_touches_neither_cuda_nor_triton(device):
    """Else a fork after import would break CUDA in the child."""
    program = """
import os, sys, torch
from samebits.core.suite import installed_suites
suites = installed_suites()
assert "triton" not in sys.modules and not torch.cuda.is_initialized()
if os.fork() == 0:
    torch.set_num_threads(1)  # as a DataLoader's worker does: OpenMP's threads don't survive a fork
    for suite in suites:
        suite.cases[0].run(**suite.cases[0].inputs_on(torch.device(sys.argv[1])))
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", program, str(device)], check=True, timeout=120)


def test_a_tensor_may_be_saved_only_for_another_inputs_gradient(toy):
    def rule(backward):
        seen.append(backward.call.x)
        return {}

    gradient = Gradient(toy.STEP, rule, saves=("x",), saves_only_for=(("x", "other"),))
    op, seen = Op(toy.TOY, "toy_saves_only_for", toy.STEP, gradient), []
    for needed in (False, True):
        call = toy.Product(X.clone().requires_grad_(), X.clone().requires_grad_(needed))
        op(call).y.sum().backward()
    assert seen[0] is None
    assert torch.equal(seen[1], X)


def test_a_function_mode_does_not_reach_a_reference(toy):
    class Shifting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result.add_(1) if func.__name__ == "mul" else result

    with Shifting():
        assert (X * X).tolist() == [2, 5, 10]
        assert toy.square(X).tolist() == [1, 4, 9]
