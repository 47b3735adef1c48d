"""Bad arguments raise an error that names them."""

import math

import pytest
import torch

from samebits.norm import add_rms_norm, gated_rms_norm, layer_norm, rms_norm

X, WEIGHT = torch.ones(2, 8), torch.ones(8)


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (TypeError, "x must have dtype", lambda: rms_norm(X.long())),
        (ValueError, r"x must be \[..., H\]", lambda: rms_norm(X[0, 0])),
        (ValueError, "H at least 1", lambda: rms_norm(X[:, :0])),
        (ValueError, r"weight must have shape \[8\]", lambda: rms_norm(X, X)),
        (TypeError, "weight must be a tensor", lambda: layer_norm(X, (8,))),
        (ValueError, r"bias must have shape \[8\]", lambda: layer_norm(X, WEIGHT, WEIGHT[:1])),
        (ValueError, "eps must be between", lambda: rms_norm(X, eps=-1e-6)),
        (ValueError, "eps must be between", lambda: rms_norm(X, eps=math.nan)),
        (TypeError, "eps must be a number", lambda: rms_norm(X, eps=None)),
        (ValueError, "weight_offset must be 0 without", lambda: rms_norm(X, weight_offset=1)),
        (ValueError, "rounding must be", lambda: rms_norm(X, rounding="llama")),
        (ValueError, "weight_dtype must be", lambda: rms_norm(X, weight_dtype=torch.int8)),
        (ValueError, "out_dtype must be", lambda: rms_norm(X, out_dtype=torch.float64)),
        (TypeError, "residual must be a tensor", lambda: add_rms_norm(X, None)),
        (ValueError, "residual must have the shape of x", lambda: add_rms_norm(X, X[:1])),
        (TypeError, "residual must have the dtype of x", lambda: add_rms_norm(X, X.half())),
        (ValueError, "gate must have the shape of x", lambda: gated_rms_norm(X, WEIGHT)),
        (ValueError, "activation must be", lambda: gated_rms_norm(X, X, activation="gelu")),
        (TypeError, "out must be a tensor", lambda: rms_norm(X, out=(X + 1, X + 2))),
        (ValueError, "a tuple of 2, got one of 1", lambda: add_rms_norm(X, X, out=(X + 1,))),
        (TypeError, r"out\[1\] must have", lambda: add_rms_norm(X, X, out=(X + 1, X.half()))),
        (ValueError, "that residual spans", lambda: add_rms_norm(X + 1, X, out=(X + 2, X))),
    ],
)
def test_the_error_names_the_argument(kind, message, call):
    with pytest.raises(kind, match=message):
        call()
