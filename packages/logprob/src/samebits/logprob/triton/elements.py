"""The arithmetic on single logits that forward and backward share."""

import triton
import triton.language as tl

from samebits.core.numerics.triton import INF, LOG2E, divide, exp2_bounded
from samebits.logprob import calls, contract

STATE_WIDTH = tl.constexpr(calls.STATE_WIDTH)
UNDERFLOW = tl.constexpr(contract.UNDERFLOW)
_T0, _T1, _T2, _T3, _T4, _T5, _T6 = map(tl.constexpr, contract.TANH_COEFFICIENTS)


@triton.jit
def load_capped(
    pointers: tl.tensor, mask: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr
) -> tl.tensor:
    """Float32 logits, or `cap * tanh(x / cap)` of them; `-inf` where `mask` is false."""
    x = tl.load(pointers, mask=mask, other=-INF).to(tl.float32)
    if CAPPED:
        a = x * divide(1.0, cap)
        square = a * a
        series = tl.fma(tl.fma(tl.fma(square, _T6, _T5), square, _T4), square, _T3)
        series = tl.fma(tl.fma(tl.fma(series, square, _T2), square, _T1), square, _T0)
        growth = exp2_bounded(tl.minimum(tl.abs(a) * (2 * LOG2E), 64.0))
        magnitude = cap - divide(2 * cap, growth + 1.0)
        saturating = tl.where(x < 0, -magnitude, magnitude)
        result = tl.where(tl.abs(a) < 1.0, tl.fma(x * square, series, x), saturating)
        x = tl.where(x > -INF, result, x)
    return x


@triton.jit
def log_probability(
    z: tl.tensor, max_logit: tl.tensor, log_sum: tl.tensor, inverse_temperature: tl.tensor
) -> tl.tensor:
    """`(z - max) / temperature - log_sum`. Halving z and the maximum first avoids an overflow."""
    return tl.fma(tl.fma(z, 0.5, max_logit * -0.5), inverse_temperature * 2.0, 0.0 - log_sum)
