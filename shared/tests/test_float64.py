import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from samebits.core.suite import installed_suites
from samebits.core.testing import assert_same_bits, in_float64, normal

# The sum is 64, and float32 loses it.
X, ONES = torch.tensor([[2.0**30, 1.0, -(2.0**30)]]).repeat(8, 64), torch.ones(192, 8)


def test_in_float64_widens_only_the_kinds_named():
    x, ones = torch.tensor([[2.0**30, 1.0, -(2.0**30)]]).repeat(1, 64), torch.ones(1, 192)

    def sums():
        dot = functional.conv1d(x[None], weight=ones[None])
        return [functional.linear(x, ones), dot, x.mean() * 192]

    plain = sums()
    assert plain[0] != 64
    with in_float64():
        assert [(total.item(), total.dtype) for total in sums()] == [(64, torch.float32)] * 3
        assert functional.silu(ones.clone(), inplace=True)._version == 1
    with in_float64("convolution", "norm"):
        assert sums()[0] == plain[0]
    with pytest.raises(ValueError, match="kinds must be"):
        in_float64("matmul")


@pytest.mark.parametrize(
    "product",
    [
        lambda: X @ ONES,
        lambda: torch.matmul(X, ONES),
        lambda: X.mm(ONES),
        lambda: torch.mm(X, ONES, out=torch.empty(0)),
        lambda: torch.addmm(torch.zeros(8), X, ONES),
        lambda: torch.zeros(8, 8).addmm_(X, ONES),
        lambda: torch.bmm(X[None], ONES[None]),
        lambda: torch.baddbmm(torch.zeros(8), X[None], ONES[None]),
        lambda: torch.einsum("ik,kj->ij", X, ONES),
        lambda: torch.einsum("ik,kj->ij", [X, ONES]),
        lambda: torch.tensordot(X, ONES, 1),
        lambda: torch.linalg.multi_dot([X, ONES]),
        lambda: torch._grouped_mm(X, ONES.expand(2, -1, -1), torch.tensor([3, 8]).int()),
    ],
)
def test_linear_covers_every_spelling_of_a_product(product):
    assert (product() != 64).all()
    with in_float64("linear"):
        result = product()
    assert (result.unique().tolist(), result.dtype) == ([64], torch.float32)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpointed_function_is_recomputed_in_float64(reentrant, inside):
    scale = torch.ones((), requires_grad=True)
    with in_float64("linear"):
        loss = checkpoint(lambda s: (X @ ONES * s).mean(), scale, use_reentrant=reentrant)
        if inside:
            loss.backward()
    if not inside:
        loss.backward()
    assert (loss.item(), scale.grad.item()) == (64, 64)
    assert checkpoint(lambda s: (X @ ONES * s).mean(), scale, use_reentrant=reentrant) != 64


def test_autocast_still_rounds_the_operands_and_the_result():
    x, weight = normal((4, 16), 0), normal((8, 16), 1)
    expected = (x.bfloat16().double() @ weight.bfloat16().double().T).bfloat16()
    with in_float64("linear"), torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(functional.linear(x, weight), expected)


@pytest.mark.parametrize("suite", installed_suites(), ids=lambda suite: suite.operator.name)
def test_the_references_keep_their_bits(suite):
    case = max(reversed(suite.cases), key=lambda case: bool(case.differentiable))
    inputs = case.inputs_on(torch.device("cpu"))
    with in_float64():
        results = case.evaluate(inputs)
    assert_same_bits(results, case.evaluate(inputs))


def test_in_float64_covers_an_exported_program():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(3000, 8), torch.nn.LayerNorm(8), torch.nn.SiLU(), torch.nn.Softmax(-1)
    )
    x = torch.randn(8, 3000)
    exported = torch.export.export(model, (x,)).module()
    with in_float64():
        expected = model(x)
        assert torch.equal(exported(x), expected)
    assert not torch.equal(exported(x), expected)
