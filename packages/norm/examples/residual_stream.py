"""A sampler and a trainer normalize one residual stream in different ways, and get the same bits.

The sampler takes a token at a time on the CPU, with a fused call and a bfloat16 weight. The trainer
takes the whole sequence in two steps, with a float32 master weight, on a GPU if there is one.
"""

import torch
from torch import Tensor

from samebits.norm import add_rms_norm, rms_norm


def differing(a: Tensor, b: Tensor) -> str:
    count = int((a.cpu().view(torch.int16) != b.cpu().view(torch.int16)).sum())
    return f"{count} of {a.numel()} values differ"


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator().manual_seed(0)
    x, residual = torch.randn(2, 64, 1000, generator=generator).bfloat16()
    master = torch.randn(1000, generator=generator)

    tokens = zip(x, residual, strict=True)
    rollout = torch.stack([add_rms_norm(*token, master.bfloat16())[0] for token in tokens])

    total, weight = (x + residual).to(device), master.to(device).requires_grad_()
    for label, weight_dtype in (("the master as it is", None), ("weight_dtype", torch.bfloat16)):
        training = rms_norm(total, weight, weight_dtype=weight_dtype)
        print(f"training on {device} with {label}: {differing(rollout, training)}")


if __name__ == "__main__":
    main()
