"""RoPE's tables of cosines and sines, from the config and not from the module's buffer.

`model.to(bfloat16)` rounds that buffer, and some versions multiply by it in a matrix product, where
TF32 turns position 2049 into 2048.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from samebits.core.patching import isolated
from samebits.models.parts.part import Part
from samebits.models.refusal import refuse_if

# How a table's columns repeat the frequencies, and the slice that gives each once.
LAYOUTS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "halves": (lambda x: torch.cat([x, x], -1), lambda x: x[..., : x.shape[-1] // 2]),
    "pairs": (lambda x: x.repeat_interleave(2, -1), lambda x: x[..., ::2]),
    "once": (lambda x: x, lambda x: x),
}
_AXES = 3  # M-RoPE's time, height and width
_FAR = 1 << 22  # past every model's context


@dataclass(frozen=True)
class Table:
    """Column c holds `scale * cos(position * frequencies[c])`, or the sine."""

    layout: str
    frequencies: tuple[float, ...]
    axes: tuple[int, ...] | None  # under M-RoPE, which position each column reads
    scale: float
    limit: int | None  # the first position that would change a whole sequence's frequencies
    _on_devices: dict[torch.device, tuple[Tensor, Tensor]] = field(
        default_factory=dict, compare=False, repr=False
    )

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        frequencies, axes = self._on_devices.get(positions.device) or self.moved(positions.device)
        if self.axes is None or positions.ndim == 2:
            angles = positions[..., None].float() * frequencies
        else:
            by_column = positions.expand(_AXES, -1, -1).movedim(0, -1).index_select(-1, axes)
            angles = by_column.float() * frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.scale == 1 else (cos * self.scale, sin * self.scale)

    def moved(self, device: torch.device) -> tuple[Tensor, Tensor]:
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device=device)
        tensors = frequencies, torch.tensor(self.axes or (), dtype=torch.int64, device=device)
        if not torch.compiler.is_compiling():
            self._on_devices[device] = tensors
        return tensors

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_devices": {}}


def rotary_part(module: Any) -> Part | None:
    names = [x for x in module._buffers if x.endswith("inv_freq")]
    names = [x for x in names if not x.endswith(("original_inv_freq", "long_inv_freq"))]
    inputs = list(inspect.signature(type(module).forward).parameters)[1:3]
    if not names or inputs != ["x", "position_ids"] or not hasattr(module, "config"):
        return None
    tables = {}
    for name in names:
        layer_type = name.removesuffix("inv_freq").removesuffix("_") or None
        try:
            with isolated():
                tables[layer_type] = _table(module, name, layer_type)
        except Exception:  # whatever it is, it isn't such a table
            return None
    return Part(_rotary, {"tables": tables})


def _table(module: Any, buffer: str, layer_type: str | None) -> Table:
    """Reads it from a new module of the same config. Raises unless it gives that one's results."""
    fresh = type(module)(copy.deepcopy(module.config))
    frequencies = getattr(fresh, buffer).clone()

    def theirs(positions: Tensor) -> tuple[Tensor, Tensor]:
        named = [] if layer_type is None else [layer_type]
        return copy.deepcopy(fresh)(torch.zeros(1), positions, *named)

    has_axes = hasattr(fresh, "mrope_section")
    shape = (_AXES, 2, 8) if has_axes else (2, 8)
    near = torch.randint(8, shape, generator=torch.Generator().manual_seed(0))
    axes = None
    if has_axes:
        _, sines = theirs(torch.eye(_AXES, dtype=torch.int64)[:, None])
        axes = tuple(sines[0].abs().argmax(0).tolist())
    scale = float(theirs(near * 0)[0].flatten()[0])

    def table(layout: str, limit: int | None = None) -> Table:
        return Table(layout, tuple(LAYOUTS[layout][0](frequencies).tolist()), axes, scale, limit)

    def agrees(layout: str, positions: Tensor) -> bool:
        pairs = zip(table(layout)(positions), theirs(positions), strict=True)
        return all(a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-7) for a, b in pairs)

    layout = next(layout for layout in LAYOUTS if agrees(layout, near))

    def holds_up_to(last: int) -> bool:
        return agrees(layout, near.index_fill(-1, torch.tensor(0), last))

    if holds_up_to(_FAR):
        _check_buffer(getattr(module, buffer), frequencies)
        return table(layout)
    good, bad = int(near.max()), _FAR  # LongRoPE and dynamic scaling
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds_up_to(middle) else (good, middle)
    return table(layout, bad)


def _check_buffer(buffer: Tensor, frequencies: Tensor) -> None:
    """Someone may have edited it, to extend the context."""
    if not buffer.is_meta:
        torch.testing.assert_close(buffer.float().cpu(), frequencies, rtol=1e-2, atol=1e-7)


def _rotary(
    module: Any,
    x: Tensor,
    position_ids: Tensor,
    layer_type: str | None = None,
    *,
    dtype: torch.dtype | None,
    tables: dict[str | None, Table],
) -> tuple[Tensor, Tensor]:
    table = tables[layer_type]
    if table.limit is not None:
        refuse_if(
            (position_ids >= table.limit).any(),
            f"position_ids reach {table.limit}, where this model's RoPE scaling changes the "
            "frequencies of earlier tokens too, so decode can't equal training. Keep sequences "
            "shorter, or give the config fixed frequencies, such as YaRN's or equal short and "
            "long factors",
        )
    cos, sin = table(position_ids.to(x.device))
    return cos.to(x.dtype), sin.to(x.dtype)
