import pytest
import torch

from samebits.core.testing import normal
from samebits.linattn.oracle import recurrence
from samebits.linattn.samples import FUNCTIONS


def pytest_collection_modifyitems(config, items):
    """Head sizes that dispatch gives to Triton have no CUDA variant: test_cuda.py has its own."""

    def absent(item):
        chosen = getattr(getattr(item, "callspec", None), "params", {})
        ours = item.path.is_relative_to(__file__.removesuffix("conftest.py"))
        on_cuda = ours and "cuda" in (chosen.get("backend"), chosen.get("kernels"))
        return on_cuda and any(size > 128 or size % 8 for size in chosen.get("dims", ()))

    config.hook.pytest_deselected(items=[item for item in items if absent(item)])
    items[:] = [item for item in items if not absent(item)]


class Runner:
    """Runs calls on the test's device, and names their outputs and gradients."""

    def __init__(self, device):
        self.device = device

    def moved(self, inputs):
        return {n: x.to(self.device) if torch.is_tensor(x) else x for n, x in inputs.items()}

    def forward(self, rule, inputs, **options):
        return FUNCTIONS[rule](**self.moved(inputs | options))

    def both(self, rule, inputs, upstream=None, **options):
        function = FUNCTIONS.get(rule, rule)
        inputs = self.moved(inputs | options)
        leaves = {n: x.detach().requires_grad_() for n, x in inputs.items() if _is_float(x)}
        results = zip(("output", "final_state"), function(**inputs | leaves), strict=False)
        outputs = {name: x for name, x in results if x is not None}
        if upstream is None:
            upstream = [normal(x.shape, 99, dtype=torch.bfloat16) for x in outputs.values()]
        upstream = [grad.to(x) for grad, x in zip(upstream, outputs.values(), strict=True)]
        grads = torch.autograd.grad(list(outputs.values()), list(leaves.values()), upstream)
        return {n: x.detach() for n, x in outputs.items()} | dict(zip(leaves, grads, strict=True))

    def exact(self, inputs):
        """Computed on the CPU: a launch for each token would crawl under a sanitizer."""
        wide = {n: x.double() if _is_float(x) else x for n, x in inputs.items()}
        return self.moved(Runner(torch.device("cpu")).both(recurrence, wide))

    def assert_close(self, results, exact, limit):
        """By the norm of each tensor's error over its own norm."""
        assert results.keys() == exact.keys()
        errors = {}
        for name, x in exact.items():
            error = (results[name].double() - x).norm()
            errors[name] = float(error / x.norm()) if error != 0 else 0.0
        assert {name: error for name, error in errors.items() if not error <= limit} == {}


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


@pytest.fixture
def run(device):
    return Runner(device)


@pytest.fixture(params=list(FUNCTIONS))
def rule(request):
    return request.param
