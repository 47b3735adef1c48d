"""A bad argument is named, with what came and what is accepted."""

import re

import pytest
import torch

from samebits.matmul import grouped_linear, linear

X, WEIGHT, OFFSETS = torch.ones(4, 8), torch.ones(2, 3, 8), torch.tensor([0, 1, 4])


@pytest.mark.parametrize(
    ("change", "kind", "text"),
    [
        ({"x": X.long()}, TypeError, "x must have dtype"),
        ({"x": X[0, 0]}, ValueError, "x must be [..., K], got a scalar"),
        ({"weight": WEIGHT[0].half()}, TypeError, "weight must have the dtype of x, torch.float32"),
        ({"weight": WEIGHT[0].T}, ValueError, "weight must be [N, 8], got [8, 3]"),
        ({"weight": WEIGHT}, ValueError, "weight must be [N, 8], got [2, 3, 8]"),
        ({"bias": torch.ones(1)}, ValueError, "bias must have shape [3], got [1]"),
        ({"bias": torch.ones(3).half()}, TypeError, "bias must have the dtype of x"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype must be None or torch.float32"),
        ({"backend": "cublas"}, ValueError, "backend must be"),
    ],
)
def test_linear(change, kind, text):
    with pytest.raises(kind, match=re.escape(text)):
        linear(**{"x": X, "weight": WEIGHT[0]} | change)


@pytest.mark.parametrize(
    ("change", "kind", "text"),
    [
        ({"x": X[None]}, ValueError, "x must be [M, K], got [1, 4, 8]"),
        ({"weight": WEIGHT.mT}, ValueError, "pass weight.mT if it is stored as [E, K, N]"),
        ({"weight": WEIGHT[:0]}, ValueError, "with E above 0"),
        ({"bias": torch.ones(3)}, ValueError, "bias must have shape [2, 3], got [3]"),
        ({"offsets": OFFSETS.float()}, TypeError, "offsets must have dtype torch.int32 or"),
        ({"offsets": OFFSETS[1:]}, ValueError, "offsets must be [3]: where each group starts"),
        ({"offsets": torch.tensor([0, 3, 1])}, ValueError, "got 3 and then 1 at index 2"),
        ({"offsets": torch.tensor([-1, 1, 4])}, ValueError, "start at 0 or later, got -1"),
        ({"offsets": torch.tensor([0, 1, 5])}, ValueError, "the token count, 4, got 5"),
    ],
)
def test_grouped_linear(change, kind, text):
    with pytest.raises(kind, match=re.escape(text)):
        grouped_linear(**{"x": X, "weight": WEIGHT, "offsets": OFFSETS} | change)


def test_autocast_leaves_the_errors_as_they_are():
    with torch.autocast("cpu"):
        with pytest.raises(TypeError, match="x must have dtype"):
            linear(X.double(), WEIGHT[0])
        with pytest.raises(TypeError, match="weight must be a tensor"):
            linear(X, None)
        assert linear(X.to("meta"), WEIGHT[0].to("meta")).shape == (4, 3)
