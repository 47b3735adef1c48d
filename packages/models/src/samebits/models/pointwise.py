"""Keeps the bits of the pointwise code that a model's own forward runs between our operators.

Eager PyTorch on a GPU computes each element alike, wherever it lies. Two other settings don't:

- On a CPU, functions such as `sigmoid` treat a vector's tail apart. They run in float64 there, and
  are rounded back.
- Inductor drops the roundings between the operations that it fuses, and has functions of its own.
  So a compiler sees each operation as an opaque op, which runs the eager kernel.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.variables.torch import get_overridable_functions
from torch._ops import HigherOrderOperator
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from samebits.core.patching import Wrapper

# IEEE 754 fixes the results of these.
ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "radd": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, other: other - x,
    "mul": operator.mul,
    "rmul": operator.mul,
    "div": operator.truediv,
    "truediv": operator.truediv,
    "rdiv": lambda x, other: other / x,
    "rtruediv": lambda x, other: other / x,
}
_UNARY: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in ("cos", "erf", "exp", "log", "rsqrt", "sigmoid", "sin", "sqrt", "square")
    },
    "tanh": torch.tanh,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_BINARY = ARITHMETIC | {"pow": operator.pow}
_OPERATIONS = _UNARY | _BINARY
_IN_PLACE = {
    spelling: name
    for name in ("add", "sub", "mul", "div", "truediv")
    for spelling in (f"{name}_", f"__i{name}__")
}
_PLAIN_OPTIONS: tuple[dict[str, Any], ...] = ({}, {"inplace": False}, {"approximate": "none"})

# In eager mode these reach a mode as the methods that they call. Dynamo would pass them by.
get_overridable_functions().update((functional.sigmoid, functional.tanh))


def _evaluate(name: str, x: Tensor, *other: Tensor | float) -> Tensor:
    operation = _OPERATIONS[name]
    if x.is_cpu and name not in ARITHMETIC:
        return operation(x.double(), *other).to(x.dtype)
    return operation(x, *other)


def _run(
    name: str, x: Tensor, tensor: Tensor | None, number: float | None, autocast: bool
) -> Tensor:
    other = [each for each in (tensor, number) if each is not None]
    with torch.autocast("cuda", enabled=autocast):  # it widens `exp` and some others
        return _evaluate(name, x, *other)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.name, x, tensor, ctx.number, _ = inputs
    ctx.save_for_backward(x, tensor)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    """In plain PyTorch, which a compiler may fuse: a gradient's bits aren't promised."""
    tensors = [x for x in ctx.saved_tensors if x is not None]
    numbers = [] if ctx.number is None else [ctx.number]
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        result = _OPERATIONS[ctx.name](*leaves, *numbers)
    wanted = [x for x in leaves if x.requires_grad]
    grads = torch.autograd.grad(result, wanted, upstream.to(result.dtype))
    return None, grads[0], grads[1] if len(grads) > 1 else None, None, None


_opaque = torch.library.custom_op("samebits::pointwise", _run, mutates_args=())
_opaque.register_fake(_run)
_opaque.register_autograd(_differentiate, setup_context=_save)


def _operation(spelling: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Its name, if a call is one of `_OPERATIONS` on plain floating-point tensors."""
    name = _IN_PLACE[spelling] if spelling in _IN_PLACE else spelling.strip("_")
    if name == "gelu" and kwargs == {"approximate": "tanh"}:
        name, kwargs = "gelu_tanh", {}
    if name not in _OPERATIONS or len(args) != (1 if name in _UNARY else 2):
        return None
    if spelling.endswith("_") and not spelling.startswith("__") and spelling not in _IN_PLACE:
        return None
    if type(args[0]) not in (Tensor, nn.Parameter) or not args[0].is_floating_point():
        return None
    if len(args) == 2 and type(args[1]) not in (Tensor, nn.Parameter, int, float):
        return None
    is_plain = all(isinstance(x, bool | str) for x in kwargs.values()) and kwargs in _PLAIN_OPTIONS
    return name if is_plain else None


class ExactPointwise(TorchFunctionMode):
    """With `opaque`, each operation is the op `samebits::pointwise`."""

    def __init__(self, *, opaque: bool) -> None:
        super().__init__()
        self.opaque = opaque

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() and isinstance(func, HigherOrderOperator):
            # Such as a checkpoint, whose body would otherwise be traced outside the mode.
            body = [
                partial(self.run, x) if at == 0 and callable(x) else x for at, x in enumerate(args)
            ]
            return func(*body, **kwargs)
        if func.__name__ == "unflatten":  # under a mode, Dynamo can't trace the method's `super()`
            return torch.unflatten(*args, **kwargs)
        name = _operation(func.__name__, args, kwargs)
        if name is None or args[0].dtype is torch.float64:
            return func(*args, **kwargs)
        if not self.opaque:
            return func(*args, **kwargs) if name in ARITHMETIC else _evaluate(name, *args)
        x, other = args[0], args[1] if len(args) == 2 else None
        in_place = func.__name__ in _IN_PLACE
        result = torch.ops.samebits.pointwise(
            name,
            x.clone() if in_place else x,
            other if isinstance(other, Tensor) else None,
            None if other is None or isinstance(other, Tensor) else float(other),
            x.is_cuda and torch.is_autocast_enabled("cuda"),
        )
        return x.copy_(result) if in_place else result


class PointwiseWrapper(Wrapper):
    """Runs a forward under `ExactPointwise`, where it needs that.

    Args:
        has_functions: whether the forward has more than `ARITHMETIC`.
    """

    def __init__(self, *, has_functions: bool) -> None:
        self.has_functions = has_functions

    def __call__(self, run: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        needs_mode = compiling or (self.has_functions and _is_on_cpu(*args, *kwargs.values()))
        if needs_mode and not _is_in_mode(opaque=compiling):
            with ExactPointwise(opaque=compiling):
                return run(*args, **kwargs)
        return run(*args, **kwargs)


def _is_in_mode(*, opaque: bool) -> bool:
    """A mode for each level of modules would take Dynamo past Python's limit on recursion."""
    mode = torch.overrides._get_current_function_mode()
    return isinstance(mode, ExactPointwise) and (mode.opaque or not opaque)


def _is_on_cpu(*arguments: Any) -> bool:
    return next((x.is_cpu for x in arguments if isinstance(x, Tensor)), True)
