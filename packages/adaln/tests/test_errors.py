"""Bad arguments get an error that names them and the cause."""

import pytest
import torch

from samebits.adaln import adaln, gated_residual, gated_residual_modulate, modulate

X, TABLE, INDEX = torch.ones(2, 3, 4), torch.ones(2, 4), torch.zeros(2, 3, dtype=torch.int64)
WAN = torch.ones(2, 3, 6, 4)
VALID = {
    adaln: {"x": X, "modulation": torch.ones(4, 12), "index": INDEX},
    modulate: {"x": X, "scale": TABLE, "shift": TABLE},
    gated_residual: {"residual": X, "branch": X, "gate": TABLE},
    gated_residual_modulate: {"residual": X, "branch": X, "gate": TABLE, "scale": TABLE},
}


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [
        (adaln, {"x": X[0]}, ValueError, r"x must be \[B, S, H\]"),
        (adaln, {"x": X[..., :0]}, ValueError, "H at least 1"),
        (adaln, {"x": X.int()}, TypeError, "x must have dtype"),
        (adaln, {"modulation": torch.ones(2, 12)}, ValueError, r"\[2B, 3H\] with an index"),
        (adaln, {"index": None}, ValueError, r"\[B, 3H\] without an index"),
        (adaln, {"modulation": None}, TypeError, "modulation must be a tensor"),
        (adaln, {"index": INDEX.repeat(1, 2)}, ValueError, "index is longer than the sequence"),
        (adaln, {"index": INDEX[:, :2]}, ValueError, "index is shorter than the sequence"),
        (adaln, {"index": INDEX.repeat(2, 1)}, ValueError, r"index must be \[S\]"),
        (adaln, {"index": INDEX.float()}, TypeError, "index must have dtype"),
        (adaln, {"index": INDEX + 2}, ValueError, r"index must be in \[0, 2\), got 2"),
        (adaln, {"index": INDEX - 1}, ValueError, r"index must be in \[0, 2\), got -1"),
        (adaln, {"eps": 1e-50}, ValueError, "eps .* underflows in float32"),
        (adaln, {"eps": 0}, ValueError, "eps must be at least"),
        (adaln, {"eps": float("nan")}, ValueError, "eps must be between"),
        (adaln, {"eps": 1e39}, ValueError, "eps must be between"),
        (adaln, {"rounding": "twice"}, ValueError, "rounding must be 'once' or 'eager'"),
        (adaln, {"grad_order": "any"}, ValueError, "grad_order must be 'tiled' or 'sequential'"),
        (modulate, {"norm": None}, ValueError, "norm must be 'layer' or 'rms'"),
        (modulate, {"weight": TABLE}, ValueError, r"weight must have shape \[4\]"),
        (modulate, {"scale": None}, TypeError, "scale must be a tensor"),
        (modulate, {"scale": torch.ones(3, 4)}, ValueError, r"scale must be \[B, H\]"),
        (modulate, {"scale": X[:1]}, ValueError, r"scale must be \[B, H\]"),
        (modulate, {"shift": X}, ValueError, "shift must have the same rows as scale"),
        (modulate, {"scale": X[:1], "index": INDEX}, ValueError, r"scale must be \[R, H\]"),
        (modulate, {"scale": X[:, :2]}, ValueError, r"where T divides S .* got \[2, 2, 4\]"),
        (modulate, {"scale": X[:, :0]}, ValueError, "where T divides S"),
        (modulate, {"scale": WAN}, ValueError, r"scale must be .* got \[2, 3, 6, 4\]"),
        (modulate, {"scale": X, "index": INDEX}, ValueError, "shift must have the same rows"),
        (gated_residual, {"gate": X, "index": INDEX + 3}, ValueError, r"in \[0, 3\), got 3"),
        (adaln, {"modulation": WAN}, ValueError, "2 sublayers: choose one with sublayer="),
        (adaln, {"modulation": torch.ones(4, 24)}, ValueError, "2 sublayers"),
        (adaln, {"modulation": WAN, "sublayer": 2}, ValueError, "sublayer must be between 0 and 1"),
        (adaln, {"sublayer": 1}, ValueError, "sublayer must be between 0 and 0"),
        (adaln, {"modulation": WAN[:, :, :4]}, ValueError, "K is 3 for each sublayer"),
        (adaln, {"modulation": WAN[..., :2]}, ValueError, "modulation must be .* H = 4"),
        (adaln, {"modulation": torch.ones(4, 13)}, ValueError, "modulation must be .* H = 4"),
        (adaln, {"modulation": WAN[:, :2, :3], "index": None}, ValueError, "modulation's scale"),
        (modulate, {"scale": TABLE[:0], "index": INDEX}, ValueError, "R from 1 to"),
        (modulate, {"shift": TABLE[:1], "index": INDEX}, ValueError, "shift must have the same"),
        (gated_residual, {"branch": X[:1]}, ValueError, "branch must have the shape of residual"),
        (gated_residual, {"index": INDEX + 5}, ValueError, r"index must be in \[0, 2\), got 5"),
        (
            gated_residual_modulate,
            {"scale": X},
            ValueError,
            "scale must have the same rows as gate",
        ),
    ],
)
def test_error(function, change, error, message):
    function(**VALID[function])
    with pytest.raises(error, match=message):
        function(**VALID[function] | change)
