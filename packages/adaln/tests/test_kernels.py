"""The kernels against the reference, bit for bit, along every path that they have."""

import importlib
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.adaln import adaln, gated_residual, gated_residual_modulate, modulate
from samebits.core import BackendError, trace
from samebits.core.suite import tensors_of
from samebits.core.testing import assert_same_bits, integers, normal

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TENSORS = {
    adaln: ("x", "modulation"),
    modulate: ("x", "scale", "shift", "weight"),
    gated_residual: ("residual", "branch", "gate"),
    gated_residual_modulate: ("residual", "branch", "gate", "scale", "shift", "weight"),
}
each_function = pytest.mark.parametrize("function", TENSORS, ids=lambda f: f.__name__)


def make(function, shape, rows, device, dtype=BF16, table_dtype=None, without=()):
    """`rows` is "sample", "token", "all", or the number of rows that an index chooses from."""
    batch, length, width = shape
    leading = {"sample": (batch,), "token": (batch, length), "all": (1, 1)}.get(rows, (rows,))
    banks = rows if isinstance(rows, int) else 0
    if function is adaln and banks:
        leading, banks = (2 * batch,), 2
    inputs = {}
    for seed, name in enumerate(TENSORS[function]):
        if name in ("x", "residual", "branch"):
            inputs[name] = normal(shape, seed, dtype=dtype)
        elif name not in without:
            size = {"weight": (width,), "modulation": (batch + batch * bool(banks), 3 * width)}
            size = size.get(name, (*leading, width))
            inputs[name] = normal(size, seed, dtype=table_dtype or dtype)
    inputs = {name: tensor.to(device).requires_grad_() for name, tensor in inputs.items()}
    return inputs | ({"index": integers(shape[:2], 9, high=banks).to(device)} if banks else {})


def results(function, inputs, used=slice(None), **options):
    outputs = tensors_of(function(**inputs, **options))
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    upstream = [normal(out.shape, 50 + at).to(out) for at, out in enumerate(outputs)]
    grads = torch.autograd.grad(outputs[used], leaves, upstream[used], materialize_grads=True)
    return outputs, grads


def assert_matches_reference(function, inputs, **options):
    expected = results(function, inputs, backend="reference", **options)
    assert_same_bits(results(function, inputs, **options), expected)


@pytest.mark.sanitize
@each_function
@pytest.mark.parametrize("rows", ["sample", 2])
@pytest.mark.parametrize("grad_order", ["tiled", "sequential"])
def test_several_tiles(function, rows, grad_order, kernels, device):
    shape = (2, 300, 520) if device.type == "cuda" else (1, 34, 8)
    assert_matches_reference(function, make(function, shape, rows, device), grad_order=grad_order)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("function", [adaln, gated_residual_modulate], ids=["adaln", "fused"])
def test_more_tiles_than_sms_with_an_index_in_runs(function, kernels, device):
    """The kernels then start early, and most tiles have one bank, which isn't always the first."""
    length = 32 * torch.cuda.get_device_properties(device).multi_processor_count + 45
    inputs = make(function, (1, length, 40), 2, device)
    inputs["index"] = (torch.arange(length, device=device) // 100 % 2)[None]
    assert_matches_reference(function, inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize("function", [modulate, gated_residual_modulate], ids=["plain", "fused"])
@pytest.mark.parametrize(
    ("width", "rows", "dtype", "table_dtype"),
    [
        (1, "sample", FP32, FP32),
        (13, 3, BF16, FP16),
        (24, "token", BF16, FP32),
        (264, "all", FP32, BF16),
        (6152, 2, FP16, FP16),
        (16384, "sample", BF16, BF16),
    ],
)
def test_widths_rows_and_types(function, width, rows, dtype, table_dtype, kernels, device):
    inputs = make(function, (2, 3, width), rows, device, dtype, table_dtype)
    assert_matches_reference(function, inputs, rounding="eager" if width < 100 else "once")


@pytest.mark.sanitize
@pytest.mark.parametrize("function", [adaln, gated_residual_modulate], ids=["adaln", "fused"])
@pytest.mark.parametrize("rows", ["sample", 2])
@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2)], ids=["first", "second"])
def test_one_output_alone(function, rows, used, kernels, device):
    assert_matches_reference(function, make(function, (2, 3, 16), rows, device), used=used)


@pytest.mark.sanitize
@each_function
@pytest.mark.parametrize("trained", [slice(0, 1), slice(-1, None)], ids=["input", "table"])
def test_frozen_tensors_leave_the_other_gradients_alone(function, trained, backend, device):
    inputs = make(function, (2, 3, 16), 2, device)
    _, expected = results(function, inputs)
    names = TENSORS[function][trained]
    frozen = {name: x if name in names else x.detach() for name, x in inputs.items()}
    assert_same_bits(results(function, frozen)[1], expected[trained])


@pytest.mark.sanitize
def test_a_branch_of_another_type(kernels, device):
    inputs = make(gated_residual_modulate, (2, 3, 16), "sample", device, FP32, BF16)
    inputs["branch"] = inputs["branch"].detach().bfloat16().requires_grad_()
    assert_matches_reference(gated_residual_modulate, inputs)


@settings(max_examples=8)
@given(data=st.data())
def test_any_call(data, kernels, device):
    pick = lambda *choices: data.draw(st.sampled_from(choices))  # noqa: E731
    function, dtypes = pick(*TENSORS), [pick(BF16, FP16, FP32) for _ in range(2)]
    shape = (pick(1, 2), pick(1, 2, 5), pick(2, 7, 8, 96, 257))
    without = pick((), ("shift",), ("weight",), ("shift", "weight"))
    inputs = make(function, shape, pick("sample", "token", "all", 1, 5), device, *dtypes, without)
    options = {"rounding": pick("once", "eager"), "grad_order": pick("tiled", "sequential")}
    if "scale" in inputs:
        options["norm"] = pick("layer", "rms")
    assert_matches_reference(function, inputs, **options)


def test_a_row_too_wide_is_refused_by_a_named_kernel(kernels, device):
    with pytest.raises(BackendError, match="H is 16385"):
        modulate(**make(modulate, (1, 1, 16385), "sample", device))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::samebits.core.FallbackWarning")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_row_too_wide_falls_back_with_the_reason(compiled, device):
    inputs = make(modulate, (1, 2, 16385), "sample", device)
    run = torch.compile(modulate, fullgraph=True, backend="aot_eager") if compiled else modulate
    with trace() as records:
        results(run, inputs)
    assert [record.backend for record in records] == ["reference"] * 2
    assert all("H is 16385" in record.reason for record in records)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "shape", "rows", "dtype"),
    [
        (adaln, (1, 6889, 3072), "sample", BF16),
        (adaln, (2, 1500, 3072), 2, BF16),
        (adaln, (1, 500, 6144), 2, FP32),
        (adaln, (3, 9000, 8), 2, FP16),  # more tiles than are added between two barriers
        (modulate, (1, 9000, 64), 12, BF16),
        (modulate, (1, 700, 5376), 12, BF16),
        (modulate, (2, 700, 40), 40, FP32),
        (modulate, (70000, 1, 8), "sample", BF16),
        (gated_residual_modulate, (2, 200, 5376), 2, BF16),
        (gated_residual_modulate, (2, 300, 1001), "token", FP32),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_large_calls(function, shape, rows, dtype, device):
    inputs = make(function, shape, rows, device, dtype)
    expected = results(function, inputs, backend="reference")
    for backend in ("cuda", "triton"):
        assert_same_bits(results(function, inputs, backend=backend), expected, label=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("threads", [128, 256, 512])
@pytest.mark.parametrize("width", [256, 1000, 1001, 4096])
def test_bits_do_not_depend_on_the_thread_count(threads, width, kernels, device, monkeypatch):
    if kernels == "cuda":
        monkeypatch.setattr(importlib.import_module("samebits.adaln.cuda"), "MIN_THREADS", threads)
    else:
        for name in ("forward", "backward"):
            module = importlib.import_module(f"samebits.adaln.triton.{name}")
            monkeypatch.setattr(module, "warps_for", lambda *_: threads // 32)
    inputs = make(adaln, (2, 40, width), 2, device, FP32)
    with torch.no_grad():
        inputs["x"][0, 0], inputs["modulation"][:, :width] = -0.0, -0.0
    assert_matches_reference(adaln, inputs)


@pytest.mark.gpu
@pytest.mark.sanitize
@each_function
@pytest.mark.parametrize("width", [16, 17])
def test_a_bad_index_gives_nan_on_a_gpu(function, width, kernels, device):
    inputs = make(function, (2, 5, width), 2, device)
    good, _ = results(function, inputs)
    bad = torch.zeros(2, 5, dtype=torch.bool, device=device)
    for where, value in (((0, 1), -1), ((0, 4), 2), ((1, 2), 2**32)):
        inputs["index"][where], bad[where] = value, True
    outputs, grads = results(function, inputs)
    assert all(tensor[bad].isnan().all() for tensor in (*outputs, grads[0]))
    assert_same_bits([out[~bad] for out in outputs], [out[~bad] for out in good])
    assert_matches_reference(function, inputs)
    with pytest.raises(ValueError, match=r"index must be in \[0, 2\), got -1"):
        function(**inputs, validate=True)


@pytest.mark.gpu
@pytest.mark.parametrize("grad_order", ["tiled", "sequential"])
def test_more_than_two_to_the_31_elements(grad_order, kernels, device):
    """The inputs repeat one sample, so that only y, or only x's gradient, takes memory."""
    batch, shape = 1400, (1, 512, 3072)
    inputs = make(adaln, shape, "sample", device)
    run = partial(adaln, grad_order=grad_order)
    (y, _), (grad_x, grad_modulation) = results(run, inputs, used=slice(0, 1))
    many = [tensor.expand(batch, *tensor.shape[1:]) for tensor in inputs.values()]
    actual = run(*many)[0]
    assert_same_bits(actual[-1:], y)
    actual.untyped_storage().resize_(0)
    grads = torch.autograd.grad(actual, many, normal(shape, 50).to(y).expand(batch, -1, -1))
    assert_same_bits([grad[-1:] for grad in grads], [grad_x, grad_modulation])
    del grads
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_reading_past_two_to_the_31_elements(kernels, device):
    inputs = make(gated_residual_modulate, (2, 40, 64), 2, device)
    expected = results(gated_residual_modulate, inputs)
    room = torch.empty(2**31 + 40 * 64, dtype=BF16, device=device)
    far = room.as_strided((2, 40, 64), (2**31, 64, 1)).copy_(inputs["branch"].detach())
    actual = results(gated_residual_modulate, inputs | {"branch": far.requires_grad_()})
    assert_same_bits(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "rows"), [(adaln, "sample"), (adaln, 2), (modulate, 12)])
@pytest.mark.parametrize("grad_order", ["tiled", "sequential"])
def test_scratch_is_under_half_of_x(function, rows, grad_order, kernels, device):
    inputs = make(function, (2, 2001, 1024), rows, device)
    inputs = {name: x[:, 1:] if name in ("x", "index") else x for name, x in inputs.items()}
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    outputs = tensors_of(function(**inputs, grad_order=grad_order))
    ones = [out.new_ones(()).expand_as(out) for out in outputs]
    grads = torch.autograd.grad(outputs, leaves, ones)
    peak = torch.cuda.memory_stats(device)["requested_bytes.all.peak"]
    assert peak - before - sum(x.nbytes for x in (*outputs, *grads)) < inputs["x"].nbytes / 2
