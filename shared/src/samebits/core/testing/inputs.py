"""Seeded inputs with the same bits on every machine and torch version, unlike `torch.randn`'s."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def normal(
    shape: Sequence[int], seed: int, *, std: float = 1.0, dtype: torch.dtype = torch.float32
) -> Tensor:
    """A CPU tensor of roughly normal values, each the sum of three uniform ones."""
    words = _random_words(math.prod(shape), seed)
    uniform = sum((words >> np.uint64(21 * n) & np.uint64(2**21 - 1)) for n in range(3))
    values = (np.asarray(uniform, dtype=np.float64) - 1.5 * (2**21 - 1)) * (std * 2.0**-20)
    return torch.from_numpy(values).float().to(dtype).reshape(tuple(shape))


def integers(shape: Sequence[int], seed: int, *, high: int) -> Tensor:
    """A CPU tensor of int64 values in `[0, high)`."""
    values = _random_words(math.prod(shape), seed) % np.uint64(high)
    return torch.from_numpy(values.astype(np.int64)).reshape(tuple(shape))


def _random_words(count: int, seed: int) -> NDArray[np.uint64]:
    # NumPy promises never to change a bit generator's raw stream.
    return np.random.PCG64(seed).random_raw(count)
