"""A tensor-parallel trainer gets the log-probs of an unsharded sampler, bit for bit.

    torchrun --standalone --nproc-per-node 2 sharded_vocabulary.py

It uses NCCL if each rank has a GPU, and gloo on the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist

# torch would import this later, and its default arguments would then hold the group for good.
# gloo's threads would still run at exit, where they can abort the process.
import torch.distributed.nn

from samebits.core.testing import assert_same_bits, integers, normal
from samebits.logprob import linear_logprob, project, selected_logprob

TOKENS, DEPTH, VOCABULARY = 16, 64, 5003


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    group, rank, ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()

    hidden = normal((TOKENS, DEPTH), 1, dtype=torch.bfloat16).to(device)
    weight = normal((VOCABULARY, DEPTH), 2, std=0.3, dtype=torch.bfloat16).to(device)
    tokens = integers((TOKENS,), 3, high=VOCABULARY).to(device)

    # The sampler holds the whole head, and sees one token at a time.
    sampled = torch.stack(
        [
            selected_logprob(project(row, weight), token, temperature=0.7)
            for row, token in zip(hidden, tokens, strict=True)
        ]
    )

    # The trainer holds a slice of it, with or without its logits.
    start, stop = VOCABULARY * rank // ranks, VOCABULARY * (rank + 1) // ranks
    shard = weight[start:stop].clone().requires_grad_()
    options = {"temperature": 0.7, "group": group, "vocab_offset": start}
    from_logits = selected_logprob(project(hidden, shard), tokens, **options)
    fused = linear_logprob(hidden.requires_grad_(), shard, tokens, **options)
    fused.sum().backward()  # the shard's gradient, and the whole gradient of hidden

    assert_same_bits((from_logits, fused), (sampled, sampled))
    if rank == 0:
        print(f"{ranks} ranks on {device.type}: all {TOKENS} log-probs have the sampler's bits")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
