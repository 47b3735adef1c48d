"""Views the tables that models hold as the few forms that backends take."""

from typing import Any, NamedTuple

from torch import Tensor

from samebits.adaln.calls import Modulate
from samebits.adaln.contract import MAX_ROWS
from samebits.core.arguments import (
    FLOATS,
    check_integer,
    check_plain_tensor,
)

_PARTS = 3  # shift, scale and gate

Options = tuple[str | None, float, str, str, bool]  # the fields of `Modulate` from `norm` on


class Arranged(NamedTuple):
    """A call's tables. Where they have a row a frame, each frame is run as a sample of its own."""

    tables: tuple[Tensor | None, Tensor | None, Tensor | None]  # shift, scale and gate
    rows_by: str
    frames: int  # to cut each sample into

    def call(
        self,
        x: Tensor,
        branch: Tensor | None,
        weight: Tensor | None,
        index: Tensor | None,
        options: Options,
    ) -> Modulate:
        branch = None if branch is None else self._cut(branch)
        shift, scale, gate = self.tables
        return Modulate(
            self._cut(x), branch, None, shift, scale, gate, weight, index, self.rows_by, *options
        )

    def _cut(self, x: Tensor) -> Tensor:
        if self.frames == 1:
            return x
        batch, length, width = x.shape
        return x.reshape(batch * self.frames, length // self.frames, width)

    def joined(self, output: Tensor | None, like: Tensor) -> Tensor:
        assert output is not None
        return output if self.frames == 1 else output.view(like.shape)


def arranged(x: Tensor, index: Tensor | None, tables: dict[str, Any], within: str = "") -> Arranged:
    """Checks the tables, which must all have the same rows. Errors put `within` before a name."""
    (first, table), *others = tables.items()
    rows = _rows_of(within + first, table, x, index)
    for name, other in others:
        if _rows_of(name, other, x, index) != rows:
            raise ValueError(
                f"{name} must have the same rows as {first} {list(table.shape)}, "
                f"got {list(other.shape)}"
            )
    rows_by, count = rows
    shift, scale, gate = (_viewed(tables.get(name), rows_by) for name in ("shift", "scale", "gate"))
    if rows_by in ("frame", "sample and index"):
        return Arranged((shift, scale, gate), "sample", count if rows_by == "frame" else 1)
    return Arranged((shift, scale, gate), rows_by, 1)


def sublayer_of(modulation: Tensor, x: Tensor, sublayer: Any) -> Tensor:
    """One shift, scale and gate: as a matrix if `modulation` is one, or else `[B, T, 3, H]`."""
    check_plain_tensor("modulation", modulation, FLOATS, x.device)
    shape, width = modulation.shape, x.shape[2]
    if len(shape) == 2 and sublayer is None and shape[1] == _PARTS * width:
        return modulation
    stacked = modulation
    if len(shape) in (2, 3) and shape[-1] > width and shape[-1] % width == 0:
        stacked = stacked.unflatten(-1, (-1, width))
    if stacked.ndim == 3:
        stacked = stacked[:, None]
    count = stacked.shape[2] // _PARTS if stacked.ndim == 4 else 0
    if count == 0 or stacked.shape[2:] != (count * _PARTS, width):
        raise ValueError(
            f"modulation must be [B, KH], [B, K, H], [B, T, KH] or [B, T, K, H], where H = {width} "
            f"and K is 3 for each sublayer; got {list(shape)}"
        )
    if sublayer is None and count > 1:
        raise ValueError(
            f"modulation {list(shape)} holds the shift, scale and gate of {count} sublayers: "
            "choose one with sublayer="
        )
    first = _PARTS * (0 if sublayer is None else check_integer("sublayer", sublayer, 0, count - 1))
    if len(shape) == 2:
        return modulation[:, first * width : (first + _PARTS) * width]
    return stacked[:, :, first : first + _PARTS]


def _rows_of(name: str, table: Any, x: Tensor, index: Tensor | None) -> tuple[str, int]:
    """What chooses a token's row, and among how many."""
    check_plain_tensor(name, table, FLOATS, x.device)
    batch, length, width = x.shape
    shape = table.shape
    if len(shape) == 4 and (shape[1] == 1 or shape[2] == 1):  # as `chunk` leaves it
        shape = (shape[0], shape[1] * shape[2], shape[3])
    fits = len(shape) in (2, 3) and shape[-1] == width
    if index is not None:
        if fits and 0 < shape[-2] <= MAX_ROWS and (len(shape) == 2 or shape[0] == batch):
            return "shared" if len(shape) == 2 else "sample and index", shape[-2]
        raise ValueError(
            f"{name} must be [R, H] or [B, R, H] beside an index, with R from 1 to {MAX_ROWS}, "
            f"B = {batch} and H = {width}; got {list(table.shape)}"
        )
    if fits:
        count = 1 if len(shape) == 2 else shape[1]
        if shape[0] == batch:
            if count == 1:
                return "sample", 1
            if count == length:
                return "token", count
            if count > 0 and length % count == 0:
                return "frame", count
        elif shape[0] == 1 and count == 1:
            return "shared", 1
    raise ValueError(
        f"{name} must be [B, H], [B, T, H], [1, H] or [1, 1, H] without an index, where T divides "
        f"S and [B, S, H] is {list(x.shape)}; got {list(table.shape)}"
    )


def _viewed(table: Tensor | None, rows_by: str) -> Tensor | None:
    if table is None:
        return None
    if table.ndim == 4:
        table = table.flatten(1, 2)
    if rows_by == "frame":
        return table.flatten(0, 1)
    if rows_by == "sample and index" and table.shape[1] > 1:
        return table.transpose(0, 1)  # backends number rows by bank first
    return table
