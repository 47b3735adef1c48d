"""The transformers patch on MLPs that no version of transformers has."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout, gelu, silu

from samebits.core import trace
from samebits.core.patching import PatchError
from samebits.core.testing import assert_same_bits, normal
from samebits.core.testing.patches import assert_patch_keeps_the_model, one_rank_mesh
from samebits.swiglu import swiglu
from samebits.swiglu.integrations.transformers import patch

X = normal((5, 8), 0, std=3)


class Mlp(nn.Module):
    def __init__(self, combine):
        super().__init__()
        torch.manual_seed(0)
        self.down_proj = nn.Linear(12, 8)
        self.up_proj, self.gate_proj = nn.Linear(8, 12), nn.Linear(8, 12)
        self.combine, self.act_fn = combine, nn.SiLU()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, tokens):
        return self.down_proj(self.combine(self, self.gate_proj(tokens), self.up_proj(tokens)))


def plain(m, gate, up):
    return m.act_fn(gate) * up


def check(mlp):
    """What is replaced. The patched MLP must be the same function, and run the operator."""

    def run():
        torch.manual_seed(1)
        return mlp(tokens=X)

    assert assert_patch_keeps_the_model(mlp, run, partial(patch, mlp), 2e-6) == {"swiglu"}
    with patch(mlp) as handle:
        return handle.replaced


@pytest.mark.parametrize(
    "combine",
    [
        plain,
        lambda m, g, u: torch.mul(u, silu(g, inplace=True)),
        lambda m, g, u: (g.float() * g.float().sigmoid() * u).to(g.dtype),
        lambda m, g, u: silu(g.clamp(max=0.75)) * u.clamp(-0.75, 0.75),
        lambda m, g, u: silu(g).clamp(max=0.75) * u.clamp(-0.75, 0.75),
        lambda m, g, u: (u - 0.5) * g * torch.sigmoid(1.3 * g),
        lambda m, g, u: silu(u) * g,
    ],
)
def test_any_spelling_of_a_formula(combine):
    assert check(Mlp(combine)) == ("forward",)


@pytest.mark.parametrize(
    "combine",
    [
        lambda m, g, u: plain(m, g, u) * 1.0001,
        lambda m, g, u: plain(m, g, u) * m.gain,  # which is 1 until it is trained
        lambda m, g, u: plain(m, 2 * g, u),
        lambda m, g, u: plain(m, g, u).clamp(max=1e9),
        lambda m, g, u: plain(m, g.clamp(min=-20), u),
        lambda m, g, u: plain(m, g.clamp(max=0.5), u.clamp(-1, 1)),
        lambda m, g, u: plain(m, g, u.clamp(max=1e6)),
        lambda m, g, u: plain(m, g, u - (u - u.detach()) / 2),
        lambda m, g, u: plain(m, g, u) * (2 if g.dtype is torch.float16 else 1),
        lambda m, g, u: dropout(plain(m, g, u), 1e-7, m.training),
        lambda m, g, u: dropout(torch.mul(u, m.act_fn(g)), 0.5, m.training),
    ],
)
def test_a_forward_that_does_more_stays_the_models_own(combine):
    assert check(Mlp(combine)) == ("act_fn.forward",)


@pytest.mark.parametrize("as_module", [True, False])
def test_a_product_inside_a_forward_has_the_operators_bits_compiled_too(as_module):
    mlp = Mlp(lambda m, g, u: 2 * (u * (m.act_fn if as_module else silu)(g))).bfloat16()
    if not as_module:
        del mlp.act_fn
    x = X.bfloat16()
    expected = mlp.down_proj(2 * swiglu(mlp.gate_proj(x), mlp.up_proj(x)))
    assert not torch.equal(mlp(x), expected)
    patch(mlp)
    torch.compiler.reset()
    for each in (mlp, copy.deepcopy(mlp), torch.compile(mlp, backend="eager", fullgraph=True)):
        assert_same_bits(each(x), expected)


@pytest.mark.parametrize(
    "combine",
    [
        lambda m, g, u: m.act_fn(g) + u,
        lambda m, g, u: m.act_fn(g) * u + m.act_fn(u),
        lambda m, g, u: m.act_fn(g) * u[..., :1],
        lambda m, g, u: (m.act_fn(g) / 2 if m.training else m.act_fn(g)) * u,
        lambda m, g, u: (m.act_fn(g), g.neg_())[0] * u,
        lambda m, g, u: gelu(g) * u,
    ],
)
def test_another_function_is_left_and_named(combine):
    model = nn.Sequential(Mlp(plain), Mlp(combine)).eval()
    expected = model[1](X)
    with pytest.warns(UserWarning, match="left 1 gated modules as they are.*: 1$"):
        assert patch(model).replaced == ("0.forward",)
    assert_same_bits(model[1](X), expected)
    with pytest.raises(PatchError, match="nothing to replace"):
        patch(model[1])


def test_a_silu_that_others_use_or_watch_keeps_returning_tensors():
    mlp = Mlp(lambda m, g, u: 2 * plain(m, g, u))
    with pytest.raises(PatchError, match="nothing to replace"):
        patch(nn.Sequential(mlp, mlp.act_fn))
    mlp.act_fn.register_forward_hook(lambda module, inputs, output: output + 1)
    expected = mlp(X)
    with pytest.raises(PatchError, match="nothing to replace"):
        patch(mlp)
    mlp = Mlp(mlp.combine)
    patch(mlp)
    mlp.act_fn.register_forward_hook(lambda module, inputs, output: output + 1)
    assert_same_bits(mlp(X), expected)


@pytest.mark.parametrize("combine", [plain, lambda m, g, u: plain(m, g, u) * m.gain])
def test_the_weights_may_be_anywhere(combine):
    from torch.distributed.fsdp import fully_shard

    expected = patch(Mlp(combine)).replaced
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert patch(Mlp(combine)).replaced == expected
    quantised = Mlp(combine)
    quantised.up_proj.weight = nn.Parameter(torch.zeros(48, 1, dtype=torch.uint8), False)
    assert patch(quantised).replaced == expected
    with one_rank_mesh() as mesh:
        mlp = Mlp(combine)
        mlp.gain = nn.Parameter(torch.ones(1))
        assert patch(fully_shard(mlp, mesh=mesh)).replaced == expected


def test_a_model_that_version_0_1_pickled():
    model = pickle.loads((Path(__file__).parent / "data/patched_by_0.1.pickle").read_bytes())
    x = normal((3, 4), 0)
    for mlp, name in zip(model, ("x", "hidden_state"), strict=True):
        expected = mlp.down_proj(swiglu(mlp.gate_proj(x), mlp.up_proj(x)))
        with trace() as records:
            assert_same_bits(mlp(**{name: x}), expected)
        assert len(records) == 1


@pytest.mark.parametrize(("inner", "kept"), [(100, 64), (128, 48)])
def test_channels_that_a_forward_drops_stay_dropped(inner, kept):
    class Pruned(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_proj, self.up_proj = nn.Linear(64, 128), nn.Linear(64, 128)
            self.down_proj = nn.Linear(128, 64)

        def forward(self, x):
            product = (silu(self.gate_proj(x)) * self.up_proj(x)).clone()
            product[..., inner:] = 0
            return self.down_proj(product)[..., :kept]

    mlp, x = Pruned(), normal((3, 64), 0)
    expected = mlp(x)
    with patch(mlp), trace() as records:
        torch.testing.assert_close(mlp(x), expected)
    assert records
