"""The scratch of the kernels' stable sort of choices by bucket.

A choice's bucket is its expert, or `num_experts` if it is dropped. One kernel sorts each chunk of
choices, a second scans each bucket's counts over the chunks, and a third copies the rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.moe.calls import Dispatch

CHUNK = 256


class SortTables(NamedTuple):
    below: Tensor  # [buckets + 1, chunks]: the chunk's choices in lower buckets
    shifts: Tensor  # [buckets, chunks]: a choice's row less its place in the sorted chunk


def sort_tables(call: Dispatch) -> SortTables:
    buckets, chunks = call.num_experts + 1, -(-call.experts.numel() // CHUNK)
    return SortTables(
        call.x.new_empty((buckets + 1, chunks), dtype=torch.int32),
        call.x.new_empty((buckets, chunks), dtype=torch.int32),
    )
