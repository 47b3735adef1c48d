import pytest
import torch

from samebits.core.testing import normal
from samebits.matmul.cases import sample


@pytest.fixture(autouse=True)
def few_programs(request, monkeypatch):
    """The interpreter's time follows the number of programs, so it gets the tiles of a tiny GPU."""
    from samebits.matmul.triton import tiles  # once the plugin has set TRITON_INTERPRET

    if not request.config.getoption("gpu"):
        monkeypatch.setattr(tiles, "multiprocessors", lambda _: 1)
    clear = tiles.choose_tile.cache_clear
    clear()
    yield
    clear()


@pytest.fixture
def make(device):
    """`cases.sample` on the device, as a list, and then an upstream gradient."""

    def make(rows, weight_shape, *arguments, **options):
        inputs = [*sample(rows, weight_shape, *arguments, **options).values()]
        upstream = normal((*rows, weight_shape[-2]), 99, dtype=inputs[0].dtype)
        return [tensor.to(device) for tensor in (*inputs, upstream)]

    return make


@pytest.fixture
def differentiate():
    """A function's result, and then the gradient of each floating-point argument."""

    def differentiate(function, *arguments, upstream, **options):
        arguments = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
        result = function(*arguments, **options)
        leaves = [x for x in arguments if x.requires_grad]
        return [result.detach(), *torch.autograd.grad(result, leaves, upstream.to(result.dtype))]

    return differentiate
