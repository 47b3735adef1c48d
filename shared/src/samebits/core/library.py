"""Registers a step with `torch.library`, and tells when a tracer needs to see it there."""

from collections.abc import Callable
from types import NoneType
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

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
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def in_forward_mode() -> bool:
    """Dual tensors must reach autograd, which refuses them; a direct call would drop tangents."""
    return forward_ad._current_level >= 0


def tensor_positions(call_type: type) -> tuple[int, ...]:
    hints = get_type_hints(call_type).values()
    return tuple(at for at, hint in enumerate(hints) if hint in (Tensor, Tensor | None))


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
    """Defines `torch.ops.samebits.<name>(*call, backend)`, which returns the outputs' fields."""
    types = {field: _schema_type(hint) for field, hint in get_type_hints(call_type).items()}
    for at, field in enumerate(mutates):
        types[field] = types[field].replace("Tensor", f"Tensor(a{at}!)")
    fields = [f"{kind} {field}" for field, kind in types.items()]
    outputs = len(out_type._fields)
    schema = f"({', '.join(fields)}, str? backend) -> ({', '.join(['Tensor'] * outputs)})"

    def returned(out: Any) -> Any:
        return tuple(out) if outputs > 1 else out[0]

    def real(*arguments: Any) -> Any:
        return returned(run(call_type(*arguments[:-1]), arguments[-1]))

    definition = torch.library.custom_op(
        f"samebits::{name}", real, mutates_args=mutates, schema=schema
    )
    definition.register_fake(lambda *arguments: returned(allocate(call_type(*arguments[:-1]))))
    if autograd is not None:
        save, differentiate = autograd

        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            out = out_type(*output) if outputs > 1 else out_type(output)
            save(ctx, call_type(*inputs[:-1]), out, inputs[-1])

        definition.register_autograd(differentiate, setup_context=setup_context)
    return getattr(torch.ops.samebits, name).default


def _schema_type(hint: Any) -> str:
    if NoneType in get_args(hint):
        return _schema_type(get_args(hint)[0]) + "?"
    return _SCHEMA_TYPES[hint]
