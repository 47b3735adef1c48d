"""What the CUDA backend does its own way: tiles, clusters, two kinds of kernel, and its rule."""

from itertools import accumulate

import pytest
import torch

from samebits.core import fast_path, use_backend
from samebits.core.plan import Plan
from samebits.core.testing import assert_same_bits, integers
from samebits.matmul import cuda_tiles, grouped_linear, linear
from samebits.matmul.cuda_tiles import Problem, choose_tile, cluster_tiles

BF16, FP16 = torch.bfloat16, torch.float16
M, N, K = 600, 520, 1064  # no multiple of a tile; k is 17 blocks, so deep stages pad it
OFFSETS = [3, 8, 8, 200, 328, 570]


@pytest.fixture(autouse=True)
def on_cuda():
    with use_backend("cuda"):
        yield


@pytest.fixture
def force(monkeypatch):
    """Gives one layout a tile, on so few SMs that each goes round its stages many times."""

    def force(layout, tile):
        def choose(problem, asked):
            return tile if asked == layout else choose_tile(problem, asked)

        monkeypatch.setattr("samebits.matmul.cuda.multiprocessors", lambda _: 8)
        monkeypatch.setattr(cuda_tiles, "choose_tile", choose)
        fast_path.forget()

    return force


@pytest.fixture
def without_tma(monkeypatch):
    """Calls a function on the strided kernels."""

    def without_tma(function):
        fast_path.forget()
        with monkeypatch.context() as patch:
            patch.setattr("samebits.matmul.cuda._tma_operand", lambda *_, **__: None)
            result = function()
        fast_path.forget()
        return result

    return without_tma


@pytest.mark.gpu
@pytest.mark.parametrize("layout", cuda_tiles.WIDTHS)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_tile_has_the_strided_kernels_bits(
    layout, dtype, device, make, differentiate, force, without_tma
):
    x, weight, bias, upstream = make((M,), (len(OFFSETS) - 1, N, K), dtype, bias=True)
    offsets = torch.tensor(OFFSETS, device=device)

    def run():
        return (
            differentiate(linear, x, weight[0], bias[0], upstream=upstream),
            differentiate(grouped_linear, x, weight, offsets, bias, upstream=upstream),
            linear(x, weight[0], bias[0].float(), out_dtype=torch.float32),
            linear(x[:1], weight[0, :77]),
        )

    expected = without_tma(run)
    exact = x.double() @ weight[0].double().T + bias[0].double()
    assert (expected[2] - exact).abs().max() < 1e-5 * exact.abs().max()
    for tile in cuda_tiles.tiles(layout):
        force(layout, tile)
        assert_same_bits(run(), expected, label=str(tile))

    parts = (slice(512), slice(512, K))
    halves = sum(linear(x[:, k], weight[0, :, k], out_dtype=torch.float32) for k in parts)
    assert not torch.equal(halves + bias[0], expected[2]), "splitting k should change bits"


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("tile", [(16, 32, 1), (64, 96, 2), (128, 256, 2), (192, 128, 1)])
def test_malformed_offsets_write_every_row_and_no_other(tile, device, make, force):
    x, weight, bias, _ = make((150,), (5, 136, 72), bias=True)
    offsets = torch.tensor([90, -(2**40), 2**40, 7, 149, 20], device=device)
    memory = x.new_full((3, 150, 136), torch.nan)
    force("k,k", cuda_tiles.Tile(*tile))
    grouped_linear(x, weight, offsets, bias, out=memory[1])
    assert memory[::2].isnan().all()
    assert memory[1].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [30, 31, 32, 63, 1000])
def test_groups_in_every_window_of_the_scheduler(experts, device, make):
    counts = integers((experts,), 5, high=4).tolist()
    x, weight, bias, _ = make((sum(counts) + 2,), (experts, 24, 40), bias=True)
    offsets = torch.tensor([*accumulate(counts, initial=1)], device=device)
    groups = x[1:-1].split(counts)
    expected = torch.cat([linear(*group) for group in zip(groups, weight, bias, strict=True)])
    padded = torch.nn.functional.pad(expected, (0, 0, 1, 1))
    assert_same_bits(grouped_linear(x, weight, offsets, bias), padded)


@pytest.mark.gpu
def test_a_decode_call_takes_the_fast_path(device, make):
    x, weight, bias, _ = make((16,), (2, 256, 128), bias=True)
    offsets = torch.tensor([0, 5, 16], device=device)
    dense = (x[:, None], weight[0], bias[0])
    results = [(linear(*dense), grouped_linear(x, weight, offsets, bias)) for _ in range(3)]
    assert [type(plan) for plan in fast_path._plans.values()] == [Plan, Plan]
    assert_same_bits(results[2], results[0])


@pytest.mark.parametrize("rows", [1, 16, 64, 256, 1024])
@pytest.mark.parametrize("n", [2048, 2880, 3584, 4096, 5120, 6144, 11008, 24576])
def test_the_rule_keeps_most_sms_busy(rows, n):
    """Unless that would take tiles of fewer than 32 columns, which are no faster."""
    problem = Problem(rows, n, 4096, 1, False, 132)
    tile = choose_tile(problem, "k,k")
    assert cluster_tiles(problem, tile) * tile.cluster_size >= min(0.6 * 132, n / 32)


@pytest.mark.parametrize("layout", cuda_tiles.WIDTHS)
def test_the_rule_gives_a_large_product_the_largest_tile_and_a_cluster(layout):
    tile = choose_tile(Problem(8192, 4096, 4096, 1, False, 132), layout)
    assert (tile.block_m, tile.block_n, tile.cluster_size) == (128, 256, 2)


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(Problem(512, 2880, 4096, 1, False, 132), id="one wave"),
        pytest.param(Problem(384, 33792, 4096, 1, False, 132), id="pairs would add a wave"),
        pytest.param(Problem(512, 1536, 2048, 128, True, 132), id="groups of rows"),
    ],
)
def test_the_rule_uses_no_cluster_where_one_costs_time(problem):
    assert choose_tile(problem, "k,k").cluster_size == 1
