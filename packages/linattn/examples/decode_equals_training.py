"""A prefill and some decode steps return the bits of one training call."""

import torch

from samebits.core.testing import assert_same_bits
from samebits.linattn import StateCache, gdn

device = "cuda" if torch.cuda.is_available() else "cpu"
q, k = torch.randn(2, 1, 100, 2, 64, dtype=torch.bfloat16, device=device)
v = torch.randn(1, 100, 4, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
g, beta = -torch.rand(1, 100, 4, device=device), torch.rand(1, 100, 4, device=device)

trained = gdn(q, k, v, g, beta, use_qk_l2norm_in_kernel=True).output
trained.sum().backward()

sizes = {"key_heads": 2, "value_heads": 4, "key_dim": 64, "value_dim": 64}
cache = StateCache("gdn", 8, **sizes, dtype=torch.bfloat16, device=device)
served = []
for tokens in (slice(0, 60), *(slice(at, at + 1) for at in range(60, 100))):
    step = (x[:, tokens] for x in (q, k, v, g, beta))
    served.append(gdn(*step, use_qk_l2norm_in_kernel=True, cache=cache, slots=[5]).output)

assert_same_bits(torch.cat(served, 1), trained)
print(f"decode equals training in all {trained.numel()} outputs")
