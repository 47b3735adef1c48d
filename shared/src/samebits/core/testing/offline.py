"""Compiles an operator's Triton kernels for a GPU that isn't there."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from samebits.core.dispatch import Choice, Operator
from samebits.core.op import Step
from samebits.core.triton import Kernel


class _AbsentGpu:
    """As much of a driver as compiling needs."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> str:
        return f"absent sm_{self.capability}"

    def get_current_stream(self, _: Any) -> int:
        return 0


@contextmanager
def compiling_only(capability: int = 90) -> Iterator[dict[Any, Kernel]]:
    """Calls on CPU tensors compile what a GPU would launch, run nothing and return garbage.

    Yields the compiled variants, each with its kernel. The interpreter must be off.
    """
    variants: dict[Any, Kernel] = {}

    def compile_variant(kernel: Kernel, grid: tuple[int, ...], **arguments: Any) -> None:
        variants[kernel.jit.run(grid=grid, warmup=True, **kernel.OPTIONS, **arguments)] = kernel

    def choose(operator: Operator, call: Any, device: torch.device, _: Any) -> Choice:
        module = importlib.import_module(f"{operator.package}.triton")
        if hasattr(module, "unsupported") and module.unsupported(call):
            module = importlib.import_module(f"{operator.package}.reference")
        return Choice("triton", module, device, "compiling only", None)

    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(capability)),
        mock.patch.object(Kernel, "__call__", compile_variant),
        mock.patch.object(Operator, "choose", choose),
        mock.patch.object(Step, "check_values", property(lambda _: None)),  # would read garbage
    ):
        yield variants
