"""SiLU and SwiGLU with the same bits on every backend and in every batch."""

from samebits.swiglu.ops import packed_swiglu, silu, swiglu

__all__ = ["packed_swiglu", "silu", "swiglu"]
