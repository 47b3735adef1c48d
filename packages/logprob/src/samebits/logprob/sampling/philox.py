"""The random numbers in PyTorch, with each 32-bit word in an int64."""

from collections.abc import Sequence

from torch import Tensor

from samebits.logprob.sampling.contract import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

_WORD = 2**32 - 1


def uniforms(seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Two float64 numbers in [0, 1) of 53 bits each, for int64 seeds and positions."""
    zero = positions & 0
    words = philox((*_halves(positions), zero, zero), _halves(seeds))
    return _uniform(*words[:2]), _uniform(*words[2:])


def philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> tuple[Tensor, ...]:
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(PHILOX_ROUNDS):
        low0, high0 = _halves(c0 * PHILOX_MULTIPLIERS[0])
        low2, high2 = _halves(c2 * PHILOX_MULTIPLIERS[1])
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + PHILOX_KEY_STEPS[0]) & _WORD, (k1 + PHILOX_KEY_STEPS[1]) & _WORD
    return c0, c1, c2, c3


def _halves(value: Tensor) -> tuple[Tensor, Tensor]:
    return value & _WORD, (value >> 32) & _WORD


def _uniform(high: Tensor, low: Tensor) -> Tensor:
    return ((high << 21) | (low >> 11)).double() * 2.0**-53
