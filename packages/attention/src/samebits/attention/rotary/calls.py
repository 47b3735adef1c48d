"""What every backend implements: `rope`, `rope_backward` and `write_kv`. Any size may be 0."""

from typing import NamedTuple

from torch import Tensor

from samebits.core.layout import VECTOR_BYTES, Rows, as_rows, contiguous_like


class Rotate(NamedTuple):
    x: Tensor  # [..., H, D]; for backward, the upstream gradient
    cos: Tensor  # [..., R / 2], which broadcasts to x's tokens
    sin: Tensor  # in the shape and dtype of cos
    interleaved: bool


class Rotated(NamedTuple):
    result: Tensor  # contiguous and 16-byte aligned


class Write(NamedTuple):
    k: Tensor  # [..., G, D]
    v: Tensor
    key_pages: Tensor  # [P, page_size, G, D], with a last stride of 1
    value_pages: Tensor
    slots: Tensor  # [...], contiguous, in int32 or int64. One outside the pool is skipped
    validate: bool  # for the step's `check_values`, not for backends


class Written(NamedTuple):
    nothing: Tensor  # a step needs an output


class Tokens(NamedTuple):
    """A non-empty `[..., H, D]` as kernels read it."""

    first_heads: Rows
    head_stride: int

    @property
    def aligned(self) -> bool:
        head_bytes = self.head_stride * self.first_heads.tensor.itemsize
        return self.first_heads.aligned and head_bytes % VECTOR_BYTES == 0


def as_tokens(x: Tensor) -> Tokens:
    first_heads = x.select(-2, 0)
    rows = as_rows(first_heads)
    if rows.tensor is not first_heads:  # a copy, which the other heads need too
        return as_tokens(x.contiguous())
    return Tokens(rows, x.stride(-2) if x.shape[-2] > 1 else 0)


def table_rows(table: Tensor, x: Tensor) -> Rows:
    return as_rows(table.expand(*x.shape[:-2], table.shape[-1]))


def allocate_rotated(call: Rotate, *given: Tensor) -> Rotated:
    return Rotated(given[0] if given else contiguous_like(call.x))


def allocate_written(call: Write) -> Written:
    return Written(call.k.new_empty(0))
