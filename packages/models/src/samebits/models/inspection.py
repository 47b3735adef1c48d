"""Watches a model's weightless twin run, to see which module does what outside our operators."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from samebits.models.pointwise import ExactPointwise

# These move, select or round values, and compute nothing.
_EXACT_NAMES = """
    _to_copy _unsafe_view abs cat clamp clamp_max clamp_min clone constant_pad_nd copy embedding
    empty_like fill flip full_like gather index index_copy index_select masked_fill masked_scatter
    maximum minimum neg new_empty new_full new_ones new_zeros ones_like relu repeat
    repeat_interleave roll scatter stack tril triu where zero zeros_like
"""
_EXACT = frozenset(_EXACT_NAMES.split())
_LARGE = 1 << 20  # elements; an operation on more gives zeros, since only shapes matter


class Inspection(TorchDispatchMode):
    """After `run`, its attributes say what each of the modules did in its own forward."""

    def __init__(self, modules: Iterable[nn.Module], is_mask: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.is_mask = is_mask
        self.reads_mask: set[nn.Module] = set()
        self.ran: set[nn.Module] = set()
        self.pointwise: defaultdict[nn.Module, set[str]] = defaultdict(set)
        self.unpromised: defaultdict[nn.Module, set[str]] = defaultdict(set)
        self.random: set[nn.Module] = set()
        self.uses_own_parameter: set[nn.Module] = set()
        self.divides_float32: set[nn.Module] = set()  # by a number that is no power of two
        self.lookups: list[Tensor] = []  # the rows that each embedding was asked for
        self.stack: list[nn.Module] = []
        self._constants = WeakIdKeyDictionary()  # weights, and what follows from them alone
        for module in modules:
            # Not as hooks, since a patch takes another path around a child that has one.
            vars(module)["_call_impl"] = partial(self._call, module)
            self._constants.update((x, True) for x in module.parameters(recurse=False))

    def run(self, call: Callable[[], object]) -> None:
        """If it raises, `stack` ends with the module that did."""
        self.stack.clear()
        self.lookups = []
        with ExactPointwise(opaque=True), self:
            call()

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.ran.add(module)
        self.stack.append(module)
        result = module.forward(*args, **kwargs)
        self.stack.pop()
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        inputs = [x for x in tree_leaves(call) if isinstance(x, Tensor)]
        is_ours = func.namespace == "samebits"
        if is_ours or (not func.is_view and any(x.numel() > _LARGE for x in inputs)):
            shapes = tree_map_only(Tensor, lambda x: x.to("meta"), call)
            result = tree_map_only(Tensor, _zeros, func(*shapes[0], **shapes[1]))
        else:
            result = func(*call[0], **call[1])
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        is_constant = bool(inputs) and all(x in self._constants for x in inputs)
        if is_constant:
            self._constants.update((x, True) for x in outputs)
        if self.stack:
            self._note(func, args, inputs, outputs, is_constant)
        return result

    def _note(
        self, func: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor], is_constant: bool
    ) -> None:
        module, name = self.stack[-1], func.overloadpacket.__name__
        if any(map(self.is_mask, inputs)):
            self.reads_mask.add(module)
        if name == "embedding":
            self.lookups.append(args[1])
        if func is torch.ops.samebits.pointwise.default:
            self.pointwise[module].add(args[0])
            if _divides_float32(*args):
                self.divides_float32.add(module)
            if any(x in self._constants for x in inputs):
                self.uses_own_parameter.add(module)
        elif torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            self.random.add(module)
        elif func.namespace == "samebits" or func.is_view or is_constant:
            pass
        elif name.removesuffix("_") not in _EXACT and _has_floats(inputs) and _has_floats(outputs):
            self.unpromised[module].add(name.strip("_"))


def _divides_float32(name: str, x: Tensor, _: Any, number: float | None, *rest: Any) -> bool:
    is_division = name in ("div", "truediv") and x.dtype is torch.float32
    return is_division and number is not None and math.frexp(number)[0] != 0.5


def _has_floats(tensors: list[Tensor]) -> bool:
    return any(x.is_floating_point() for x in tensors)


def _zeros(like: Tensor) -> Tensor:
    if like.numel() > _LARGE:
        return torch.zeros((), dtype=like.dtype).expand(like.shape)
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).zero_()
