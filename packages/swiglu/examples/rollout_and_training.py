"""A sampler and a trainer compute one activation in different ways, and get the same bits.

The sampler decodes a token at a time from a fused projection. The trainer takes the whole sequence,
with separate projections and autograd. Run it with or without a GPU.
"""

import torch
from torch import Tensor

from samebits.swiglu import oracle, packed_swiglu, swiglu


def differing(a: Tensor, b: Tensor) -> str:
    count = int((a.cpu().view(torch.int32) != b.cpu().view(torch.int32)).sum())
    return f"{count} of {a.numel()} values differ"


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    gate_up = torch.randn(64, 2 * 1000, generator=torch.Generator().manual_seed(0)) * 3
    gate, up = (half.to(device).contiguous().requires_grad_() for half in gate_up.chunk(2, -1))

    for name, packed, separate in (
        ("PyTorch", oracle.packed_swiglu, oracle.swiglu),
        ("samebits", packed_swiglu, swiglu),
    ):
        rollout = torch.stack([packed(token) for token in gate_up])
        training = separate(gate, up)
        print(f"{name}, rollout on cpu and training on {device}: {differing(rollout, training)}")


if __name__ == "__main__":
    main()
