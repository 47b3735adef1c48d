"""The smallest operator, x * x, for testing core. Its "kernels" are PyTorch."""

from pathlib import Path
from typing import NamedTuple

import torch

from samebits.core.dispatch import Operator
from samebits.core.op import Gradient, Op, Step
from samebits.core.suite import Benchmark, Bound, Case, Oracle, Suite, Traffic
from samebits.core.testing import normal

TOY = Operator("toy", contract=1)


class Product(NamedTuple):
    x: torch.Tensor
    other: torch.Tensor | None  # None: x again


class Result(NamedTuple):
    y: torch.Tensor


def allocate(call: Product) -> Result:
    return Result(call.x.new_empty(call.x.shape))


def rule(backward):
    return {"x": 2 * backward.run(Product(backward.call.x, backward.grads.y)).y}


STEP = Step("multiply", allocate)
_square = Op(TOY, "toy_square", STEP, Gradient(STEP, rule, saves=("x",)))


def square(x, backend=None):
    return _square(Product(x, None), backend).y


def eager(x):
    return x * x


BOUND = Bound("relative", 1e-7)
SUITE = Suite(
    TOY,
    [
        Case(
            "c",
            square,
            lambda: {"x": normal((4, 3), 0)},
            ("x",),
            ("x",),
            Oracle(eager, BOUND, BOUND),
        )
    ],
    [
        Benchmark(
            "tiny",
            square,
            lambda device: {"x": torch.randn(64, 8, device=device)},
            eager,
            Traffic(2048, 2048),
            Traffic(4096, 2048),
            ("x",),
            small=True,
        )
    ],
    golden=Path(__file__).with_name("golden.json"),
)
