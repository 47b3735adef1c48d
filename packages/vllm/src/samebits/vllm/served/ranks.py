"""Tensor parallelism in which no sum crosses ranks, so that their number changes no bit.

Each rank computes some of a result's columns or heads in full, and the ranks gather them.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

_ALIGNMENT = 8  # columns of 16 bits that the kernels read as one vector


class Ranks(NamedTuple):
    """`all_gather` joins the ranks' tensors along their last dimension."""

    rank: int = 0
    size: int = 1
    all_gather: Callable[[Tensor], Tensor] | None = None

    def gather(self, x: Tensor) -> Tensor:
        return x if self.size == 1 or self.all_gather is None else self.all_gather(x.contiguous())

    def can_split(self, columns: int) -> bool:
        return columns % (_ALIGNMENT * self.size) == 0

    def own_count(self, count: int) -> int:
        return max(count // self.size, 1)

    def share(self, count: int, width: int = 1) -> slice:
        """This rank's part of `count` things of that width. Ranks repeat them if they are fewer."""
        first = self.rank * count // self.size
        return slice(first * width, (first + self.own_count(count)) * width)

    def check_heads(self, heads: int, shared_heads: int) -> None:
        """Several heads read each shared one, as queries do keys."""
        if heads % self.size or (shared_heads % self.size and self.size % shared_heads):
            raise ValueError(
                f"tensor_parallel_size must divide a layer's {heads} heads, and divide or be a "
                f"multiple of its {shared_heads} key heads, got {self.size}"
            )
