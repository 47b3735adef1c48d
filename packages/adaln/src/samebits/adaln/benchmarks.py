"""What `samebits bench` times, and how it calls the peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.adaln import adaln, gated_residual, gated_residual_modulate, modulate, oracle
from samebits.core.suite import Benchmark, Inputs, Peer, Traffic

QWEN_TOKENS, QWEN_WIDTH = 6889, 3072
H3_TOKENS, H3_WIDTH, H3_ROWS = 32768, 5376, 12
WAN_TOKENS, WAN_WIDTH = 32760, 5120
_BF16, _FP32 = torch.bfloat16, torch.float32


def _runs(length: int, rows: int, device: torch.device) -> Tensor:
    """An index in equal runs, as images and modalities lie in a sequence."""
    return (torch.arange(length, device=device) * rows // length)[None]


def _qwen_inputs(
    length: int, width: int, dtype: torch.dtype, indexed: bool, device: torch.device
) -> Inputs:
    both_halves = torch.randn(1 + indexed, 6 * width, dtype=dtype, device=device)
    inputs = {
        "x": torch.randn(1, length, width, dtype=dtype, device=device),
        "modulation": both_halves[:, : 3 * width],
    }
    return inputs | ({"index": _runs(length, 2, device).int()} if indexed else {})


def _comfy_kitchen() -> Callable[..., Any]:
    from comfy_kitchen.backends.triton.adaln import adaln as fused

    def run(x: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
        shift, scale, gate = modulation[:, None].chunk(3, -1)
        return fused(x, scale, shift, 1e-6), gate

    return run


def _qwen(
    indexed: bool,
    length: int = QWEN_TOKENS,
    width: int = QWEN_WIDTH,
    dtype: torch.dtype = _BF16,
    grad_order: str = "tiled",
) -> Benchmark:
    size = length * width * dtype.itemsize
    kind = ("indexed" if indexed else "shared") + ("" if grad_order == "tiled" else " sequential")
    return Benchmark(
        f"{kind} {length}x{width} {str(dtype).removeprefix('torch.')}",
        partial(adaln, grad_order=grad_order),  # type: ignore[arg-type]
        partial(_qwen_inputs, length, width, dtype, indexed),
        oracle.adaln,
        Traffic(size, (1 + indexed) * size),
        Traffic((2 + indexed) * size, size),
        differentiable=("x", "modulation"),
        peers={} if indexed else {"comfy-kitchen": Peer(_comfy_kitchen, has_backward=False)},
        small=length <= 16,
    )


def _h3_inputs(tensors: tuple[str, ...], device: torch.device) -> Inputs:
    shapes = {"weight": (H3_WIDTH,)} | dict.fromkeys(
        ("gate", "scale", "shift"), (H3_ROWS, H3_WIDTH)
    )
    inputs = {
        name: torch.randn(shapes.get(name, (1, H3_TOKENS, H3_WIDTH)), dtype=_BF16, device=device)
        for name in tensors
    }
    return inputs | {"index": _runs(H3_TOKENS, H3_ROWS, device)}


def _in_float32(function: Callable[..., Any], **inputs: Any) -> Any:
    """Widens the tables, as eager PyTorch would else add an indexed gradient in bfloat16."""
    tables = {name: inputs[name].float() for name in ("gate", "scale", "shift") if name in inputs}
    result = function(**inputs | tables)
    return result.to(_BF16) if isinstance(result, Tensor) else result


def _eager_fused(residual: Tensor, branch: Tensor, gate: Tensor, **inputs: Any) -> Any:
    update = {"residual": residual, "branch": branch, "gate": gate, "index": inputs["index"]}
    x = _in_float32(oracle.gated_residual, **update)
    return x, _in_float32(oracle.modulate, x=x, norm="rms", **inputs)


def _h3(
    kind: str,
    run: Callable[..., Any],
    eager: Callable[..., Any],
    tensors: tuple[str, ...],
    passes: tuple[Traffic, Traffic],
) -> Benchmark:
    """`passes` count in tensors of x's size."""
    size = H3_TOKENS * H3_WIDTH * _BF16.itemsize
    forward, backward = (Traffic(read * size, written * size) for read, written in passes)
    name = f"H3 {kind} {H3_TOKENS}x{H3_WIDTH} bfloat16"
    return Benchmark(name, run, partial(_h3_inputs, tensors), eager, forward, backward, tensors)


def _wan_inputs(frames: int, device: torch.device) -> Inputs:
    tables = torch.randn(1, frames, 6, WAN_WIDTH, device=device)
    x = torch.randn(1, WAN_TOKENS, WAN_WIDTH, dtype=_BF16, device=device)
    return {"x": x, "scale": tables[:, :, 1], "shift": tables[:, :, 0]}


def _wan(frames: int = 1) -> Benchmark:
    size = WAN_TOKENS * WAN_WIDTH * _BF16.itemsize
    kind = "modulate" if frames == 1 else f"{frames} frames"
    return Benchmark(
        f"Wan {kind} {WAN_TOKENS}x{WAN_WIDTH} bfloat16",
        modulate,
        partial(_wan_inputs, frames),
        lambda x, scale, shift: oracle.modulate(x.float(), scale, shift).to(x.dtype),
        Traffic(size, size),
        Traffic(2 * size, size),
        differentiable=("x", "scale", "shift"),
    )


_UPDATE, _TABLES = ("residual", "branch", "gate"), ("scale", "shift", "weight")
BENCHMARKS = [
    _qwen(indexed=False),
    _qwen(indexed=True),
    _qwen(indexed=False, grad_order="sequential"),
    _qwen(indexed=True, grad_order="sequential"),
    _qwen(indexed=False, dtype=_FP32),
    _qwen(indexed=False, length=4096),
    _qwen(indexed=True, length=16, width=256),
    _h3(
        "modulate",
        partial(modulate, norm="rms"),
        partial(_in_float32, oracle.modulate, norm="rms"),
        ("x", *_TABLES),
        (Traffic(1, 1), Traffic(2, 1)),
    ),
    _h3(
        "residual",
        gated_residual,
        partial(_in_float32, oracle.gated_residual),
        _UPDATE,
        (Traffic(2, 1), Traffic(2, 2)),
    ),
    _h3(
        "fused",
        partial(gated_residual_modulate, norm="rms"),
        _eager_fused,
        _UPDATE + _TABLES,
        (Traffic(2, 2), Traffic(4, 2)),
    ),
    _wan(),
    _wan(frames=21),
]
