"""The int64 words that a vocabulary shard sends for each row. csrc/message.cuh has their twins."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.logprob.contract import BINS, GROUP

# A part sums whole groups: rings of mass, moment and square, then the largest logit's bits.
LARGEST = 3 * BINS
PART_WORDS = LARGEST + 1
START, STOP = PART_WORDS, PART_WORDS + 1
# The capped logits of the two groups that the shard's edges cut, as float32, each at its id % 32.
EDGES = STOP + 1
PICKED = EDGES + GROUP  # from here, the bits of each target's capped logit, if the shard has it

LOCAL_IGNORE_INDEX = -(2**62)


class Span(NamedTuple):
    """A shard's ids. Its head ends, and its tail starts, where its whole groups do."""

    start: int
    stop: int

    @property
    def width(self) -> int:
        return self.stop - self.start

    @property
    def head(self) -> int:
        return min(-self.start % GROUP, self.width)

    @property
    def tail(self) -> int:
        return (self.width - self.head) % GROUP


def local_targets(targets: Tensor, ignore_index: int, start: int) -> Tensor:
    """Ids counted from `start`, where another shard's id could be taken for `ignore_index`."""
    targets = targets.long()
    return torch.where(targets == ignore_index, LOCAL_IGNORE_INDEX, targets - start)
