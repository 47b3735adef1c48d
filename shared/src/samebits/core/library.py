"""Registers a step with `torch.library`, and tells when a tracer needs to see it there."""

from collections.abc import Callable
from types import NoneType
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from samebits.core import recording

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    torch.device: "Device",
    list[float]: "float[]",
    list[int]: "SymInt[]",
}


def tracing() -> bool:
    """True under torch.compile, torch.export, a dispatch mode, torch.func or torch.jit.trace."""
    return (
        torch.compiler.is_compiling()
        or (torch._C._len_torch_dispatch_stack() > 0 and recording.current() is None)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def in_forward_mode() -> bool:
    """Dual tensors must reach autograd, which refuses them; a direct call would drop tangents."""
    return forward_ad._current_level >= 0


def positions_of(kind: type, call_type: type) -> tuple[int, ...]:
    """The fields that hold a `kind`, or may."""
    hints = get_type_hints(call_type).values()
    return tuple(at for at, hint in enumerate(hints) if hint in (kind, kind | None))


def register(
    name: str,
    call_type: Any,
    out_type: Any,
    *,
    run: Callable[[Any, str | None], Any],
    allocate: Callable[[Any], Any],
    mutates: tuple[str, ...],
    autograd: tuple[Callable[..., None], Callable[..., Any]] | None,
) -> Callable[..., Any]:
    """Defines `torch.ops.samebits.<name>(*call, backend)`, which returns the outputs' fields.

    torch.compile would compile again for each value of a float argument. So a twin op,
    `<name>_dynamic`, takes the floats as CPU tensors. The function returned calls the right one.
    """
    if hasattr(torch.ops.samebits, name):  # torch would replace it, under the first one's callers
        raise ValueError(f"an op named samebits::{name} is already registered")
    types = {field: _schema_type(hint) for field, hint in get_type_hints(call_type).items()}
    for at, field in enumerate(mutates):
        types[field] = types[field].replace("Tensor", f"Tensor(a{at}!)")
    floats, outputs = positions_of(float, call_type), len(out_type._fields)

    def returned(out: Any) -> Any:
        return tuple(out) if outputs > 1 else out[0]

    def real(*arguments: Any) -> Any:
        *fields, backend = _converted(arguments, floats, float)
        return returned(run(call_type(*fields), backend))

    def fake(*arguments: Any) -> Any:
        return returned(allocate(call_type(*arguments[:-1])))

    def define(name: str, types: dict[str, str], *tags: torch.Tag) -> Callable[..., Any]:
        fields = ", ".join(f"{kind} {field}" for field, kind in types.items())
        schema = f"({fields}, str? backend) -> ({', '.join(['Tensor'] * outputs)})"
        definition = torch.library.custom_op(
            f"samebits::{name}", real, mutates_args=mutates, schema=schema, tags=tags
        )
        definition.register_fake(fake)
        if autograd is not None:
            save, differentiate = autograd

            def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
                out = out_type(*output) if outputs > 1 else out_type(output)
                save(ctx, call_type(*inputs[:-1]), out, inputs[-1])

            definition.register_autograd(differentiate, setup_context=setup_context)
        return getattr(torch.ops.samebits, name).default

    static = define(name, types)
    if not floats:
        return static
    as_tensors = {
        x: kind.replace("float", "Tensor")
        for x, kind in types.items()
        if kind in ("float", "float?")
    }
    # A CUDA graph would replay the values that it captured.
    dynamic = define(f"{name}_dynamic", types | as_tensors, torch.Tag.cudagraph_unsafe)

    def call(*arguments: Any) -> Any:
        if any(_varies(arguments[at]) for at in floats):
            return dynamic(*_converted(arguments, floats, _as_tensor))
        return static(*arguments)

    return call


def _converted(
    arguments: tuple[Any, ...], positions: tuple[int, ...], convert: Callable[[Any], Any]
) -> list[Any]:
    return [
        convert(x) if at in positions and x is not None else x for at, x in enumerate(arguments)
    ]


def _varies(number: Any) -> bool:
    """A backward call has its forward's tensors in place of floats."""
    if number is None or isinstance(number, Tensor):
        return number is not None
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow, outside a compiler

    return not has_static_value(number)


def _as_tensor(number: Any) -> Tensor:
    """By a product, since `torch.tensor` and `torch.full` would fix the value."""
    if isinstance(number, Tensor):
        return number
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _schema_type(hint: Any) -> str:
    if NoneType in get_args(hint):
        return _schema_type(get_args(hint)[0]) + "?"
    return _SCHEMA_TYPES[hint]
