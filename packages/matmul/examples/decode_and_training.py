"""A sampler multiplies one token at a time, and a trainer the whole sequence.

The sampler also joins its gate and up weights. Run it with or without a GPU.
"""

import torch
from torch.nn import functional

from samebits.matmul import linear


def main() -> None:
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    torch.manual_seed(0)
    tokens = torch.randn(256, 4096, device=device, dtype=dtype)
    gate, up = torch.randn(2, 128, 4096, device=device, dtype=dtype) / 64
    gate_up = torch.cat([gate, up])

    for name, product in (("PyTorch", functional.linear), ("samebits", linear)):
        decoded = torch.stack([product(token, gate_up) for token in tokens])
        trained = torch.cat([product(tokens, gate), product(tokens, up)], -1)
        print(
            f"{name} on {device}: {(decoded != trained).sum()} of {trained.numel()} values differ"
        )


if __name__ == "__main__":
    main()
