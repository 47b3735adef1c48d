"""What `samebits bench` times. "eager" is transformers' formula, or an indexed assignment."""

from functools import partial

import torch
from torch import Tensor

from samebits.attention import rope, write_kv
from samebits.core.suite import Benchmark, Inputs, Traffic

HEADS, KV_HEADS, SIZE, PAGE_SIZE = 32, 8, 128, 16  # Qwen3-8B's


def _rope_inputs(tokens: int, pairs: int, device: torch.device) -> Inputs:
    angles = torch.randn(tokens, pairs, device=device)
    x = torch.randn(tokens, HEADS, SIZE, dtype=torch.bfloat16, device=device)
    return {"x": x, "cos": angles.cos(), "sin": angles.sin()}


def _eager_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    cos, sin = cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
    turned, rest = x.tensor_split([2 * cos.shape[-1]], -1)
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = [a * cos - b * sin, b * cos + a * sin]
    return torch.cat(
        [torch.stack(pair, -1).flatten(-2), rest] if interleaved else [*pair, rest], -1
    )


def _rope(name: str, tokens: int, pairs: int, interleaved: bool = False) -> Benchmark:
    traffic = Traffic(2 * tokens * (HEADS * SIZE + 4 * pairs), 2 * tokens * HEADS * SIZE)
    trains = tokens > 1024
    return Benchmark(
        f"rope {name} {tokens}x{HEADS}x{SIZE} bfloat16",
        partial(rope, interleaved=interleaved),
        partial(_rope_inputs, tokens, pairs),
        partial(_eager_rope, interleaved=interleaved),
        traffic,
        traffic if trains else None,
        differentiable=("x",) if trains else (),
        small=not trains,
    )


def _write_inputs(tokens: int, device: torch.device) -> Inputs:
    k, v = torch.randn(2, tokens, KV_HEADS, SIZE, dtype=torch.bfloat16, device=device)
    pool = k.new_zeros(2 * tokens // PAGE_SIZE, 2, PAGE_SIZE, KV_HEADS, SIZE)
    slots = torch.randperm(2 * tokens, device=device)[:tokens]
    return {"k": k, "v": v, "slots": slots, "pool": pool}


def _write(k: Tensor, v: Tensor, slots: Tensor, pool: Tensor, backend: str | None = None) -> Tensor:
    write_kv(k, v, pool[:, 0], pool[:, 1], slots, backend=backend)
    return pool


def _eager_write(k: Tensor, v: Tensor, slots: Tensor, pool: Tensor) -> Tensor:
    pages, rows = slots // PAGE_SIZE, slots % PAGE_SIZE
    pool[pages, 0, rows], pool[pages, 1, rows] = k, v
    return pool


def _write_kv(tokens: int) -> Benchmark:
    moved = 4 * tokens * KV_HEADS * SIZE
    return Benchmark(
        f"write_kv {tokens}x{KV_HEADS}x{SIZE} bfloat16",
        _write,
        partial(_write_inputs, tokens),
        _eager_write,
        Traffic(moved, moved),
        small=tokens <= 1024,
        compiled=False,
    )


BENCHMARKS = [
    _rope("half", 32, SIZE // 2),
    _rope("half", 16384, SIZE // 2),
    _rope("interleaved", 16384, SIZE // 2, interleaved=True),
    _rope("partial", 16384, SIZE // 8),
    _write_kv(32),
    _write_kv(16384),
]
