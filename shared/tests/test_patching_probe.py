import pytest
import torch
from torch import nn

from samebits.core.patching import computes, stand_in_key


class Norm(nn.Module):
    def __init__(self, finish=lambda norm, y: y * norm.weight, eps=1e-6):
        super().__init__()
        self.weight, self.proj = nn.Parameter(torch.ones(8)), nn.Linear(8, 8)
        self.finish, self.eps = finish, eps

    def forward(self, x):
        wide = self.proj(x).float()
        y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return self.finish(self, y.to(x.dtype))


def is_rms_norm(module):
    def rms_norm(twin, x):
        return nn.functional.rms_norm(twin.proj(x), (8,), twin.weight, 1e-6)

    return computes(
        module, rms_norm, [(64, 8)], stubs={"proj": (64, 8)}, parameters={"weight": (8,)}
    )


@pytest.mark.parametrize(
    "other",
    [
        {"eps": 1e-5},
        {"eps": 0.0},
        {"finish": lambda norm, y: y},
        {"finish": lambda norm, y: y * (1 + norm.weight)},
        {"finish": lambda norm, y: y * norm.weight.detach()},
        {"finish": lambda norm, y: (y * norm.weight).float()},
        {"finish": lambda norm, y: y * norm.weight + norm.proj.bias},
        {"finish": lambda norm, y: y * norm.weight + 0 * norm.proj(y)},
        {"finish": lambda norm, y: y * norm.weight + 0 * torch.rand(())},
        {"finish": lambda norm, y: y * norm.weight * (1 if norm.training else 0.999)},
    ],
)
def test_near_misses(other):
    assert is_rms_norm(Norm())
    assert not is_rms_norm(Norm(**other))


def test_a_probe_leaves_no_trace():
    def finish(norm, y):
        norm.seen.append(norm.steps.add_(1))
        norm.last = torch.rand(())
        return y * norm.weight

    module, calls = Norm(finish).eval(), []
    module.seen, module.steps = [], nn.Buffer(torch.zeros(()))
    for each in module.modules():
        each.register_forward_pre_hook(lambda *call: calls.append(call))
    names, random_state = set(vars(module)), torch.get_rng_state()
    assert not is_rms_norm(module)
    assert (calls, module.seen, module.steps, module.training) == ([], [], 0, False)
    assert (set(vars(module)), module.weight.grad) == (names, None)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_callers_modes_dont_matter():
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert is_rms_norm(Norm())
        assert not is_rms_norm(Norm(lambda norm, y: y * norm.weight.detach()))


def test_modules_share_a_key_only_if_they_are_alike():
    hooked = Norm()
    hooked.proj.register_forward_hook(print)
    others = [Norm(eps=1e-5), Norm(lambda norm, y: y), hooked]
    assert stand_in_key(Norm()) == stand_in_key(Norm())
    assert len({stand_in_key(module) for module in (Norm(), *others)}) == 4
