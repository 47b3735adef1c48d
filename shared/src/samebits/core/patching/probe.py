"""Recognises a module by what it computes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samebits.core.patching.stand_ins import Stub, isolated, stand_in

# Each trial's dtype, whether the module is training, and the error allowed, in epsilons.
_TRIALS = (
    (torch.float32, True, 16),
    (torch.float32, False, 16),
    (torch.bfloat16, True, 8),
    (torch.float16, False, 8),
)
_GRADIENT_TOLERANCE = 1e-3  # they only have to show a path that is cut or added


def computes(
    module: nn.Module,
    function: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    method: str = "forward",
    stubs: Mapping[str, tuple[int, ...]] | None = None,
    parameters: Mapping[str, tuple[int, ...]] | None = None,
    pointwise: bool = False,
) -> bool:
    """Whether `module.method(*inputs)` is `function(module, *inputs)`, but for rounding.

    Both run on stand-ins, so the module, its hooks and the random state are left alone. They must
    agree in results, gradients and what they give each stub, in training and evaluation, in three
    dtypes, and on rows of sizes from 2^-20 to 2^40, which show a clamp or an epsilon. A method that
    raises, draws a random number or changes its input matches nothing. Plain attributes are taken
    at their present values.

    Args:
        function: plain PyTorch.
        inputs: a shape for each float tensor, of 64 rows or more. Anything else is passed as it is.
        stubs: the children to put a `Stub` for, with the shape that each returns.
        parameters: the module's own that get random values, with their shapes.
        pointwise: hold each float32 result to its own size, and not to the largest in its row.
    """

    def observe(run: Callable[..., Any], dtype: torch.dtype, training: bool) -> list[list[Any]]:
        draws = _Draws(dtype)
        arguments = [draws.rows(x).clone() if isinstance(x, tuple) else x for x in inputs]
        children = {name: Stub(draws.rows(shape)) for name, shape in (stubs or {}).items()}
        weights = {name: draws.normal(shape) for name, shape in (parameters or {}).items()}
        result = run(stand_in(module, children | weights, training=training), *arguments)
        values = [*(result if isinstance(result, tuple) else [result]), *arguments]
        values += [x for stub in children.values() for x in (len(stub.arguments), *stub.arguments)]
        return [values, draws.gradients(values) if dtype is torch.float32 else []]

    with isolated():
        random_state = torch.get_rng_state()
        for dtype, training, epsilons in _TRIALS:
            try:
                theirs = observe(getattr(type(module), method), dtype, training)
                ours = observe(function, dtype, training)
            except Exception:  # whatever it is, it isn't this function of these inputs
                return False
            by_element = pointwise and dtype is torch.float32
            if not (
                _agree(theirs[0], ours[0], epsilons * torch.finfo(dtype).eps, by_element)
                and _agree(theirs[1], ours[1], _GRADIENT_TOLERANCE, by_element=False)
            ):
                return False
        return torch.equal(random_state, torch.get_rng_state())


class _Draws:
    """The random tensors of one run, which are the same in every run."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []

    def normal(self, shape: Sequence[int], scale: Tensor | float = 1.0) -> Tensor:
        self.leaves.append((self._noise(shape) * scale).to(self.dtype).requires_grad_())
        return self.leaves[-1]

    def rows(self, shape: Sequence[int]) -> Tensor:
        """Half the rows have everyday sizes, and the others span the dtype's useful range."""
        count = torch.Size(shape[:-1]).numel()
        least, most = (-6, 13) if self.dtype is torch.float16 else (-20, 40)
        spans = torch.linspace(-2, 5, count - count // 2), torch.linspace(least, most, count // 2)
        exponents = torch.cat(spans).float()[torch.randperm(count, generator=self.generator)]
        return self.normal(shape, exponents.exp2().view(*shape[:-1], 1))

    def gradients(self, values: list[Any]) -> list[Tensor]:
        """Of each value apart, since a large one would hide a small one in a sum."""
        found: list[Tensor] = []
        for x in values:
            if isinstance(x, Tensor) and x.requires_grad:
                found += torch.autograd.grad(
                    x, self.leaves, self._noise(x.shape), retain_graph=True, materialize_grads=True
                )
        return found

    def _noise(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), dtype=torch.float32, generator=self.generator)


def _agree(theirs: list[Any], ours: list[Any], tolerance: float, by_element: bool) -> bool:
    def close(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return type(a) is type(b) and a == b
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device) or a.is_meta:
            return False
        if not b.is_floating_point():
            return torch.equal(a, b)
        size = b.double().nan_to_num(0, 0, 0).abs()
        size = size if by_element else size.amax(-1, keepdim=True)
        underflow = 16 * max(torch.finfo(b.dtype).tiny, 1e-20)
        near = (a.double() - b.double()).abs() <= tolerance * size + underflow
        if b.dtype is torch.float16:  # another order of products may overflow on the way
            near |= ~a.isfinite()
        return bool((near | (a == b)).all())

    return len(theirs) == len(ours) and all(map(close, theirs, ours))
