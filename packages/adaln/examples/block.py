"""A diffusion block's residual path: a sample alone gets the bits that it gets in a batch.

It runs on a GPU if there is one, and else on the CPU. Both print the same hash.
"""

import torch
from torch import Tensor

from samebits.adaln import gated_residual, gated_residual_modulate, modulate
from samebits.core import trace
from samebits.core.testing import assert_same_bits, fingerprint, integers, normal

BATCH, LENGTH, WIDTH, MODALITIES = 4, 96, 512, 3


def block(x: Tensor, table: Tensor, modality: Tensor) -> Tensor:
    """Attention and the MLP are stood in for by rolls, which have no arithmetic of their own."""
    shift1, scale1, gate1, shift2, scale2, gate2 = table.chunk(6, -1)
    attended = modulate(x, scale1, shift1, modality).roll(1, dims=1)
    x, mlp_input = gated_residual_modulate(x, attended, gate1, scale2, shift2, modality)
    return gated_residual(x, mlp_input.roll(1, dims=2), gate2, modality)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = normal((BATCH, LENGTH, WIDTH), 0, dtype=torch.bfloat16).to(device)
    table = normal((MODALITIES, 6 * WIDTH), 1, dtype=torch.bfloat16).to(device).requires_grad_()
    modality = integers((LENGTH,), 2, high=MODALITIES).to(device)

    with torch.inference_mode():
        rollout = torch.cat([block(sample, table, modality) for sample in x.split(1)])
    with trace() as records:
        training = block(x, table, modality)
        training.sum().backward()
    assert_same_bits(rollout, training)
    print(f"rollout and training agree on {records[0].backend}")
    print(f"hash of the output and gradient: {fingerprint([training, table.grad])[:16]}")


if __name__ == "__main__":
    main()
