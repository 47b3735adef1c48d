"""Tells a hook that wraps a function from code that took its place, without running either."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from torch import nn

# The search is breadth first, and a stack of hooks is a few steps deep.
_MAX_CALLABLES = 500


def may_call(caller: object, target: object) -> bool:
    """Whether `caller` is `target`, or its code refers to it, directly or through other callables.

    `functools.wraps` alone isn't such a reference: a substitute may borrow a name too.
    """
    queue, seen = deque([caller]), {id(caller): caller}
    for _ in range(_MAX_CALLABLES):
        if id(target) in seen or not queue:
            break
        for value in _referents(queue.popleft()):
            if callable(value) and id(value) not in seen:
                seen[id(value)] = value
                queue.append(value)
    return id(target) in seen


def _referents(function: Any, bound: tuple[object, ...] = ()) -> Iterable[object]:
    """What a callable's code can get at by name, given the arguments that are bound to it."""
    if isinstance(function, partial):
        bound = (*bound, *function.args, *function.keywords.values())
        return [function.func, *_referents(function.func, bound)]
    if isinstance(function, MethodType):
        bound = (*bound, function.__self__)
        return [function.__func__, *_referents(function.__func__, bound)]
    if isinstance(function, FunctionType):
        names = set(_names(function.__code__))
        values = [*bound, function.__defaults__, function.__kwdefaults__]
        values += [function.__globals__[name] for name in names & function.__globals__.keys()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                values.append(cell.cell_contents)
        return _with_members(values, names)
    if isinstance(function, staticmethod | classmethod):
        return [function.__func__]
    if isinstance(function, nn.Module | type) or not callable(function):
        return []
    call = type(function).__call__
    if isinstance(call, FunctionType):
        return _referents(call, (*bound, function))
    return [getattr(function, "__wrapped__", None)]  # written in C, as `functools.cache` is


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):  # for `getattr`
            yield constant


def _with_members(values: list[object], names: set[str]) -> Iterable[object]:
    """The values, and three levels of their items and of their attributes of these names."""
    found = {id(value): value for value in values}
    for _ in range(3):
        members = {id(each): each for value in values for each in _members(value, names)}
        values = [each for key, each in members.items() if key not in found]
        found |= members
    return found.values()


def _members(value: Any, names: set[str]) -> Iterator[object]:
    if issubclass(type(value), dict):
        yield from list(dict.values(value))
    elif issubclass(type(value), list | tuple):
        yield from value
    with suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")  # leaves a lazy module unloaded
        yield from (attributes[name] for name in names & attributes.keys())
    for cls in type(value).__mro__:
        for member in (vars(cls)[name] for name in names & vars(cls).keys()):
            if isinstance(member, FunctionType):
                yield MethodType(member, value)
            elif isinstance(member, MemberDescriptorType):  # one of its `__slots__`
                with suppress(AttributeError):
                    yield member.__get__(value)
