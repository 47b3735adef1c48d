"""A sampler routes a token at a time, and a trainer replays its experts on the whole batch.

Both get the same bits, and the trainer's gradient reaches the router. Each expert here only scales
its rows: `samebits.matmul.grouped_linear` takes the same rows and offsets. Run it with or without a
GPU.
"""

import torch
from torch import Tensor

from samebits.moe import combine, dispatch, route

TOKENS, WIDTH, EXPERTS, K = 64, 256, 32, 4


def layer(
    x: Tensor, logits: Tensor, gains: Tensor, experts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    weights, experts = route(logits, K, experts=experts)
    rows, offsets, order = dispatch(x, experts, EXPERTS)
    rows = rows * gains.repeat_interleave(offsets.diff(), 0, output_size=len(rows))
    return combine(rows, weights, order), experts


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x, logits = torch.randn(TOKENS, WIDTH), torch.randn(TOKENS, EXPERTS)
    gains = torch.randn(EXPERTS, WIDTH)

    steps = [layer(*token, gains) for token in zip(x, logits, strict=True)]
    rollout, experts = (torch.stack(part) for part in zip(*steps, strict=True))

    logits = logits.to(device).requires_grad_()
    training, _ = layer(x.to(device), logits, gains.to(device), experts.to(device))
    (gradient,) = torch.autograd.grad(training.square().mean(), logits)

    differing = int((rollout.view(torch.int32) != training.cpu().view(torch.int32)).sum())
    print(f"rollout on cpu and training on {device}: {differing} of {x.numel()} values differ")
    print(f"logits with a gradient: {int(gradient.count_nonzero())}, or {K} for each token")


if __name__ == "__main__":
    main()
