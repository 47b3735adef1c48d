"""Bad input gets an error that names the argument and the cause."""

import math

import pytest
import torch

from samebits.core.testing import assert_same_bits
from samebits.swiglu import packed_swiglu, silu, swiglu

X = torch.ones(2, 4, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("run", "inputs", "error", "message"),
    [
        (silu, [X.long()], TypeError, "x must have dtype .* got torch.int64"),
        (swiglu, [X.double(), X], TypeError, "gate must have dtype .* got torch.float64"),
        (swiglu, [X, None], TypeError, "up must be a tensor, got NoneType"),
        (swiglu, [X, X.half()], TypeError, "up must have the dtype of gate, .*bfloat16, got .*16"),
        (swiglu, [X, X[:1]], ValueError, r"up must have the shape of gate, \[2, 4\], got \[1"),
        (swiglu, [X, X.view(4, 2)], ValueError, "up must have the shape of gate"),
        (swiglu, [X, X.to("meta")], ValueError, "up must be on cpu .* got meta"),
        (packed_swiglu, [X[:, :3]], ValueError, r"gate_up .* even last size, got \[2, 3\]"),
        (packed_swiglu, [X[0, 0]], ValueError, r"gate_up must be \[\.\.\., 2D\]"),
    ],
)
def test_bad_tensors(run, inputs, error, message):
    with pytest.raises(error, match=message):
        run(*inputs)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("rounding", "twice", ValueError),
        ("rounding", None, ValueError),
        ("out_dtype", torch.float16, TypeError),
        ("out_dtype", torch.float64, TypeError),
        ("out_dtype", "float32", TypeError),
        ("alpha", 0.0, ValueError),
        ("alpha", math.nan, ValueError),
        ("alpha", True, TypeError),
        ("alpha", torch.tensor(1.0), TypeError),
        ("up_offset", math.inf, ValueError),
        ("up_offset", None, TypeError),
        ("limit", 0, ValueError),
        ("limit", -7.0, ValueError),
        ("limit", math.nan, ValueError),
        ("backend", "cpu", ValueError),
    ],
)
def test_bad_options(name, value, error):
    with pytest.raises(error, match=f"^{name} must"):
        swiglu(X, X, **{name: value})
    with pytest.raises(error, match=f"^{name} must"):
        packed_swiglu(X, **{name: value})


def test_integer_options_are_numbers():
    assert packed_swiglu(X * 50, alpha=5, up_offset=1, limit=7).unique().tolist() == [56.0]


def test_meta_tensors_give_shapes():
    result = packed_swiglu(X.to("meta"), out_dtype=torch.float32)
    assert (result.shape, result.dtype, result.is_meta) == ((2, 2), torch.float32, True)


def test_options_may_change_between_compiled_calls():
    """From the second value on, the compiler traces a float as a symbol."""
    gate_up = torch.linspace(-12, 12, 48).view(3, 16)
    compiled = torch.compile(packed_swiglu, fullgraph=True, backend="aot_eager")
    for alpha, limit in ((1.702, 7.0), (1.5, 5.0), (2.0, 3.0)):
        options = {"alpha": alpha, "limit": limit}
        assert_same_bits(compiled(gate_up, **options), packed_swiglu(gate_up, **options))
