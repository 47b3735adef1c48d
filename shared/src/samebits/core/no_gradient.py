"""Lets a step without a gradient take inputs that need one under a compiler.

A compiler traces backward along with forward, so a backward that raises must wait until it runs.
"""

from typing import Any

import torch
from torch import Tensor


def refusing_backward(name: str, result: Tensor, inputs: list[Tensor]) -> Tensor:
    """`result`, as a function of `inputs` whose backward raises. `name` is the step's."""
    return _Refusal.apply(name, result, *inputs)


@torch.library.custom_op("samebits::refuse_gradient", mutates_args=())
def _refuse(name: str, upstream: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    raise RuntimeError(f"samebits' {name} has no gradient")


_refuse.register_fake(lambda name, upstream, inputs: [torch.empty_like(x) for x in inputs])


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.step = name
        ctx.save_for_backward(*inputs)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_refuse(ctx.step, grads[0], list(ctx.saved_tensors))
