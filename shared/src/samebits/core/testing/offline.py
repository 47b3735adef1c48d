"""Takes an operator's kernels as far as they go on a GPU that isn't there."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from samebits.core import fast_path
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

    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(capability)),
        mock.patch.object(Kernel, "__call__", compile_variant),
        _on_cpu_tensors("triton"),
    ):
        yield variants


@contextmanager
def binding_only(*extensions: ModuleType) -> Iterator[None]:
    """Calls on CPU tensors pass their arguments to these extensions, and return garbage.

    A field that Python and C++ name differently raises its TypeError.
    """

    def without_gpu(function: Callable[..., Any], *arguments: Any) -> Any:
        with suppress(RuntimeError):  # a CPU tensor's device is -1, so no kernel can start
            return function(*arguments)
        return 1

    with ExitStack() as stack:
        for extension in extensions:
            for name, function in inspect.getmembers(extension, callable):
                stub = partial(without_gpu, function)
                stack.enter_context(mock.patch.object(extension, name, stub))
        stack.enter_context(
            mock.patch.object(torch._C, "_cuda_getCurrentRawStream", return_value=0, create=True)
        )
        stack.enter_context(_on_cpu_tensors("cuda"))
        yield


@contextmanager
def _on_cpu_tensors(backend: str) -> Iterator[None]:
    def choose(operator: Operator, call: Any, device: torch.device, _: Any) -> Choice:
        module = importlib.import_module(f"{operator.package}.{backend}")
        if hasattr(module, "unsupported") and module.unsupported(call):
            module = importlib.import_module(f"{operator.package}.reference")
        return Choice(backend, module, device, "without a GPU", None)

    with (
        mock.patch.object(Operator, "choose", choose),
        mock.patch.object(Step, "check_values", property(lambda _: None)),  # would read garbage
        mock.patch.object(fast_path, "_needs_full_path", return_value=True),
    ):
        yield
