"""Bad arguments raise an error that names them."""

import math

import pytest
import torch
from torch.distributed.tensor import DeviceMesh, DTensor

from samebits.norm import add_rms_norm, gated_rms_norm, layer_norm, rms_norm

X, WEIGHT = torch.ones(2, 8), torch.ones(8)


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (TypeError, "x must be a tensor", lambda: rms_norm([1.0])),
        (TypeError, "x must have dtype", lambda: rms_norm(X.long())),
        (ValueError, r"x must be \[..., H\]", lambda: rms_norm(X[0, 0])),
        (ValueError, "H at least 1", lambda: rms_norm(X[:, :0])),
        (ValueError, r"weight must be \[8\]", lambda: rms_norm(X, X)),
        (TypeError, "weight must be a tensor", lambda: layer_norm(X, (8,))),
        (ValueError, r"bias must be \[8\]", lambda: layer_norm(X, WEIGHT, WEIGHT[:1])),
        (ValueError, "eps must be between", lambda: rms_norm(X, eps=-1e-6)),
        (ValueError, "eps must be between", lambda: rms_norm(X, eps=math.nan)),
        (TypeError, "eps must be a number", lambda: rms_norm(X, eps=None)),
        (ValueError, "weight_offset must be 0 without", lambda: rms_norm(X, weight_offset=1)),
        (ValueError, "rounding must be", lambda: rms_norm(X, rounding="llama")),
        (ValueError, "weight_dtype must be", lambda: rms_norm(X, weight_dtype=torch.int8)),
        (ValueError, "out_dtype must be", lambda: rms_norm(X, out_dtype=torch.float64)),
        (TypeError, "residual must be a tensor", lambda: add_rms_norm(X, None)),
        (ValueError, "residual must have x's shape", lambda: add_rms_norm(X, X[:1])),
        (TypeError, "residual must have x's dtype", lambda: add_rms_norm(X, X.half())),
        (ValueError, "gate must have x's shape", lambda: gated_rms_norm(X, WEIGHT)),
        (ValueError, "activation must be", lambda: gated_rms_norm(X, X, activation="gelu")),
        (TypeError, "out must be a tensor", lambda: rms_norm(X, out=(X + 1, X + 2))),
        (ValueError, r"the pair \(y, sum\)", lambda: add_rms_norm(X, X, out=(X + 1,))),
        (TypeError, r"out\[1\] must have", lambda: add_rms_norm(X, X, out=(X + 1, X.half()))),
        (ValueError, "that residual spans", lambda: add_rms_norm(X + 1, X, out=(X + 2, X))),
    ],
)
def test_the_error_names_the_argument(kind, message, call):
    with pytest.raises(kind, match=message):
        call()


def test_a_dtensor_is_refused():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with pytest.raises(TypeError, match="weight must be a plain tensor, got a DTensor"):
            rms_norm(X, DTensor.from_local(WEIGHT, DeviceMesh("cpu", [0])))
    finally:
        torch.distributed.destroy_process_group()
