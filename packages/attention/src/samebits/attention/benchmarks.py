"""What `samebits bench` times. "eager" is SDPA, which takes a packed batch a sequence at a time.

FlashAttention 4 is its deterministic mode. In decode the peers read the same memory, unpaged.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.attention import attention, paged_attention
from samebits.attention.samples import offsets, sdpa
from samebits.core.suite import Benchmark, Inputs, Peer, Traffic

QWEN3_8B = (32, 8, 128)  # heads, KV heads and their size
PACKED = (301, 5003, 777, 2560, 1111, 3999, 90, 2543)
PAGE_SIZE = 16

Shape = tuple[int, int, int]
Function = Callable[..., Tensor]


def _inputs(rows: tuple[int, ...], keys: int, shape: Shape, device: torch.device) -> Inputs:
    heads, kv_heads, size = shape
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    k, v = (random(*rows[:-1], keys, kv_heads, size) for _ in "kv")
    inputs = {"q": random(*rows, heads, size), "k": k, "v": v}
    return inputs | {"cu_seqlens": offsets(PACKED).to(device)} if len(rows) == 1 else inputs


def _decode_inputs(batch: int, keys: int, shape: Shape, device: torch.device) -> Inputs:
    """Each sequence's pages are shuffled, which changes only the rounding."""
    pages = keys // PAGE_SIZE
    order = torch.rand(batch, pages).argsort() + pages * torch.arange(batch)[:, None]
    return _inputs((batch, 1), keys, shape, device) | {
        "block_table": order.to(device, torch.int32),
        "kv_lengths": torch.full((batch,), keys, dtype=torch.int32, device=device),
    }


def _paged(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Tensor:
    pool = (-1, PAGE_SIZE, *k.shape[2:])
    return paged_attention(q, k.view(pool), v.view(pool), **arguments)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, options: Inputs, **_: Tensor) -> Tensor:
    if q.ndim == 4:
        return sdpa(q, k, v, **options)
    sequences = zip(*(x[None].split(PACKED, 1) for x in (q, k, v)), strict=True)
    return torch.cat([sdpa(*sequence, **options) for sequence in sequences], 1).squeeze(0)


def _sdpa_on(kernel: SDPBackend, options: Inputs) -> Function:
    return sdpa_kernel(kernel)(partial(_sdpa, options=options))


def _flash_attention_4(causal: bool = True, window: int | None = None) -> Function:
    from flash_attn.cute.interface import flash_attn_func, flash_attn_varlen_func

    window_size = (None, None) if window is None else (window - 1, 0)
    options = {"causal": causal, "window_size": window_size, "deterministic": True}

    def run(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        if cu_seqlens is None:
            return flash_attn_func(q, k, v, **options)[0]
        packing = {f"cu_seqlens_{x}": cu_seqlens for x in "qk"}
        longest = {f"max_seqlen_{x}": max(PACKED) for x in "qk"}
        return flash_attn_varlen_func(q, k, v, **packing, **longest, **options)[0]

    return run


def _sdpa_peers(options: Inputs) -> dict[str, Peer]:
    kernels = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention 2": SDPBackend.FLASH_ATTENTION}
    return {name: Peer(partial(_sdpa_on, kernel, options)) for name, kernel in kernels.items()}


def _training(kind: str, rows: tuple[int, ...], shape: Shape, **options: Any) -> Benchmark:
    heads, kv_heads, size = shape
    written = 2 * math.prod(rows) * heads * size
    read = written + 4 * math.prod(rows) * kv_heads * size
    small, masked = math.prod(rows) <= 1024, "window" in options  # SDPA needs a mask for a window
    flash = {"FlashAttention 4": Peer(partial(_flash_attention_4, **options))}
    return Benchmark(
        f"{kind} {'x'.join(map(str, rows))}, {heads}/{kv_heads}x{size} bfloat16",
        partial(attention, **options),
        partial(_inputs, rows, rows[-1], shape),
        partial(_sdpa, options=options),
        Traffic(read, written),
        Traffic(read + 2 * written, read),
        differentiable=("q", "k", "v"),
        peers=flash if masked else _sdpa_peers(options) | flash,
        small=small,
        compiled=False,
        times_eager=small or masked,
    )


def _decode(batch: int, keys: int, shape: Shape = QWEN3_8B) -> Benchmark:
    heads, kv_heads, size = shape
    written, small = 2 * batch * heads * size, batch * keys <= 1024
    return Benchmark(
        f"paged decode {batch}x{keys}, {heads}/{kv_heads}x{size} bfloat16",
        _paged,
        partial(_decode_inputs, batch, keys, shape),
        partial(_sdpa, options={}),
        Traffic(written + 4 * batch * keys * kv_heads * size, written),
        peers=_sdpa_peers({}),
        small=small,
        compiled=False,
        times_eager=small,
    )


_SMOLLM2 = (9, 3, 64)

BENCHMARKS = [
    _training("causal", (4, 4096), QWEN3_8B),
    _training("packed", (sum(PACKED),), QWEN3_8B),
    _training("causal", (1, 16384), QWEN3_8B),
    _training("causal", (4, 4096), (16, 4, 256)),
    _training("causal", (4, 4096), (64, 8, 64)),
    _training("window 1024", (1, 16384), QWEN3_8B, window=1024),
    _training("not causal", (4, 4096), QWEN3_8B, causal=False),
    _training("causal", (1, 512), _SMOLLM2),
    *(_decode(batch, 4096) for batch in (128, 16, 1)),
    _decode(1, 32768),
    _decode(1, 512, _SMOLLM2),
]
