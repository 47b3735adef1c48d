"""Describes tensors of one shape to a kernel, as samples that are cut into tiles."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.core.layout import Rows, as_rows
from samebits.sigma_h3.calls import Update, UpdateGrad
from samebits.sigma_h3.contract import TILE


class Batch(NamedTuple):
    samples: int
    size: int  # values a sample
    dense: bool  # each sample is one row of every input; else rows are the last dimension
    inputs: list[Rows | None]

    @property
    def tiles(self) -> int:
        return self.samples * -(-self.size // TILE)


def as_batch(shape: torch.Size, dims: int, tensors: Sequence[Tensor | None]) -> Batch:
    """For non-empty tensors, whose first `dims` dimensions number the samples."""
    samples = shape[:dims].numel()
    size = shape.numel() // samples
    if _all_contiguous(tensors):
        layout = (samples, size, samples, 1, size, 0, 0)
        return Batch(
            samples, size, True, [None if x is None else Rows(x, *layout) for x in tensors]
        )
    rows = [None if x is None else as_rows(x) for x in tensors]
    if not all(x is None or x.tensor[(0,) * dims].is_contiguous() for x in rows):
        return Batch(samples, size, False, rows)
    flat = [x and as_rows(x.tensor.view(*shape[:dims], size)) for x in rows]
    return Batch(samples, size, True, flat)


def update_batch(call: Update | UpdateGrad, tensors: Sequence[Tensor | None]) -> Batch:
    """Where one step serves the whole tensor, any cut gives the same bits, so take a fast one."""
    shape = call[0].shape
    varying = call.timesteps if call.indices is None else call.indices
    if varying is not None and varying.ndim:
        return as_batch(shape, varying.ndim, tensors)
    # Samples sliced out of longer ones are often dense where the whole tensor isn't.
    by_sample = not _all_contiguous(tensors) and shape[1:].numel() >= TILE
    return as_batch(shape, int(by_sample), tensors)


def is_per_sample(values: Tensor | None) -> bool:
    return values is not None and values.ndim > 0


def _all_contiguous(tensors: Sequence[Tensor | None]) -> bool:
    return all(x is None or x.is_contiguous() for x in tensors)
