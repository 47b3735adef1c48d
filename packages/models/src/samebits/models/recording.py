"""Records a checksum of every module's inputs and outputs for each token."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Key(NamedTuple):
    """One tensor of one call of a module."""

    module: str
    call: int
    is_output: bool
    argument: str


# In the order in which the modules finish, so that a module comes before those around it.
Checksums = dict[Key, Tensor]  # each `[B, T]`, on the CPU


class Recorder:
    """`one_token` runs the model on a batch of one token, to show which dimensions count tokens."""

    def __init__(self, model: nn.Module, one_token: Callable[[], object]) -> None:
        self.model = model
        self.shapes: dict[Key, torch.Size] = {}
        self._run(one_token, lambda key, x: self.shapes.__setitem__(key, x.shape))

    def record(self, run: Callable[[], Any], rows: int, length: int) -> tuple[Any, Checksums]:
        found: Checksums = {}

        def note(key: Key, x: Tensor) -> None:
            tokens = _by_token(x, self.shapes.get(key), rows, length)
            if tokens is not None:
                found[key] = _checksum(tokens)

        result = self._run(run, note)
        return result, {key: x.cpu() for key, x in found.items()}

    def _run(self, run: Callable[[], Any], note: Callable[[Key, Tensor], None]) -> Any:
        calls: Counter[str] = Counter()
        names = {module: name for name, module in self.model.named_modules()}

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            name = names[module]
            calls[name] += 1
            given = dict(enumerate(args)) | {x: y for x, y in kwargs.items() if "mask" not in x}
            for argument, x in _tensors(given):
                note(Key(name, calls[name], False, argument), x)

        def after(module: nn.Module, args: Any, output: Any) -> None:
            name = names[module]
            for argument, x in _tensors({"result": output}):
                note(Key(name, calls[name], True, argument), x)

        with ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
            return run()


def _tensors(values: dict[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in values.items():
        tensors = [x for x in tree_leaves(value) if isinstance(x, Tensor)]
        yield from ((f"{name}.{at}", x) for at, x in enumerate(tensors))


def _by_token(x: Tensor, unit: torch.Size | None, rows: int, length: int) -> Tensor | None:
    """As `[B, T, values]`, if its shape for one token is `unit`. None if it isn't by token."""
    if unit is None or x.ndim != len(unit) or 0 in unit:
        return None
    grown = [at for at in range(x.ndim) if x.shape[at] != unit[at]]
    factors = [x.shape[at] / unit[at] for at in grown]
    if factors not in ([rows, length], [rows * length], [length], [] if length == 1 else None):
        return None
    x = x.movedim(grown, list(range(len(grown))))
    return x.reshape(-1, length, unit.numel()).expand(rows, -1, -1)


def _checksum(tokens: Tensor) -> Tensor:
    bits = tokens.contiguous().view(_INTEGERS[tokens.element_size()])
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(1 << 62, tokens.shape[-1:], generator=generator) | 1
    pieces = bits.flatten(0, 1).split(max(1, (1 << 24) // bits.shape[-1]))  # logits are large
    sums = [(x * weights.to(x.device)).sum(1) for x in pieces]
    return torch.cat(sums).view(tokens.shape[:2])
