"""RMSNorm and LayerNorm with the same bits on every backend and in every batch."""

from samebits.norm.ops import add_rms_norm, gated_rms_norm, layer_norm, rms_norm

__all__ = ["add_rms_norm", "gated_rms_norm", "layer_norm", "rms_norm"]
