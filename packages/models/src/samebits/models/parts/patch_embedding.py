"""A convolution whose windows don't overlap, which is a projection of each patch."""

from typing import Any

import torch
from torch import Tensor, nn

from samebits.matmul import linear
from samebits.models.parts.part import Part
from samebits.models.precision import compute_dtype, rounded


def patch_embedding_part(module: Any) -> Part | None:
    if type(module).forward not in (nn.Conv2d.forward, nn.Conv3d.forward):
        return None
    is_dense = module.groups == 1 and set(module.dilation) == {1} and set(module.padding) == {0}
    return Part(_project_patches, {}) if is_dense and module.stride == module.kernel_size else None


def _project_patches(module: Any, input: Tensor, *, dtype: torch.dtype | None) -> Tensor:
    """The result is stored with its channels last, as the tokens that it becomes are."""
    axes, dtype = len(module.kernel_size), compute_dtype(module.weight, dtype)
    patches = rounded(input, dtype).movedim(-1 - axes, -1)
    for axis, size in enumerate(module.kernel_size, input.ndim - 1 - axes):
        patches = patches.unfold(axis, size, size)  # the patch's axes follow the channels
    weight = rounded(module.weight, dtype).flatten(1)
    bias = None if module.bias is None else rounded(module.bias, dtype)
    return linear(patches.flatten(-1 - axes), weight, bias).movedim(-1, -1 - axes)
