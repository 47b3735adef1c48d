"""Bad input gets an error that names the argument and the cause."""

import math

import pytest
import torch

from samebits.moe import combine, dispatch, route

LOGITS, X, IDS = torch.zeros(3, 8), torch.zeros(3, 4), torch.zeros(3, 2, dtype=torch.int64)
ROWS, WEIGHTS, ORDER = torch.zeros(6, 4), torch.zeros(3, 2), torch.arange(6).view(3, 2).int()
GOOD = {
    route: {"logits": LOGITS, "k": 2},
    dispatch: {"x": X, "experts": IDS, "num_experts": 8},
    combine: {"rows": ROWS, "weights": WEIGHTS, "order": ORDER},
}


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        (route, {"logits": IDS}, TypeError, "logits must have dtype .* got torch.int64"),
        (route, {"logits": torch.zeros(1, 1025)}, ValueError, "logits must .* E from 1 to 1024"),
        (route, {"logits": LOGITS[0, 0]}, ValueError, r"logits must be \[\.\.\., E\]"),
        (route, {"k": 9}, ValueError, "k must be between 1 and 8, got 9"),
        (route, {"k": 0}, ValueError, "k must be between 1 and 8, got 0"),
        (route, {"k": 2.0}, TypeError, "k must be an integer"),
        (route, {"logits": torch.zeros(64), "k": 33}, ValueError, "k must be between 1 and 32"),
        (route, {"scoring": "tanh"}, ValueError, "scoring must be 'softmax' or 'sigmoid'"),
        (route, {"scale": math.nan}, ValueError, "scale must be between"),
        (route, {"bias": torch.zeros(7)}, ValueError, r"bias must have shape \[8\], got \[7\]"),
        (route, {"groups": 3, "top_groups": 1}, ValueError, "groups must divide the 8 experts"),
        (route, {"groups": 4}, ValueError, "top_groups must say how many of the 4 groups"),
        (route, {"top_groups": 2}, ValueError, "top_groups must be between 1 and 1"),
        (route, {"groups": 4, "top_groups": 1, "k": 3}, ValueError, "k must be at most the 2"),
        (route, {"groups": 8, "top_groups": 4}, ValueError, "group_score='top2' needs two"),
        (route, {"group_score": "sum"}, ValueError, "group_score must be 'top2' or 'max'"),
        (route, {"experts": WEIGHTS}, TypeError, "experts must have dtype"),
        (route, {"experts": IDS[:, :1]}, ValueError, r"experts must have shape \[3, 2\]"),
        (route, {"out_dtype": torch.float16}, ValueError, "out_dtype must be torch.float32, got"),
        (route, {"out": (WEIGHTS,)}, ValueError, "out must be a tensor or a tuple of 2"),
        (route, {"out": (WEIGHTS, ORDER)}, TypeError, r"out\[1\] must have dtype torch.int64"),
        (dispatch, {"x": X[:, :0]}, ValueError, "x must .* H at least 1"),
        (dispatch, {"experts": IDS.bool()}, TypeError, "experts must have dtype .* torch.bool"),
        (dispatch, {"experts": IDS[:2]}, ValueError, r"experts must have shape \[3, 2\]"),
        (dispatch, {"experts": IDS.repeat(1, 17)}, ValueError, "experts must .* k from 1 to 32"),
        (dispatch, {"experts": IDS[:1].expand(2**30, 2)}, ValueError, "experts must have at most"),
        (dispatch, {"num_experts": 0}, ValueError, "num_experts must be between 1 and 1024"),
        (combine, {"rows": ROWS[:5]}, ValueError, r"rows must be \[6, H\]"),
        (combine, {"weights": None}, TypeError, "weights must be a tensor, got NoneType"),
        (combine, {"weights": WEIGHTS.T}, ValueError, r"weights must have the shape of order"),
        (combine, {"order": IDS}, TypeError, "order must have dtype torch.int32"),
        (combine, {"order": ORDER + 1}, ValueError, "order must name each row once"),
        (combine, {"order": ORDER // 2}, ValueError, "order must name each row once"),
    ],
)
def test_bad_arguments(function, changes, error, message):
    function(**GOOD[function])
    with pytest.raises(error, match=f"^{message}"):
        function(**GOOD[function] | changes)


def test_meta_tensors_give_shapes():
    weights, experts = route(LOGITS.to("meta"), 2)
    rows, offsets, order = dispatch(X.to("meta"), experts, 8)
    assert (rows.shape, offsets.shape) == ((6, 4), (9,))
    assert combine(rows, weights, order).shape == X.shape
