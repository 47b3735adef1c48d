"""The portable sigmoid in PyTorch. `triton.times_sigmoid` and sigmoid.cuh have its bits."""

import torch
from torch import Tensor

from samebits.core import numerics
from samebits.core.numerics.reference import fma


class Sigmoid:
    """sigmoid(z) = 2^k / (2^k + p), where e^-z = p / 2^k. Clamp z to the lowest argument."""

    def __init__(self, z: Tensor) -> None:
        shifted = fma(z, numerics.LOG2E, numerics.LIFTED_ROUNDER)
        k = shifted - numerics.LIFTED_ROUNDER
        r = fma(k, numerics.LN2_LOW, fma(k, numerics.LN2_HIGH, -z))
        c2, c3, c4, c5, c6 = numerics.EXP_COEFFICIENTS
        p = fma(r, c6, c5)
        for coefficient in (c4, c3, c2, 1.0, 1.0):
            p = fma(p, r, coefficient)
        self.z, self.p = z, p
        self.lifted = (shifted.view(torch.int32) << 23).view(torch.float32)  # 2^(k + 64)
        self.denominator = fma(self.lifted, numerics.UNLIFT, p)
        seed = (numerics.RECIPROCAL_SEED - self.denominator.view(torch.int32)).view(torch.float32)
        error = fma(-self.denominator, seed, 1.0)
        self.reciprocal = fma(seed, fma(error, error, error), seed)  # good to 13 bits

    def times(self, x: Tensor) -> Tensor:
        """x * sigmoid(z)."""
        numerator = x * self.lifted
        rough = numerator * self.reciprocal
        quotient = fma(-fma(self.denominator, rough, -numerator), self.reciprocal, rough)
        return torch.where(self.z > numerics.SIGMOID_SATURATION, x, quotient * numerics.UNLIFT)

    def slope(self) -> Tensor:
        """The derivative of z * sigmoid(z)."""
        fine = fma(self.reciprocal, fma(-self.denominator, self.reciprocal, 1.0), self.reciprocal)
        slope = self.lifted * fine * fma(self.z, self.p * fine, 1.0) * numerics.UNLIFT
        return torch.where(self.z > numerics.SIGMOID_SATURATION, 1.0, slope)
