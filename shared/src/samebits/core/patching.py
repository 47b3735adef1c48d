"""Puts samebits' operators into a framework's objects, and takes them out again.

An integration lists `Site`s and calls `install`. In a model, a replacement is an attribute of one
module, so classes, parameters and other models stay as they are.
"""

import ast
import hashlib
import importlib
import inspect
import sys
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from operator import attrgetter
from types import MethodType, ModuleType
from typing import Any, NamedTuple, Self

import torch

__all__ = ["Patch", "PatchError"]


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


class Patch:
    """What a `patch` function returns. As a context manager, it undoes the patch on exit."""

    def __init__(self, replacements: Mapping[str, "_Replacement"]) -> None:
        self._replacements = dict(replacements)

    @property
    def replaced(self) -> tuple[str, ...]:
        """The names of the replacements that are in force."""
        return tuple(name for name, each in self._replacements.items() if each.active)

    @property
    def calls(self) -> dict[str, int]:
        """How often each replacement has run. Compiled code and replayed graphs don't count."""
        return {name: each.calls for name, each in self._replacements.items()}

    def undo(self) -> None:
        """Brings back the framework's own code. A second call does nothing."""
        for each in self._replacements.values():
            if each.active:
                each.remove()
                each.active = False
                delattr(each.owner, _record(each.attribute))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Patch({len(self.replaced)} replaced, {sum(self.calls.values())} calls)"


class _Replacement(ABC):
    """An object and not a closure, so that a model's deep copy gets one that is bound to it."""

    def __init__(self, site: Site) -> None:
        self.owner, self.attribute = site.owner, site.attribute
        self.function, self.options = site.function, dict(site.options)
        self.calls, self.active = 0, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.active:  # a hook or a closure still holds it
            return self.__wrapped__(*args, **kwargs)
        if not torch.compiler.is_compiling():  # a count that a graph reads would recompile it
            self.calls += 1
        owner = (self.owner,) if isinstance(self, _Method) else ()
        return self.function(*owner, *args, **kwargs, **self.options)

    @property
    @abstractmethod
    def __wrapped__(self) -> Any:
        """The framework's own code. `inspect.signature` follows this name."""

    @abstractmethod
    def place(self) -> None: ...

    @abstractmethod
    def remove(self) -> None: ...


class _Method(_Replacement):
    """One object's method."""

    # accelerate wraps a module's forward, and looks the inner one up under this name at each call.
    _INSIDE_ACCELERATE = "_old_forward"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        present = vars(self.owner).get(self._slot())
        undone = isinstance(present, _Replacement)
        if not (present is None or undone or present == self.__wrapped__):
            raise PatchError(
                f"{site.name} is already wrapped or replaced by other code, which a patch would "
                "bypass: patch first, and add hooks, offloading or caching afterwards"
            )

    @property
    def __wrapped__(self) -> Any:
        return MethodType(getattr(type(self.owner), self.attribute), self.owner)

    def place(self) -> None:
        vars(self.owner)[self._slot()] = self

    def remove(self) -> None:
        attributes = vars(self.owner)
        if attributes.get(self.attribute) is self:
            del attributes[self.attribute]
        elif attributes.get(self._INSIDE_ACCELERATE) is self:
            attributes[self._INSIDE_ACCELERATE] = self.__wrapped__

    def _slot(self) -> str:
        hooked = {"_hf_hook", self._INSIDE_ACCELERATE} <= vars(self.owner).keys()
        return self._INSIDE_ACCELERATE if hooked and self.attribute == "forward" else self.attribute


class _Function(_Replacement):
    """A function of a Python module or a class, under every name that a module imported it by."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.original = getattr(self.owner, self.attribute)
        self.inherited = self.attribute not in vars(self.owner)

    @property
    def __wrapped__(self) -> Any:
        return self.original

    def place(self) -> None:
        setattr(self.owner, self.attribute, self)
        _rebind_imports(self.original, self)

    def remove(self) -> None:
        if vars(self.owner).get(self.attribute) is self:
            setattr(self.owner, self.attribute, self.original)
            if self.inherited:
                delattr(self.owner, self.attribute)
        _rebind_imports(self, self.original)


def _rebind_imports(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # leaves a lazy module unloaded
            names.update({name: new for name, value in list(names.items()) if value is old})


def install(sites: Iterable[Site], *, wanted: str) -> Patch:
    """Installs all the sites, or raises and installs none. `wanted` says what was searched for."""
    planned = {site.name: _replacement(site) for site in sites}
    if not planned:
        raise PatchError(f"nothing to replace: found no {wanted}")
    for each in planned.values():
        if not each.active:
            each.place()
            each.active = True
            setattr(each.owner, _record(each.attribute), each)
    return Patch(planned)


def _replacement(site: Site) -> _Replacement:
    present = vars(site.owner).get(_record(site.attribute))
    if present is None:
        return _Function(site) if isinstance(site.owner, ModuleType | type) else _Method(site)
    if (present.function, present.options) != (site.function, site.options):
        raise PatchError(
            f"{site.name} is already patched, with {present.options}; undo that patch first"
        )
    return present


def _record(attribute: str) -> str:
    """Where an owner notes a replacement in force, which a later hook may hide."""
    return f"_samebits_{attribute}"


def function_site(
    module: str, path: str, function: Callable[..., Any], *, declared_by: str | None = None
) -> Site:
    """A site for a module's function or `Class.method`, which must have `function`'s parameters.

    `declared_by` is the path of the method that names them, as `forward` does for `apply`.
    """
    name, source = f"{module}.{path}", importlib.import_module(module)
    try:
        attrgetter(path)(source)
        theirs = _parameters(attrgetter(declared_by or path)(source))
    except AttributeError:
        raise PatchError(f"{module} has an unknown layout: it has no {path}") from None
    if theirs != _parameters(function):
        raise PatchError(
            f"{name} has an unknown layout: its parameters are {theirs}, and this patch was "
            f"written for {_parameters(function)}"
        )
    parent, _, attribute = path.rpartition(".")
    return Site(name, getattr(source, parent) if parent else source, attribute, function, {})


def _parameters(function: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in ("self", "ctx")]


def modules_of(model: Any) -> list[tuple[str, torch.nn.Module]]:
    """Each module of a model, with the prefix of its attributes' names."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return [(f"{path}." if path else "", module) for path, module in model.named_modules()]


def known_digest(name: str, cls: type, method: str, known: Collection[str]) -> str:
    """The digest of a class's method, which must be one that the replacement was written for."""
    found = digest(getattr(cls, method, None))
    if found not in known:
        raise PatchError(
            f"{name} has an unknown layout: {cls.__module__}.{cls.__name__}.{method} ({found}) "
            "isn't code that this patch was written for, so replacing it could change the model"
        )
    return found


@cache
def digest(function: Any) -> str:
    """A hash of a function's source, less its decorators, annotations, docstring and comments."""
    try:
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError, TypeError, ValueError):
        return "no source"
    if not isinstance(tree, ast.FunctionDef):
        return "no source"
    for node in ast.walk(tree.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    body = tree.body if ast.get_docstring(tree) is None else tree.body[1:]
    text = "\n".join(ast.unparse(node) for node in (tree.args, *body))
    return hashlib.sha256(text.encode()).hexdigest()[:12]
