"""Checks that a sample's results don't depend on the batch around it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from samebits.core.testing.bits import assert_same_bits, named_tensors
from samebits.core.testing.inputs import normal


def assert_batch_invariant(fn: Callable[..., Any], *inputs: Any, dim: int = 0) -> None:
    """Raise an AssertionError unless each sample gets the same bits in other batches.

    It runs the batch again, samples alone, halves, the reverse order and a doubled batch, and
    compares the outputs, and the gradients of those inputs that require one.

    Args:
        fn: returns tensors, or containers of them, with the batch along `dim`.
        inputs: tensors are cut along `dim`; anything else is passed as it is. Bind tensors that the
            samples share, such as weights, into `fn`.
    """
    sizes = {value.shape[dim] for value in inputs if isinstance(value, Tensor)}
    if len(sizes) != 1 or min(sizes) < 2:
        raise ValueError(
            f"inputs must be tensors with one batch size, at least 2, along dim {dim}; "
            f"got sizes {sorted(sizes)}"
        )
    size = sizes.pop()
    upstream: dict[str, Tensor] = {}  # for the whole batch, which runs first

    def take(tensor: Tensor, samples: list[int]) -> Tensor:
        return tensor.detach().index_select(dim, torch.tensor(samples, device=tensor.device))

    def run(samples: list[int]) -> dict[str, Tensor]:
        batch = [
            take(x, samples).requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
            for x in inputs
        ]
        outputs = named_tensors(fn(*batch), "output")
        for seed, (name, output) in enumerate(outputs.items()):
            if not -output.ndim <= dim < output.ndim or output.shape[dim] != len(samples):
                raise ValueError(f"fn's {name} {list(output.shape)} has no batch along dim {dim}")
            if output.requires_grad and name not in upstream:
                upstream[name] = normal(output.shape, seed).to(output)
        leaves = {
            f"gradient of input {at}": x
            for at, x in enumerate(batch)
            if isinstance(x, Tensor) and x.requires_grad
        }
        if not (leaves and upstream):
            return outputs
        grads = torch.autograd.grad(
            [outputs[name] for name in upstream],
            list(leaves.values()),
            [take(grad, samples) for grad in upstream.values()],
            materialize_grads=True,
        )
        return outputs | dict(zip(leaves, grads, strict=True))

    whole = run(list(range(size)))
    for label, samples in _regroupings(size):
        expected = {name: take(tensor, samples) for name, tensor in whole.items()}
        assert_same_bits(run(samples), expected, label=f"{label}, against the batch of {size}")


def _regroupings(size: int) -> Iterator[tuple[str, list[int]]]:
    everyone = list(range(size))
    yield "the same batch again", everyone
    for sample in sorted({0, size // 2, size - 1}):
        yield f"sample {sample} alone", [sample]
    if size > 3:
        yield f"samples 0 to {size // 2 - 1}", everyone[: size // 2]
        yield f"samples {size // 2} to {size - 1}", everyone[size // 2 :]
    yield "the batch reversed", everyone[::-1]
    yield "the batch doubled", everyone * 2
