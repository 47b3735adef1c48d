"""The kernels against the reference, bit for bit, along every path that they have."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.core import BackendError, trace
from samebits.core.suite import tensors_of
from samebits.core.testing import assert_same_bits, normal
from samebits.norm import add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from samebits.norm.contract import fold_count

BF16, FP16, FP32 = DTYPES = torch.bfloat16, torch.float16, torch.float32
TENSORS = {
    rms_norm: ("x", "weight", "bias"),
    layer_norm: ("x", "weight", "bias"),
    add_rms_norm: ("x", "residual", "weight"),
    gated_rms_norm: ("x", "gate", "weight"),
}
each_function = pytest.mark.parametrize("function", TENSORS, ids=lambda f: f.__name__)


def make(function, shape, device, dtype=BF16, **dtypes):
    """A dtype of None leaves that tensor out."""
    inputs = {}
    for seed, name in enumerate(TENSORS[function]):
        if own := dtypes.get(name, dtype):
            size = shape[-1:] if name in ("weight", "bias") else shape
            inputs[name] = normal(size, seed, dtype=own).to(device).requires_grad_()
    return inputs


def results(function, inputs, **options):
    outputs = tensors_of(function(**inputs, **options))
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    upstream = [output.detach().flip(-1) for output in outputs]
    return outputs, torch.autograd.grad(outputs, leaves, upstream)


def assert_matches_reference(function, inputs, backend=None, **options):
    expected = results(function, inputs, backend="reference", **options)
    assert_same_bits(results(function, inputs, backend=backend, **options), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("function", "width", "dtype"),
    [
        (rms_norm, 1, FP32),
        (layer_norm, 7, BF16),
        (add_rms_norm, 263, FP16),
        (gated_rms_norm, 1030, BF16),
        (rms_norm, 5120, FP16),
    ],
)
def test_widths(function, width, dtype, kernels, device):
    assert_matches_reference(function, make(function, (5, width), device, dtype))


@pytest.mark.gpu
@pytest.mark.sanitize
@each_function
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_shape_of_team_on_cuda(function, dtype, device):
    for width in (1, 8, 24, 32, 64, 96, 128, 264, 512, 1000, 1536, 4097, 8192, 8200, 16383, 16384):
        assert_matches_reference(function, make(function, (3, width), device, dtype), "cuda")


@pytest.mark.gpu
@settings(max_examples=150)
@given(st.data())
def test_any_mix_of_dtypes_and_options_on_cuda(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    function, dtype = draw(*TENSORS), draw(*DTYPES)
    weight = draw(dtype, None, *DTYPES)
    dtypes = {"residual": draw(dtype, FP32), "gate": draw(dtype, *DTYPES), "weight": weight}
    shape = draw(1, 37, 300), data.draw(st.integers(1, 2048)) * draw(8, 1)
    inputs = make(function, shape, "cuda", dtype, **dtypes, bias=draw(None, weight, *DTYPES))
    options = {
        "rounding": draw("once", "eager"),
        "weight_offset": draw(0.0, 1.0) if weight else 0.0,
        "weight_dtype": draw(None, *DTYPES),
        "out_dtype": draw(None, None, *DTYPES),
    }
    if function is gated_rms_norm:
        options["activation"] = draw("silu", "sigmoid")
    assert_matches_reference(function, inputs, "cuda", **options)


@pytest.mark.gpu
@each_function
@pytest.mark.parametrize("width", [128, 2880])
def test_folds_of_unequal_lengths(function, width, kernels, device):
    inputs = make(function, (2 * fold_count(width) + 37, width), device, weight=FP32, bias=FP32)
    assert_matches_reference(function, inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize("frozen", [("weight",), ("bias",), ("weight", "bias")], ids="+".join)
def test_frozen_parameters(frozen, kernels, device):
    inputs = make(layer_norm, (40, 64), device)
    assert_matches_reference(layer_norm, inputs | {name: inputs[name].detach() for name in frozen})


@pytest.mark.sanitize
def test_heads_of_a_joined_projection_are_read_in_place(kernels, device):
    inputs = make(rms_norm, (2, 5, 6, 128), device, bias=None)
    inputs["x"] = inputs["x"][:, 1:, :4].transpose(1, 2)
    assert_matches_reference(rms_norm, inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rms_norm(**inputs)
    assert "aten::clone" not in {event.name for event in profile.events()}


def test_wider_rows_are_refused_by_name(kernels, device):
    with pytest.raises(BackendError, match="H is 16385"):
        rms_norm(torch.ones(1, 16385, device=device))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::samebits.core.FallbackWarning")
def test_wider_rows_fall_back_to_the_reference(device):
    x = normal((2, 20000), 0)
    with trace() as records:
        y = rms_norm(x.to(device))
    assert [record.backend for record in records] == ["reference"]
    assert_same_bits(y, rms_norm(x))


@pytest.mark.gpu
def test_more_than_two_billion_elements(device):
    """One test, so that parallel workers don't each hold its 12 GiB."""
    data = torch.randn(150_000, 14_336, dtype=BF16, device=device)
    some = torch.tensor([0, 74_898, 74_899, 149_796, 149_797, 149_999], device=device)

    def evaluate(x, backend):
        y = rms_norm(x := x.detach().requires_grad_(), data[0], backend=backend)
        return y.detach(), *torch.autograd.grad(y, x, x.detach())

    for backend in ("triton", "cuda"):
        picked = [tensor[some] for tensor in evaluate(data, backend)]
        assert_same_bits(picked, list(evaluate(data[some], "reference")))
        torch.cuda.empty_cache()
