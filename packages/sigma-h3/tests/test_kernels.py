"""The kernels against the CPU reference, over dtypes, sizes and views."""

import math
from functools import partial
from itertools import product

import pytest
import torch

from samebits.core.arguments import FLOATS
from samebits.core.suite import Case, tensors_of
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.sigma_h3 import scale_noise, sde_step, sigma_schedule, step
from samebits.sigma_h3.batch import as_batch
from samebits.sigma_h3.contract import LANES, TILE

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FLOW, DANCE = {"kind": "flow_grpo", "noise_level": 0.7}, {"kind": "dance_grpo", "noise_level": 0.3}
CPS = {"kind": "cps", "noise_level": 0.8, "velocity_toward": "noise"}

# Each takes the schedule, an index, three tensors of one shape, and `backend`.
CALLS = {
    "blend": lambda s, i, x, v, n, **k: step(s, i, x, v, **k),
    "velocity": lambda s, i, x, v, n, **k: step(s, i, x, v, form="velocity", **k),
    "stochastic": lambda s, i, x, v, n, **k: step(s, i, x, v, form="stochastic", noise=n, **k),
    "noising": lambda s, i, x, v, n, **k: scale_noise(x, s.timesteps[i], v, **k),
    "noising by a number": lambda s, i, x, v, n, **k: scale_noise(x, 0.999, v, **k),
    "sampling": lambda s, i, x, v, n, **k: sde_step(s, i, x, v, noise=n, **FLOW, **k),
    "replay": lambda s, i, x, v, n, **k: sde_step(s, i, x, v, next_sample=n, **DANCE, **k),
    "cps sampling": lambda s, i, x, v, n, **k: sde_step(s, i, x, v, noise=n, **CPS, **k),
    "cps replay": lambda s, i, x, v, n, **k: sde_step(s, i, x, v, next_sample=n, **CPS, **k),
}
VIEWS = {
    "a step of a trajectory": lambda x: torch.stack([x + 1, x], 1)[:, 1],
    "a sliced sequence": lambda x: torch.cat([x[:, :3] + 1, x], 1)[:, 3:],
    "a chunk": lambda x: torch.cat([x + 1, x], -1).chunk(2, -1)[1],
    "odd rows": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "sequence first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "one sample for all": lambda x: x[:1].expand_as(x),
}


def evaluate(name, index, tensors, backend=None):
    """The outputs, and the gradients of the sample and the velocity."""
    device = tensors[0].device
    index = index.to(device) if torch.is_tensor(index) else index
    run = partial(CALLS[name], sigma_schedule(12, 3.0, device=device, backend=backend), index)
    x, v, n = (tensor.detach() for tensor in tensors)
    inputs = {"x": x.requires_grad_(), "v": v.requires_grad_(), "n": n, "backend": backend}
    return Case(name, run, dict, ("x", "v")).evaluate(inputs)


def assert_as_the_reference(name, index, tensors):
    expected = evaluate(name, index, [tensor.cpu() for tensor in tensors], "reference")
    assert_same_bits(evaluate(name, index, tensors), expected, label=name)


def awkward(shape, seed, dtype, device):
    """The first sample spans the dtype's range and holds its special values."""
    values, limits = normal(shape, seed).double(), torch.finfo(dtype)
    low, high = round(math.log2(limits.tiny * limits.eps)), round(math.log2(limits.max))
    values[0] *= 2.0 ** (integers(shape[1:], 7, high=high - low) + low).double()
    special = [0.0, -0.0, math.inf, -math.inf, math.nan, limits.max, limits.tiny, -limits.tiny / 4]
    values[0, :200] = torch.tensor(special, dtype=torch.float64)[integers((200,), seed, high=8)]
    return values.to(dtype).to(device)


@pytest.mark.parametrize("dtypes", list(product(FLOATS, FLOATS)), ids=str)
@pytest.mark.parametrize("name", ["blend", "noising", "noising by a number"])
def test_roundings_that_depend_on_both_dtypes(name, dtypes, kernels, device):
    tensors = [awkward((2, 1600), seed, x, device) for seed, x in enumerate((*dtypes, FP32))]
    assert_as_the_reference(name, torch.tensor([9, 2]), tensors)


@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize(
    "name", ["velocity", "stochastic", "sampling", "replay", "cps sampling", "cps replay"]
)
def test_each_dtype_in_each_place(name, turn, kernels, device):
    dtypes = FLOATS[turn:] + FLOATS[:turn]
    tensors = [awkward((2, 1600), seed, dtype, device) for seed, dtype in enumerate(dtypes)]
    assert_as_the_reference(name, torch.tensor([9, 2]), tensors)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["stochastic", "sampling"])
def test_sizes_around_a_quad_and_a_tile(name, kernels, device):
    for size in (1, 3, 4, 12, TILE - 1, TILE, TILE + 1, TILE + 8):
        tensors = [normal((2, size), seed, dtype=BF16).to(device) for seed in range(3)]
        assert_as_the_reference(name, torch.tensor([0, 10]), tensors)


@pytest.mark.sanitize
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("name", "index"),
    [("blend", 7), ("replay", torch.tensor([3, 10])), ("cps replay", torch.tensor([9, 0]))],
)
def test_views_are_read_where_they_lie(name, index, view, kernels, device):
    tensors = [normal((2, 90, 24), seed, dtype=BF16).to(device) for seed in range(3)]
    tensors[1:] = map(VIEWS[view], tensors[1:])
    assert not tensors[1].is_contiguous()
    assert_as_the_reference(name, index, tensors)
    rows = as_batch(tensors[0].shape, 1, tensors).inputs
    assert [each.tensor.data_ptr() for each in rows] == [each.data_ptr() for each in tensors]


@pytest.mark.parametrize("name", ["blend", "sampling"])
def test_every_form_of_an_index(name, backend, device):
    tensors = [normal((3, 40), seed, dtype=BF16).to(device) for seed in range(3)]
    expected = evaluate(name, 6, tensors)
    for index in (torch.tensor(6), torch.tensor(6).expand(3), torch.full((3,), 6).byte()):
        assert_same_bits(evaluate(name, index, tensors), expected)


@pytest.mark.parametrize(
    ("name", "shape"), [("blend", ()), ("blend", (3, 0)), ("noising", (3,)), ("sampling", (3,))]
)
def test_the_smallest_shapes(name, shape, kernels, device):
    tensors = [normal((*shape, 2), seed).to(device)[..., 0] for seed in range(3)]
    assert_as_the_reference(name, torch.arange(3) if shape else 4, tensors)


@pytest.mark.sanitize
def test_a_timestep_for_each_frame_or_on_the_host(kernels, device):
    x, noise = (normal((2, 4, 24), seed, dtype=FP16).to(device)[:, 1:] for seed in range(2))
    for timestep in ((normal((2, 3), 2, std=0.1) + 0.5).to(device), torch.tensor(0.999)):
        expected = scale_noise(x.cpu(), timestep.cpu(), noise.cpu(), backend="reference")
        assert_same_bits(scale_noise(x, timestep, noise), expected)


@pytest.mark.gpu
def test_a_sample_with_more_tiles_than_lanes(backend, device):
    tensors = [normal((1, (2 * LANES + 3) * TILE + 8), seed).to(device) for seed in range(3)]
    assert_as_the_reference("replay", 5, tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["stochastic", "sampling"])
def test_more_samples_than_a_grid_axis_holds(name, kernels, device):
    tensors = [normal((70_000, 8), seed, dtype=BF16).to(device) for seed in range(3)]
    index = integers((70_000,), 3, high=11)
    assert_same_bits(evaluate(name, index, tensors), evaluate(name, index, tensors, "reference"))


@pytest.mark.gpu
def test_more_than_2_to_the_31_values(device):
    """One test for both backends, so that parallel workers don't each take 13 GB."""
    schedule = sigma_schedule(12, 3.0, device=device)
    x = torch.randn(150_000, 14_336, dtype=BF16, device=device)
    for backend, name in product(("cuda", "triton"), ("blend", "replay")):
        alone = tensors_of(CALLS[name](schedule, 5, *[x[-2:]] * 3, backend="reference"))
        ends = [
            y[-2:].clone() for y in tensors_of(CALLS[name](schedule, 5, x, x, x, backend=backend))
        ]
        assert_same_bits(ends, alone, label=f"{name} on {backend}")
        torch.cuda.empty_cache()
    del x
    torch.cuda.empty_cache()
