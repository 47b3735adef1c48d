"""Which table row a token reads, and which tokens a fold adds. All backends share this."""

from typing import NamedTuple

from torch import Tensor

from samebits.adaln.calls import Gradients, Modulate, ModulateGrad
from samebits.adaln.contract import tile_size


class Layout(NamedTuple):
    """Tokens come in `groups` of `length`. In group g, bank r is table row `r * groups + g`."""

    tokens: int
    width: int
    groups: int
    length: int
    banks: int


class Tiling(NamedTuple):
    """Fold `(g * tiles + t) * banks + r` adds the tokens of bank r in tile t of group g."""

    groups: int
    length: int
    banks: int
    tile: int
    tiles: int

    @property
    def folds(self) -> int:
        return self.groups * self.tiles * self.banks


class Tables(NamedTuple):
    shift: Tensor | None
    scale: Tensor | None
    gate: Tensor | None
    weight: Tensor | None


def tables_of(fields: Modulate | ModulateGrad | Gradients) -> Tables:
    if fields.modulation is None:
        return Tables(fields.shift, fields.scale, fields.gate, fields.weight)
    shift, scale, gate = fields.modulation.chunk(3, -1)
    return Tables(shift, scale, gate, None)


def layout_of(call: Modulate | ModulateGrad, tables: Tables) -> Layout:
    """For a call with at least one token."""
    batch, length, _ = call[0].shape
    table = tables.gate if tables.scale is None else tables.scale
    assert table is not None
    tokens, width = batch * length, table.shape[-1]
    groups = batch if call.rows_by == "sample" else tokens if call.rows_by == "token" else 1
    return Layout(tokens, width, groups, tokens // groups, table.numel() // (width * groups))


def tiling_of(call: ModulateGrad, layout: Layout) -> Tiling:
    """Tables with a row for each token need no folds; their weight's run over all the tokens."""
    groups = 1 if call.rows_by == "token" else layout.groups
    length = layout.tokens // groups
    tile = min(tile_size(layout.banks), length) if call.grad_order == "tiled" else length
    return Tiling(groups, length, layout.banks, tile, -(-length // tile))
