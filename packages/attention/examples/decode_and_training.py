"""A sampler attends one token at a time over its cache, and a trainer to the whole sequence.

Run it with or without a GPU.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from samebits.attention import attention, paged_attention, write_kv

TOKENS, PAGE_SIZE = 640, 16


def with_pytorch(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    steps = [
        scaled_dot_product_attention(q[:, :, n - 1 : n], k[:, :, :n], v[:, :, :n], enable_gqa=True)
        for n in range(1, TOKENS + 1)
    ]
    trained = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return torch.cat(steps, 2), trained


def with_samebits(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    key_pages, value_pages = k.new_empty(2, TOKENS // PAGE_SIZE, PAGE_SIZE, *k.shape[2:])
    block_table = torch.randperm(len(key_pages), device=q.device)[None]
    steps = []
    for at in range(TOKENS):
        slots = block_table[:, at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE
        write_kv(k[:, at], v[:, at], key_pages, value_pages, slots)
        lengths = torch.full_like(slots, at + 1)
        steps.append(paged_attention(q[:, at], key_pages, value_pages, block_table, lengths))
    return torch.stack(steps, 1), attention(q, k, v)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    q = torch.randn(1, TOKENS, 8, 64, device=device, dtype=torch.bfloat16)
    k, v = torch.randn(2, 1, TOKENS, 2, 64, device=device, dtype=torch.bfloat16)
    for name, attend in (("PyTorch", with_pytorch), ("samebits", with_samebits)):
        decoded, trained = attend(q, k, v)
        print(f"{name} on {device}: {(decoded != trained).sum()} of {q.numel()} values differ")


if __name__ == "__main__":
    main()
