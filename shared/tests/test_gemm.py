"""The shared Hopper GEMM gives the same bits under every config and scheduler."""

import ctypes
import re
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from samebits.core.testing import assert_same_bits, normal

pytestmark = pytest.mark.gpu

M, N, K = 600, 520, 1000  # no multiple of a tile
OFFSETS = [0, 5, 5, 200, 328, 600]


class TmaTensor(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("data", "rows", "columns", "row_stride", "batches", "batch_stride")
    ]


class Problem(ctypes.Structure):
    _fields_ = [
        *((name, TmaTensor) for name in ("a", "b")),
        *((name, ctypes.c_void_p) for name in ("out", "offsets")),
        *((name, ctypes.c_int) for name in ("m", "n", "k", "groups", "cluster_size")),
    ]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """(The library, and what ptxas said of it.)"""
    tests, library = Path(__file__).parent, tmp_path_factory.mktemp("gemm") / "variants.so"
    flags = ["-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v", "-shared"]
    flags += ["-Xcompiler=-fPIC", f"-I{tests.parent / 'include'}", "-o", library]
    result = subprocess.run(
        ["nvcc", *flags, tests / "gemm_variants.cu"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return ctypes.CDLL(library), result.stderr


def tma_tensor(x):
    x = x if x.stride(-1) == 1 else x.mT
    x = x if x.dim() == 3 else x[None]
    return TmaTensor(x.data_ptr(), *x.shape[1:], x.stride(1), len(x), x.stride(0))


@pytest.fixture
def gemm(built):
    def run(variant, a, b, cluster_size=1, offsets=None, outputs=()):
        """`a @ b.mT`. An operand is MN-major if it is a transposed view."""
        (m, k), n = a.shape, b.shape[-2]
        out = a.new_full((*outputs, m, n), torch.nan, dtype=torch.float32)
        problem = Problem(tma_tensor(a), tma_tensor(b), out.data_ptr(), None, m, n, k)
        problem.cluster_size = cluster_size
        if offsets is not None:
            problem.offsets, problem.groups = offsets.data_ptr(), len(offsets) - 1
        assert getattr(built[0], variant)(ctypes.byref(problem)) == 0
        return out

    return run


def operand(shape, seed, device, dtype=torch.bfloat16):
    return normal(shape, seed).to(device, dtype)


def mn_major(x):
    return x.T.contiguous().T


def test_no_variant_spills_or_serialises_its_wgmmas(built):
    assert set(re.findall(r"(\d+) bytes stack frame", built[1])) == {"0"}
    assert re.findall(r"C75\d\d.*", built[1]) == []


def test_tiles_layouts_and_clusters_change_no_bit(gemm, device):
    a, b = operand((M, K), 1, device), operand((N, K), 2, device)
    expected = gemm("bf16_128x256", a, b)
    assert (expected - a.double() @ b.double().T).abs().max() < 1e-3
    for cluster_size in (1, 2, 4):
        for variant, operands in {
            "bf16_128x256": (a, b),
            "bf16_64x8": (a, b),
            "bf16_64x16": (mn_major(a), b),
            "bf16_128x72": (a, b),
            "bf16_192x192": (a, mn_major(b)),
            "bf16_256x128": (mn_major(a), mn_major(b)),
        }.items():
            assert_same_bits(gemm(variant, *operands, cluster_size), expected)

    halves = [gemm("bf16_128x256", a[:, k], b[:, k]) for k in (slice(512), slice(512, K))]
    assert not torch.equal(sum(halves), expected), "splitting k should change bits"


@pytest.mark.parametrize(
    ("dtype", "wide", "narrow"),
    [(torch.bfloat16, "bf16_128x256", "bf16_64x8"), (torch.float16, "fp16_128x256", "fp16_64x24")],
)
def test_swapping_the_operands_changes_no_bit(dtype, wide, narrow, gemm, device):
    a, b = operand((M, K), 1, device, dtype), operand((N, K), 2, device, dtype)
    assert_same_bits(gemm(narrow, b, a[:3]).T, gemm(wide, a, b)[:3])


def test_a_group_of_rows_has_the_dense_bits(gemm, device):
    a, b = operand((M, K), 1, device), operand((len(OFFSETS) - 1, N, K), 2, device)
    offsets = torch.tensor(OFFSETS, dtype=torch.int32, device=device)
    out = gemm("bf16_grouped_rows", a, b, offsets=offsets)
    for group, (begin, end) in enumerate(pairwise(OFFSETS)):
        assert_same_bits(out[begin:end], gemm("bf16_128x256", a, b[group])[begin:end])


def test_a_range_of_k_has_the_dense_bits(gemm, device):
    a, b = operand((M, K), 1, device), operand((N, K), 2, device)
    a[:, OFFSETS[-1] :] = b[:, OFFSETS[-1] :] = torch.nan
    offsets = torch.tensor(OFFSETS, dtype=torch.int32, device=device)
    # The sliding windows start K rows before the operands, and TMA needs that address mapped.
    stored = (torch.cat([x.mT, x.mT])[K:].mT for x in (mn_major(a), mn_major(b)))
    outs = gemm("bf16_grouped_k", *stored, 1, offsets, (len(OFFSETS) - 1,))
    for out, (begin, end) in zip(outs, pairwise(OFFSETS), strict=True):
        padded = [torch.nn.functional.pad(x[:, begin:end], (0, K - end + begin)) for x in (a, b)]
        assert_same_bits(out, gemm("bf16_128x256", *padded))
