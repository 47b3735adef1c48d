"""AdaLN modulation and gated residuals with the same bits on every backend and in every batch."""

from samebits.adaln.ops import adaln, gated_residual, gated_residual_modulate, modulate

__all__ = ["adaln", "gated_residual", "gated_residual_modulate", "modulate"]
