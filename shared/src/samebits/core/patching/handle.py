"""Installs sites, and gives the handle that undoes them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from threading import RLock
from types import ModuleType
from typing import Any, NamedTuple, Self

from samebits.core.patching.replacements import Function, Method, Replacement, already_replaced
from samebits.core.patching.sites import PatchError, Site, Wrapper, record_name

_LOCK = RLock()


def own_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As a site's function, it leaves the forward as it is and opens it to `call_through`."""
    return type(module).forward(module, *args, **kwargs)


class _Hold(NamedTuple):
    """One handle's claim on a replacement, which other handles may share."""

    replacement: Replacement
    site: Site

    @property
    def replaces(self) -> bool:
        return self.site.function is not own_forward and not self.is_wrapper

    @property
    def is_wrapper(self) -> bool:
        return isinstance(self.site.function, Wrapper)

    def acquire(self) -> None:
        each = self.replacement
        each.attach()
        if self.replaces:
            each.function, each.options = self.site.function, dict(self.site.options)
            each.holders += 1
            each.active = True
        elif isinstance(self.site.function, Wrapper):
            each.wrappers += 1
            if each.wrapper is None:
                each.wrapper = self.site.function
                each.wrapper.attach()
        else:
            each.openers += 1

    def release(self, *, keep_copies: bool) -> None:
        each = self.replacement
        if self.replaces:
            each.holders = max(each.holders - 1, 0)  # a copied handle was never counted
        elif self.is_wrapper:
            each.wrappers = max(each.wrappers - 1, 0)
        else:
            each.openers = max(each.openers - 1, 0)
        if not (keep_copies and each.copied):
            each.detach_if_unheld()


class Patch:
    """What a `patch` function returns. As a context manager, it undoes the patch on exit.

    A replacement that several handles hold stays until the last is undone, in any order.
    """

    def __init__(self, replacements: Mapping[str, _Hold]) -> None:
        self._holds = dict(replacements)
        self._undone = False
        with _LOCK, ExitStack() as on_error:
            for hold in self._holds.values():
                hold.acquire()
                on_error.callback(hold.release, keep_copies=True)
            on_error.pop_all()

    @property
    def replaced(self) -> tuple[str, ...]:
        """The names of the replacements that this handle holds, less any that were overwritten."""
        held = {} if self._undone else self._listed()
        return tuple(name for name, each in held.items() if each.active and each.reachable())

    @property
    def calls(self) -> dict[str, int]:
        """How often each replacement has run. Compiled code and replayed graphs don't count."""
        return {name: each.calls for name, each in self._listed().items()}

    def undo(self) -> None:
        """Brings back the framework's code, where no other handle holds the replacement.

        A second call does nothing.
        """
        self._release(keep_copies=False)

    def _listed(self) -> dict[str, Replacement]:
        return {name: hold.replacement for name, hold in self._holds.items() if hold.replaces}

    def _release(self, *, keep_copies: bool) -> None:
        with _LOCK:
            if not self._undone:
                self._undone = True
                for hold in reversed(self._holds.values()):
                    hold.release(keep_copies=keep_copies)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        # A block leaves a model as it found it, and a patched model's copy was found patched.
        self._release(keep_copies=True)

    def __repr__(self) -> str:
        return f"Patch({len(self.replaced)} replaced, {sum(self.calls.values())} calls)"


def install(sites: Iterable[Site], *, wanted: str) -> Patch:
    """Installs all the sites, or raises and installs none. `wanted` says what was searched for.

    A site that is already installed is shared, and put back if other code has overwritten it.
    """
    sites = list(sites)
    if not sites:
        raise PatchError(f"nothing to replace: found no {wanted}")
    with _LOCK:
        found: dict[tuple[int, str], Replacement] = {}
        claims: dict[tuple[int, str], Site] = {}
        holds = []
        for site in sites:
            key = id(site.owner), site.attribute
            if key not in found:
                found[key] = _replacement(site)
            hold = _Hold(found[key], site)
            if hold.replaces:
                if not site.wraps and getattr(found[key], "inner", None) is not None:
                    raise already_replaced(site)
                _check_same(site, found[key] if found[key].active else claims.setdefault(key, site))
            holds.append(hold)
        return Patch(_by_name(holds))


def compose(*patches: Callable[[], Patch], kind: type[Patch] = Patch) -> Patch:
    """Calls each function, and returns one handle for all their patches.

    If one raises, the earlier ones are undone: `compose(partial(a, model), partial(b, model))`.
    The handle has the class `kind`.
    """
    with ExitStack() as parts:
        handles = [parts.enter_context(patch()) for patch in patches]
        return kind(_by_name(hold for handle in handles for hold in handle._holds.values()))


def _replacement(site: Site) -> Replacement:
    present: Replacement | None = vars(site.owner).get(record_name(site.attribute))
    if present is not None and present.owner is site.owner:  # a shallow copy has its source's
        return present
    return Function(site) if isinstance(site.owner, ModuleType | type) else Method(site)


def _check_same(site: Site, earlier: Site | Replacement) -> None:
    if (earlier.function, earlier.options) != (site.function, site.options):
        raise PatchError(
            f"{site.name} is already patched, with {earlier.options}; undo that patch first"
        )


def _by_name(holds: Iterable[_Hold]) -> dict[str, _Hold]:
    """Drops repeats, and numbers the namesakes that patches of two parts of a model have."""
    distinct = {(id(hold.replacement), hold.replaces, hold.is_wrapper): hold for hold in holds}
    named: dict[str, _Hold] = {}
    for hold in sorted(distinct.values(), key=lambda hold: not hold.replaces):
        name, number = hold.site.name, 1
        while name in named:
            number += 1
            name = f"{hold.site.name} ({number})"
        named[name] = hold
    return named
