"""Says what a patch is to replace."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch


class PatchError(RuntimeError):
    """A patch found nothing to replace, or code that it doesn't know. It changed nothing."""


class Site(NamedTuple):
    """`owner.attribute(...)` is to run `function(owner, ..., **options)`.

    If the owner is a Python module or a class, the function is given neither it nor an instance.
    """

    name: str  # as the handle shows it
    owner: Any
    attribute: str
    function: Callable[..., Any]  # importable, so that a patched model can be pickled
    options: Mapping[str, Any]
    # The function only passes a call on, so it may go around other code that is in the method's
    # place. It then gets that code as the keyword `inner`.
    wraps: bool = False


class Wrapper:
    """As a site's function, it goes around the method, and around any other patch of it.

    A method has one wrapper, which later patches share. A model's copy gets a copy of it.
    """

    def __call__(self, run: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)

    def attach(self) -> None:
        """Runs when the first handle takes it."""

    def detach(self) -> None:
        """Runs when the last handle is undone."""


def record_name(attribute: str) -> str:
    """Where an owner notes its replacement, which a later hook may hide."""
    return f"_samebits_{attribute}"


def function_site(
    module: str, path: str, function: Callable[..., Any], *, declared_by: str | None = None
) -> Site:
    """A site for a module's function or `Class.method`, which must have `function`'s parameters.

    `declared_by` is the path of the method that names them, as `forward` does for `apply`.
    """
    name, source = f"{module}.{path}", importlib.import_module(module)
    parent, _, attribute = path.rpartition(".")
    try:
        site = Site(name, getattr(source, parent) if parent else source, attribute, function, {})
        if record_name(attribute) in vars(site.owner):  # checked when it was first patched
            return site
        attrgetter(path)(source)
        theirs = _parameters(attrgetter(declared_by or path)(source))
    except AttributeError:
        raise PatchError(f"{module} has an unknown layout: it has no {path}") from None
    if theirs != _parameters(function):
        raise PatchError(
            f"{name} has an unknown layout: its parameters are {theirs}, and this patch was "
            f"written for {_parameters(function)}"
        )
    return site


def _parameters(function: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in ("self", "ctx")]


def modules_of(model: Any) -> list[tuple[str, torch.nn.Module]]:
    """Each module of a model, with the prefix of its attributes' names."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return [(f"{path}." if path else "", module) for path, module in model.named_modules()]
