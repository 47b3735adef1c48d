"""The objects that stand in the place of a framework's methods and functions."""

import pkgutil
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import torch

from samebits.core.patching.sites import PatchError, Site, Wrapper, record_name
from samebits.core.patching.wrappers import may_call

# The keyword by which `call_through` hands a function to a module's forward.
FUNCTION_KEYWORD = "samebits_function"
# accelerate wraps a module's forward, and looks the inner one up under this name at each call.
_INSIDE_ACCELERATE = "_old_forward"
# The `kernels` library notes here that a module's forward is a kernel from the Hub.
_HUB_KERNEL = "_kernel_repo"


class Replacement(ABC):
    """An object and not a closure, so that a model's deep copy gets one that is bound to it.

    It stays in place while any handle holds it. It runs its function only while it is `active`.
    """

    wrapper: Wrapper | None = None
    wrappers = 0  # handles that want the wrapper

    def __init__(self, site: Site) -> None:
        self.owner, self.attribute = site.owner, site.attribute
        self.function, self.options = site.function, dict(site.options)
        self.calls, self.active = 0, False
        self.holders = 0  # handles that want the function run
        self.openers = 0  # handles that only need `call_through` to work
        self.copied = False
        self.displaced: Any = None  # other code that was in this place, and that `remove` puts back
        self._take_names()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model's copy is patched as the model was, but the model's handles don't hold it."""
        vars(self).update({"displaced": None} | state, copied=True)
        self.holders = self.openers = self.wrappers = 0
        self._take_names()

    def _take_names(self) -> None:
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(self, name, getattr(self.__wrapped__, name, self.attribute))

    def _count(self) -> None:
        if not torch.compiler.is_compiling():  # a count that a graph reads would recompile it
            self.calls += 1

    def reachable(self) -> bool:
        """Whether a call of the owner's attribute gets here, maybe through hooks."""
        return may_call(getattr(self.owner, self.attribute, None), self)

    def attach(self) -> None:
        if not self.reachable():
            self.place()
        setattr(self.owner, record_name(self.attribute), self)

    def detach_if_unheld(self) -> None:
        self.active = self.active and self.holders > 0
        if self.wrapper is not None and not self.wrappers:
            wrapper, self.wrapper = self.wrapper, None
            wrapper.detach()
        record = record_name(self.attribute)
        is_held = self.holders or self.openers or self.wrappers
        if not is_held and vars(self.owner).get(record) is self:
            delattr(self.owner, record)
            self.remove()

    @property
    @abstractmethod
    def __wrapped__(self) -> Any:
        """The framework's own code. `inspect.signature` follows this name."""

    @abstractmethod
    def place(self) -> None: ...

    @abstractmethod
    def remove(self) -> None: ...


class Method(Replacement):
    """One object's method."""

    hub_kernel: object = None  # the `kernels` library's note on the forward that this displaced
    inner: Any = None  # other code that this goes around

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        if runs_own_code(self.owner, self.attribute):
            return
        if not site.wraps:
            raise already_replaced(site)
        self.inner = vars(self.owner)[_slot(self.owner, self.attribute)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if FUNCTION_KEYWORD in kwargs:
            return kwargs.pop(FUNCTION_KEYWORD)(self.owner, *args, **kwargs)
        if self.wrapper is not None:
            return self.wrapper(self._run, self.owner, *args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            if self.inner is not None:
                return self.inner(*args, **kwargs)
            return getattr(type(self.owner), self.attribute)(self.owner, *args, **kwargs)
        self._count()
        if self.inner is not None:
            kwargs["inner"] = self.inner
        return self.function(self.owner, *args, **kwargs, **self.options)

    @property
    def __wrapped__(self) -> Any:
        return MethodType(getattr(type(self.owner), self.attribute), self.owner)

    def reachable(self) -> bool:
        return self.attribute in vars(self.owner) and super().reachable()  # the search is slow

    def attach(self) -> None:
        super().attach()
        if self.attribute == "forward" and hasattr(type(self.owner), "kernel_layer_name"):
            vars(self.owner)["named_modules"] = partial(_named_modules, self)

    def place(self) -> None:
        attributes, slot = vars(self.owner), _slot(self.owner, self.attribute)
        present = attributes.get(slot)
        is_own = isinstance(present, Replacement) or present == self.__wrapped__
        self.displaced = None if is_own else present
        attributes[slot] = self
        if self.attribute == "forward":
            self.hub_kernel = attributes.pop(_HUB_KERNEL, None)

    def remove(self) -> None:
        attributes = vars(self.owner)
        if attributes.get(_INSIDE_ACCELERATE) is self:
            attributes[_INSIDE_ACCELERATE] = self.displaced or self.__wrapped__
        if attributes.get(self.attribute) is self:
            del attributes[self.attribute]
            if self.displaced is not None:
                attributes[self.attribute] = self.displaced
        if self.hub_kernel is not None:
            attributes[_HUB_KERNEL] = self.hub_kernel
        if self.attribute == "forward":
            attributes.pop("named_modules", None)

    def outlast_kernelize(self) -> None:
        present = vars(self.owner).get(self.attribute)
        if present is not self and (
            _is_the_frameworks(self.owner, self.attribute, present)
            or (isinstance(present, MethodType) and _is_kernelizing())
        ):
            self.place()


def patched_methods(owner: object) -> dict[str, Method]:
    """The owner's replacements that its calls reach, by the methods' names."""
    methods = {x.attribute: x for x in vars(owner).values() if isinstance(x, Method)}
    return {name: x for name, x in methods.items() if x.owner is owner and x.reachable()}


def already_replaced(site: Site) -> PatchError:
    return PatchError(
        f"{site.name} is already wrapped or replaced by other code, which a patch would "
        "bypass: patch first, and add hooks, offloading or caching afterwards"
    )


def runs_own_code(owner: object, attribute: str) -> bool:
    """Whether a method is its class's, apart from accelerate's hook, a Hub kernel or a patch."""
    return _is_the_frameworks(owner, attribute, vars(owner).get(_slot(owner, attribute)))


def _is_the_frameworks(owner: object, attribute: str, present: object) -> bool:
    if isinstance(present, MethodType):
        is_kernel = attribute == "forward" and _HUB_KERNEL in vars(owner)
        return is_kernel or present == MethodType(getattr(type(owner), attribute), owner)
    return present is None or isinstance(present, Replacement)


def _is_kernelizing() -> bool:
    """Older versions of the `kernels` library leave no note on a module, so ask who is calling."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("kernels.") for name in callers)


def _slot(owner: object, attribute: str) -> str:
    """The name under which a replacement goes: inside accelerate's hook, if there is one."""
    attributes = vars(owner)
    hooked = (
        attribute == "forward"
        and {"_hf_hook", _INSIDE_ACCELERATE, "forward"} <= attributes.keys()
        and may_call(attributes["forward"], attributes[_INSIDE_ACCELERATE])
    )
    return _INSIDE_ACCELERATE if hooked else attribute


def _named_modules(forward: Method, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """A module's `named_modules`, which puts its replaced forward back after each visit.

    With `use_kernels`, transformers calls `kernelize` at every `train()` and `eval()`. That walks
    the model and resets forwards, and has no opt-out. A forward pre-hook would come too late:
    PyTorch looks the forward up before it runs the hooks.
    """
    for named in type(forward.owner).named_modules(forward.owner, *args, **kwargs):
        yield named
        if not torch.compiler.is_compiling():
            forward.outlast_kernelize()


class Function(Replacement):
    """A function of a Python module or a class, under every name that a module imported it by."""

    def __init__(self, site: Site) -> None:
        self.original = getattr(site.owner, site.attribute)
        super().__init__(site)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.active:  # a hook or a closure still holds it
            return self.original(*args, **kwargs)
        self._count()
        return self.function(*args, **kwargs, **self.options)

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as functions are: an object that keeps one stays fit to copy and pickle."""
        if isinstance(self.owner, ModuleType):
            return pkgutil.resolve_name, (f"{self.owner.__name__}:{self.attribute}",)
        return getattr, (self.owner, self.attribute)

    def __deepcopy__(self, memo: object) -> "Function":
        return self

    @property
    def __wrapped__(self) -> Any:
        return self.original

    def place(self) -> None:
        self.displaced = vars(self.owner).get(self.attribute)  # None if it is inherited
        setattr(self.owner, self.attribute, self)
        _rebind_imports(self.original, self)

    def remove(self) -> None:
        if vars(self.owner).get(self.attribute) is self:
            delattr(self.owner, self.attribute)
            if self.displaced is not None:
                setattr(self.owner, self.attribute, self.displaced)
            elif not hasattr(self.owner, self.attribute):
                setattr(self.owner, self.attribute, self.original)
        _rebind_imports(self, self.original)


def _rebind_imports(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # leaves a lazy module unloaded
            names.update({name: new for name, value in list(names.items()) if value is old})
