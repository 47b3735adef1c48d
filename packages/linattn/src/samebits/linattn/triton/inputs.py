"""The fused options, as kernels over tokens: the norm of q and k, the gate and beta's sigmoid."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.core.triton import Kernel
from samebits.linattn import contract
from samebits.linattn.calls import Call
from samebits.linattn.triton.tiles import View, address, block_for, view

_EPSILON = tl.constexpr(contract.NORM_EPSILON)
_TILE = 2048


class Inputs(NamedTuple):
    """The inputs after the fused options. Where the rule has a beta, b and w are both that."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    b: Tensor
    w: Tensor


class Activation(NamedTuple):
    """`-rate softplus(x + bias)`, `bound sigmoid(rate (x + bias))`, or x itself for "log"."""

    kind: str
    bound: float
    log_rate: Tensor | None = None
    bias: Tensor | None = None


def gate_activation(call: Call) -> Activation:
    return Activation(call.gate, call.lower_bound, call.A_log, call.dt_bias)


def beta_activation(call: Call) -> Activation:
    return Activation("sigmoid" if call.beta_range else "log", call.beta_range)


def activated_inputs(call: Call) -> Inputs:
    q, k = (_normalized(x) if call.normalize else x for x in (call.q, call.k))
    g, b = _activated(call.g, gate_activation(call)), _activated(call.b, beta_activation(call))
    return Inputs(q, k, call.v, g, b, b if call.w is None else call.w)


def token_launch(x: Tensor) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The grid and arguments of `token_tile`. One value a head counts as one wide head."""
    x = x if x.ndim == 4 else x[:, :, None]
    batch, tokens, heads, width = x.shape
    columns = block_for(width, _TILE)
    rows = _TILE // columns
    sizes = {"count": batch * tokens, "tokens": tokens, "heads": heads}
    grid = (triton.cdiv(batch * tokens, rows) * heads, triton.cdiv(width, columns))
    return grid, {"x": view(x), **sizes, "WIDTH": width, "ROWS": rows, "COLUMNS": columns}


def activation_arguments(x: Tensor, activation: Activation) -> dict[str, Any]:
    return {
        "log_rates": activation.log_rate,
        "biases": activation.bias,
        "bound": activation.bound,
        "KIND": activation.kind,
        "PER_RATE": x.shape[3:].numel(),
    }


def _normalized(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    if x.numel():
        grid, arguments = token_launch(x)
        _normalize(grid, **arguments, out=out)
    return out


def _activated(x: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "log":
        return x
    out = x.new_empty(x.shape, dtype=torch.float32)
    if x.numel():
        grid, arguments = token_launch(x)
        _activate(grid, **arguments, **activation_arguments(x, activation), out=out)
    return out


@triton.jit
def token_tile(
    x: View,
    count: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Grid: token tiles x heads, column tiles. Returns the tile in float32, its rows' numbers in a
    dense tensor, its columns and its mask."""
    head = tl.program_id(0) % heads
    token = (tl.program_id(0) // heads).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    batch, inside = token // tokens, (token < count) & (column < WIDTH)
    rows = address(x, batch, token - batch * tokens, head, WIDTH)
    tile = tl.load(rows + column, mask=inside, other=0.0).to(tl.float32)
    return tile, token * heads + head, column, inside


@triton.jit
def dense(tensor: tl.tensor, row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Addresses in a new tensor, which is aligned."""
    return tl.multiple_of(tensor + tl.program_id(2), 16) + row * WIDTH + column


@triton.jit
def inverse_norm(x: tl.tensor) -> tl.tensor:
    """Every call runs the same binary, so the order of this sum is fixed."""
    return tl.rsqrt(tl.sum(x * x, 1) + _EPSILON)[:, None]


@triton.jit
def rate_and_argument(
    x: tl.tensor,
    log_rates: tl.tensor,
    biases: tl.tensor,
    heads: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    PER_RATE: tl.constexpr,
) -> tl.tuple:
    channel, inside = tl.program_id(0) % heads * WIDTH + column, column < WIDTH
    rate = tl.full(column.shape, 1.0, tl.float32)
    if log_rates is not None:
        rate = tl.exp(tl.load(log_rates + channel // PER_RATE, inside, other=0.0).to(tl.float32))
    if biases is not None:
        x += tl.load(biases + channel, inside, other=0.0).to(tl.float32)
    return rate, x


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + y) is 2 atanh(y / (2 + y)), whose series keeps the precision of a tiny y."""
    y = tl.exp(-tl.abs(x))
    s = y / (2.0 + y)
    series = tl.full(x.shape, 2.0 / 13.0, tl.float32)
    for term in tl.static_range(5, -1, -1):
        series = tl.fma(series, s * s, 2.0 / (2 * term + 1))
    return tl.fma(s, series, tl.maximum(x, 0.0))


@Kernel
def _normalize(
    x: View,
    count: tl.int64,
    tokens: tl.int64,
    heads: tl.int32,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: as for `token_tile`."""
    tile, row, column, inside = token_tile(x, count, tokens, heads, WIDTH, ROWS, COLUMNS)
    tl.store(dense(out, row, column, WIDTH), tile * inverse_norm(tile), mask=inside)


@Kernel
def _activate(
    x: View,
    count: tl.int64,
    tokens: tl.int64,
    heads: tl.int32,
    log_rates: tl.tensor,
    biases: tl.tensor,
    bound: tl.float32,
    out: tl.tensor,
    KIND: tl.constexpr,
    PER_RATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: as for `token_tile`."""
    tile, row, column, inside = token_tile(x, count, tokens, heads, WIDTH, ROWS, COLUMNS)
    rate, a = rate_and_argument(tile, log_rates, biases, heads, column, WIDTH, PER_RATE)
    result = -rate * softplus(a) if KIND == "softplus" else bound * sigmoid(rate * a)
    tl.store(dense(out, row, column, WIDTH), result, mask=inside)
