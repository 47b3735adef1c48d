"""The Triton backend's tiles, and what it hands to its kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from samebits.core.cuda import multiprocessors
from samebits.core.testing import assert_same_bits
from samebits.core.triton import Kernel
from samebits.matmul import grouped_linear, linear
from samebits.matmul.triton import tiles, tma

BF16, FP32 = torch.bfloat16, torch.float32
EVERY_TILE = [
    *((tile, BF16, 136) for tile in tiles.TILES),
    *((tile, BF16, 135) for tile in tiles.UNALIGNED_TILES),
    *((tile, FP32, 136) for tile in tiles.FLOAT32_TILES),
]


@pytest.mark.parametrize(
    ("tile", "dtype", "n"),
    EVERY_TILE,
    ids=lambda x: "x".join(map(str, x[:2])) if isinstance(x, tuple) else str(x),
)
def test_every_tile_gives_the_same_bits(tile, dtype, n, device, make, differentiate, monkeypatch):
    """Interpreted, a product has the reference's bits."""
    on_gpu = device.type == "cuda"
    m, n, k = (300, n + 256, 512) if on_gpu else (tile.block_m + 1, tile.block_n + n % 16, 8)
    *inputs, upstream = make((m,), (n, k), dtype, bias=True)
    options = {"upstream": upstream, "out_dtype": FP32}
    expected = differentiate(
        linear, *inputs, **options, backend="triton" if on_gpu else "reference"
    )
    monkeypatch.setattr(tiles, "choose_tile", lambda problem: tiles.fitted(tile, problem))
    assert_same_bits(differentiate(linear, *inputs, **options, backend="triton"), expected)


@pytest.fixture
def with_tma(monkeypatch):
    """Whether each launch used it. All get the smallest tile that can."""
    used, launch = [], Kernel.__call__

    def spy(kernel, grid, /, **named):
        used.append(named["TMA"])
        return launch(kernel, grid, **named)

    monkeypatch.setattr(Kernel, "__call__", spy)
    tile = next(tile for tile in tiles.TILES if tile[:2] == (64, 64))
    monkeypatch.setattr(tiles, "choose_tile", lambda problem: tiles.fitted(tile, problem))
    return used


@pytest.mark.sanitize
@pytest.mark.parametrize("transposed", [False, True])
def test_tma_has_the_bits_of_pointers(transposed, make, differentiate, with_tma, monkeypatch):
    x, weight, offsets, upstream = make(
        (70,), (3, 72, 80), transposed=transposed, offsets=(1, 4, 4, 69)
    )
    x, weight = x[:, 8:], weight[..., 8:]
    ragged = x.clone()
    ragged[0] = ragged[69] = torch.nan  # in no group, but in a group's tile

    def run():
        options = {"upstream": upstream, "out_dtype": FP32, "backend": "triton"}
        dense = differentiate(linear, x, weight[1], **options)
        return dense + differentiate(grouped_linear, ragged, weight, offsets, **options)

    results = run()
    assert with_tma == [True] * 5 + [False]  # a group's weight gradient has pointers
    assert all(result.isfinite().all() for result in results)
    monkeypatch.setattr(tma, "_has_tma", lambda _: False)
    assert_same_bits(run(), results)
    assert not any(with_tma[6:])


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x, weight: (x[:, :3], weight), id="two strides"),
        pytest.param(lambda x, weight: (x[0, 0].expand(5, -1), weight), id="repeated rows"),
        pytest.param(lambda x, weight: (x, weight[0].expand(16, -1)), id="repeated columns"),
    ],
)
def test_views_that_tma_cannot_describe_use_pointers(view, make, with_tma):
    inputs = view(*make((2, 4), (16, 24))[:2])
    copies = [tensor.contiguous() for tensor in inputs]
    assert_same_bits(linear(*inputs, backend="triton"), linear(*copies, backend="triton"))
    assert with_tma == [False, True]


@pytest.mark.gpu
def test_a_new_thread_can_make_descriptors(make, with_tma):
    x, weight, _ = make((64,), (64, 64))
    expected = linear(x, weight, backend="triton")
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(linear, x, weight, backend="triton").result(), expected)
    assert with_tma == [True, True]


def test_tiles_past_the_first_group_of_rows(device, make, monkeypatch):
    x, weight, _ = make((17 * 16 + 1,), (24, 8))
    expected = linear(x, weight, backend="triton")
    monkeypatch.setattr(tiles, "choose_tile", lambda problem: tiles.fitted(tiles.TILES[0], problem))
    assert_same_bits(linear(x, weight, backend="triton"), expected)


@pytest.mark.parametrize("k", [1, 64, 72, 576, 2880, 4096])
@pytest.mark.parametrize("shared_memory", [99 * 1024, 227 * 1024])
def test_every_tile_pads_k_alike_and_fits_the_gpu(k, shared_memory, monkeypatch):
    monkeypatch.setattr(tiles, "_shared_memory", lambda _: shared_memory)
    for tile in tiles.TILES + tiles.UNALIGNED_TILES:
        m, n, block_k, _, stages = tiles.fitted(tile, tiles.Problem(1, 1, k, 1, BF16, True, -1))
        assert -k % block_k == -k % 64
        assert stages >= 2
        assert stages * (m + n) * block_k * 2 <= shared_memory


@pytest.mark.parametrize("n", [1024, 2880, 4096, 5120, 18944, 151936])
def test_few_rows_keep_most_of_an_h100_loading(n, monkeypatch):
    monkeypatch.setattr(tiles, "multiprocessors", multiprocessors)
    for m in (1, 16, 64):
        tile = tiles.choose_tile(tiles.Problem(m, n, 4096, 1, BF16, True, -1))
        assert -(-m // tile.block_m) * -(-n // tile.block_n) >= 64


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(16, 24), (13, 21)])
def test_views_are_read_where_they_lie(shape, transposed, make, monkeypatch):
    x, weight, offsets, bias, _ = make(
        (2, 5), (2, *shape), bias=True, transposed=transposed, offsets=(0, 1, 5)
    )
    launches = []
    monkeypatch.setattr(Kernel, "__call__", lambda _, grid, **named: launches.append(named))
    linear(x[:, 1:4], weight[1, 2:], bias[1, 2:], backend="triton")
    grouped_linear(x[1], weight, offsets, bias, backend="triton")
    for launch, inputs in zip(
        launches, [(x[:, 1:4], weight[1, 2:], bias[1, 2:]), (x[1], weight, bias)], strict=True
    ):
        read = (launch["x"].data, launch["weight"], launch["bias"])
        assert [t.data_ptr() for t in read] == [t.data_ptr() for t in inputs]
