"""Gives an attention module our processor, where its own is the one that ours was written for."""

import hashlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch import nn

from samebits.core.patching import PatchError, digest
from samebits.models.diffusers.families import Family
from samebits.models.parts.part import Part


def is_attention(module: nn.Module) -> bool:
    return hasattr(module, "set_processor")


def attention_part(module: nn.Module, family: Family) -> Part | None:
    if not is_attention(module) or why_left(module, family) is not None:
        return None
    return Part(_attention, {"attend": family.attend, "processor": family.processor})


def why_left(attn: Any, family: Family) -> str | None:
    """Why an attention module can't take ours, or None if it can."""
    if (other := _other_choice(attn, family.processor)) is not None:
        return f"keeps its own attention, since it has {other}"
    if (found := _source_digest(attn)) != family.source:
        return f"keeps its own attention, whose code ({found}) this patch wasn't written for"
    return None


def _source_digest(attn: Any) -> str:
    """Of the module's forward, its processor's call, and the helpers that this calls."""
    functions = [type(attn).forward, *_with_helpers(type(attn.processor).__call__)]
    return hashlib.sha256(" ".join(map(digest, functions)).encode()).hexdigest()[:12]


def _with_helpers(function: Any) -> Iterator[Any]:
    yield function
    for name in function.__code__.co_names if isinstance(function, FunctionType) else ():
        helper = function.__globals__.get(name)
        if isinstance(helper, FunctionType) and name != "dispatch_attention_fn":
            yield from _with_helpers(helper)


def _other_choice(attn: Any, processor: str) -> str | None:
    """The processor or backend that the user has chosen, if it isn't the default."""
    if type(attn.processor).__name__ != processor:
        return f"the processor {type(attn.processor).__name__}"
    # A processor without the attribute calls PyTorch directly.
    backend = getattr(attn.processor, "_attention_backend", "native")
    backend = _AttentionBackendRegistry._active_backend if backend is None else backend
    return None if backend == "native" else f"the backend {getattr(backend, 'value', backend)!r}"


def _attention(
    attn: Any,
    *args: Any,
    dtype: torch.dtype | None,
    attend: Callable[..., Any],
    processor: str,
    **kwargs: Any,
) -> Any:
    if (other := _other_choice(attn, processor)) is not None:
        raise PatchError(
            f"a patched model's attention was given {other}, which the patch would bypass: undo "
            "the patch first"
        )
    return attend(attn, *args, **kwargs)
