"""The reference's C++ loop has the bits of its PyTorch one, at any vector width or thread count."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from samebits.core.testing import assert_same_bits, normal
from samebits.matmul import linear, ordered_sum
from samebits.matmul.cases import sample

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "gaps": lambda x: x.repeat_interleave(2, 1)[:, ::2],
}


def assert_kernels_match_pytorch(*inputs, **options):
    kernels = ordered_sum.CPU_KERNELS
    assert kernels, "the package was built without a C++ compiler"
    results = []
    for chosen in ([], *([kernel] for kernel in kernels)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ordered_sum, "CPU_KERNELS", chosen)
            results.append(linear(*inputs, **options))
    assert_same_bits(results[1:], results[:1] * len(kernels))


@pytest.fixture
def threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@given(
    m=st.sampled_from([1, 1, 2, 5, 6, 7, 97]),
    n=st.integers(1, 170),
    k=st.integers(1, 300),
    x_layout=st.sampled_from(list(LAYOUTS)),
    weight_layout=st.sampled_from(list(LAYOUTS)),
)
@example(m=1, n=70, k=520, x_layout="rows", weight_layout="rows")
@example(m=100, n=130, k=259, x_layout="columns", weight_layout="columns")
@example(m=33, n=4100, k=3, x_layout="rows", weight_layout="rows")
def test_any_shape_and_layout(dtype, m, n, k, x_layout, weight_layout):
    x, weight, bias = sample((m,), (n, k), dtype, bias=True).values()
    x, weight = LAYOUTS[x_layout](x), LAYOUTS[weight_layout](weight)
    assert_kernels_match_pytorch(x, weight, bias, out_dtype=FP32)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_16_bit_value_is_widened_and_every_tie_rounded(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    weight = values[:, None] * torch.ones(4, dtype=dtype)
    assert_kernels_match_pytorch(torch.ones(4, dtype=dtype), weight, out_dtype=FP32)
    assert_kernels_match_pytorch(torch.ones(1, dtype=dtype), values[:, None], out_dtype=FP32)

    exact = values.double()
    ties = torch.cat([(exact[1:] + exact[:-1]) / 2, torch.tensor([65520.0, 1e5, 3.4e38])]).float()
    near = [ties.nextafter(torch.tensor(limit)) for limit in (torch.inf, -torch.inf)]
    bias = torch.cat([ties, *near, values.float()])
    assert_kernels_match_pytorch(values[:0], values.new_empty(len(bias), 0), bias)


@pytest.mark.parametrize("scale", [2.0**-70, 2.0**63])
def test_products_that_underflow_or_overflow(scale):
    x, weight = (normal((40, 36), seed, std=scale, dtype=BF16) for seed in range(2))
    assert_kernels_match_pytorch(x, weight, out_dtype=FP32)
    assert_kernels_match_pytorch(x[0], weight, out_dtype=FP32)


@pytest.mark.parametrize("m", [1, 200])
def test_any_number_of_threads(m, threads, differentiate):
    inputs, upstream = sample((m,), (300, 270), FP32, bias=True).values(), normal((m, 300), 5)
    results = []
    for count in (1, 2, 3, 7):
        threads(count)
        results.append(differentiate(linear, *inputs, upstream=upstream))
    assert_same_bits(results[1:], results[:1] * 3)


def test_flushing_subnormals_changes_no_bit():
    x = normal((8, 8), 0, std=2.0**-70)
    expected = linear(x, x)
    torch.set_flush_denormal(True)
    try:
        result, flushed = linear(x, x), x * x
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(result, expected)
    assert expected.any()
    assert not flushed.any()
