"""One of two FSDP ranks: `python fsdp_rank.py RANK STORE`. It fails if its logits aren't exact."""

import sys
from datetime import timedelta

import torch
from tiny_models import fsdp1, padded, patched, sequences, tiny
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from samebits.core.testing import assert_same_bits
from samebits.models import patch


def main(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=300), 2, rank)
    ids, mask = padded(sequences(11, 6, 9, 3))
    mine = slice(2 * rank, 2 * rank + 2)
    for family, patch_first in (("gpt_oss", True), ("qwen3_next", False)):
        expected = patched(family)(ids, mask).logits[mine].detach()
        model = tiny(family, dtype=torch.float32).train()
        if patch_first:
            patch(model)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (model.model.embed_tokens, *model.model.layers, model):
            fully_shard(module, mp_policy=policy)
        assert patch_first or patch(model).uncovered == {}
        logits, real = model(ids[mine], mask[mine]).logits, mask[mine] != 0
        assert_same_bits(logits.detach()[real], expected[real])
        logits[real].sum().backward()
        assert all(x.grad.full_tensor().isfinite().all() for x in model.parameters())

    model = fsdp1(patched("qwen3_next", dtype=torch.float32).train())
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(ids[mine], mask[mine]).logits
    assert_same_bits(logits.detach()[real], expected[real])
    logits[real].sum().backward()
    assert all(x.grad.isfinite().all() for x in model.parameters())
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
