"""A cache as it is stored: a state dict, which is also what a pickle holds."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from samebits.linattn.calls import CACHE_FIELDS
from samebits.linattn.pools import Form

# Raise it when a pool's shape, type or meaning changes, and keep reading the earlier formats.
FORMAT = 1
_HEADER = ("format", *Form._fields, "slots", "backend")


def header(form: Form, slots: int, backend: str) -> dict[str, Any]:
    """A state dict's entries other than the pools."""
    return dict(zip(_HEADER, (FORMAT, *form, slots, backend), strict=True))


def split(state: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A state dict's header and its pools, if this release knows its format."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {type(state).__name__}")
    if state.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"state_dict has format {state['format']!r}, and this samebits-linattn reads format "
            f"{FORMAT}: upgrade it"
        )
    if missing := [name for name in _HEADER if name not in state]:
        raise ValueError(f"state_dict must come from StateCache.state_dict, but lacks {missing}")
    pools = {name: pool for name, pool in state.items() if name not in _HEADER}
    return {name: state[name] for name in _HEADER}, pools


def from_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Version 0.1.0 pickled a cache's attributes, and its pools end in a spare slot."""
    form = Form._make(attributes[name] for name in Form._fields)
    pools = attributes["_states"], attributes["_lengths"], *attributes["_held"]
    named = zip(CACHE_FIELDS, pools, strict=True)
    kept = {name: pool[:-1] for name, pool in named if pool is not None}
    return header(form, attributes["slots"], attributes["backend"]) | kept
