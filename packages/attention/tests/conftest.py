from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.attention import attention, indices, oracle
from samebits.attention.samples import sample, sdpa
from samebits.core.settings import requested_backend
from samebits.core.testing import normal

# Each is a compiled variant of the kernels, so tests share these few.
OPTIONS = {
    "causal": {},
    "not causal": {"causal": False},
    "window, sinks and cap": {"window": 75, "sinks": True, "softcap": 3.0},
}
ON_EVERY_BACKEND = {
    Path(__file__).with_name(f"test_{name}.py")
    for name in ("invariance", "paged", "promises", "values")
}


def pytest_configure(config):
    config.addinivalue_line("markers", "interpreted: its last variant runs in Triton's interpreter")


def pytest_collection_modifyitems(config, items):
    """The interpreter takes seconds for each attention test, so most run Triton only on a GPU."""
    if config.option.gpu:
        return
    slow = [x for x in items if x.path in ON_EVERY_BACKEND and _backend_of(x) == "triton"]
    kept = {x.originalname: x for x in slow if x.get_closest_marker("interpreted")}
    left_out = set(slow) - set(kept.values())
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def pytest_generate_tests(metafunc):
    if "each_size" in metafunc.fixturenames:
        metafunc.parametrize("each_size", [64, 128, 256] if metafunc.config.option.gpu else [64])


@pytest.fixture
def unchecked(monkeypatch):
    """Lets a CPU reach the backends with offsets that only a GPU would bring them."""
    monkeypatch.setattr(indices, "broken_rule", lambda offsets, tokens: None)


class Runner:
    """Makes inputs on the test's device, and names a call's result and gradients."""

    def __init__(self, device):
        self.device = device

    @property
    def length(self):
        """Of a long sequence: several segments, unless Triton's interpreter must run it."""
        if self.device.type != "cpu":
            return 2200
        return 140 if requested_backend(None) == "triton" else 600

    def sample(self, rows, keys=None, *, size=None, sinks=False, seed=0, **more):
        """Also takes the call's options."""
        on_cpu = self.device.type == "cpu"
        heads = more.pop("heads", (2, 1) if on_cpu else (8, 2))
        size, dtype = size or (64 if on_cpu else 128), more.pop("dtype", torch.bfloat16)
        inputs = sample(rows, keys, heads, size, dtype, seed, sinks=sinks) | more
        return {n: x.to(self.device) if torch.is_tensor(x) else x for n, x in inputs.items()}

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def upstream(self, q):
        return normal(q.shape, 99, dtype=torch.bfloat16).to(q)

    def both(self, inputs, upstream=None, function=attention):
        names = [name for name in ("q", "k", "v", "sinks") if name in inputs]
        leaves = {name: inputs[name].detach().requires_grad_() for name in names}
        result = function(**inputs | leaves)
        upstream = self.upstream(result) if upstream is None else upstream
        grads = torch.autograd.grad(result, list(leaves.values()), upstream)
        return {"result": result.detach()} | dict(zip(names, grads, strict=True))

    def sdpa(self, **inputs):
        """Its fused kernels: the other one computes in float32 throughout."""
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            return sdpa(**inputs)

    def errors(self, inputs, function=attention):
        """The norm of each tensor's error against float64, over its own norm."""
        upstream = self.upstream(inputs["q"])
        wide = {n: x.double() if _is_float(x) else x for n, x in inputs.items()}
        exact = self.both(wide, upstream.double(), oracle.attention)
        results = self.both(inputs, upstream, function)
        return {n: float((results[n].double() - x).norm() / x.norm()) for n, x in exact.items()}

    def assert_as_accurate_as_sdpa(self, inputs):
        """SDPA has no sinks or cap, so its errors are those without them."""
        ours = self.errors(inputs)
        plain = {name: x for name, x in inputs.items() if name not in ("sinks", "softcap")}
        limits = {name: 1.5 * error for name, error in self.errors(plain, self.sdpa).items()}
        limits["sinks"] = 8 * limits["q"]  # one sum for each head, whose terms cancel
        assert {n: (x, limits[n]) for n, x in ours.items() if not x <= limits[n]} == {}


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


@pytest.fixture
def run(device):
    return Runner(device)


@pytest.fixture(params=list(OPTIONS))
def options(request):
    return OPTIONS[request.param]


@pytest.fixture(params=[name for name in OPTIONS if name != "not causal"])
def causal_options(request):
    return OPTIONS[request.param]
