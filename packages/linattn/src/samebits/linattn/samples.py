"""Seeded inputs that look like a model's, for the cases and the tests."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from samebits.core.numerics.reference import sqrt, tree_sum
from samebits.core.suite import Inputs
from samebits.core.testing import integers, normal
from samebits.linattn import StateCache, gdn, gdn2, kda

FUNCTIONS: dict[str, Any] = {"gdn": gdn, "kda": kda, "gdn2": gdn2}
TOKEN_INPUTS = ("q", "k", "v", "g", "beta", "b", "w")


def sample(
    rule: str,
    lengths: tuple[int, int] | list[int],
    *,
    heads: tuple[int, int] = (1, 1),
    dims: tuple[int, int] = (32, 32),
    dtype: torch.dtype = torch.bfloat16,
    fused: bool = False,
    states: bool = False,
    seed: int = 0,
) -> Inputs:
    """Keyword arguments on the CPU.

    Args:
        lengths: (B, T), or a list of the lengths to pack.
        heads, dims: of the keys, and of the values.
        fused: raw inputs with every fused option.
        states: an initial state in, and the final one out.
    """
    packed = isinstance(lengths, list)
    tokens = (1, sum(lengths)) if packed else tuple(lengths)
    seeds = iter(range(seed * 16, seed * 16 + 16))

    def uniform(*shape: int) -> Tensor:
        return integers(shape, next(seeds), high=4096) / 4096

    q, k = (normal((*tokens, heads[0], dims[0]), next(seeds)) for _ in range(2))
    v = normal((*tokens, heads[1], dims[1]), next(seeds))
    per_head = (*tokens, heads[1])
    g = uniform(*per_head, *(() if rule == "gdn" else dims[:1]))
    inputs: Inputs = {"q": q, "k": k, "v": v}
    if rule == "gdn2":
        factors = {"b": uniform(*per_head, dims[0]), "w": uniform(*per_head, dims[1])}
    else:
        factors = {"beta": normal(per_head, next(seeds)) if fused else uniform(*per_head)}
    if not fused:
        inputs |= {name: x / sqrt(tree_sum(x * x))[..., None] for name, x in (("q", q), ("k", k))}
    inputs = {name: x.to(dtype) for name, x in (inputs | factors).items()}
    inputs["g"] = (4 * g - 2).to(dtype) if fused else -0.1 * g * g
    if fused:
        inputs["A_log"], inputs["dt_bias"] = uniform(heads[1]) - 0.5, -2 - 2 * uniform(*g.shape[2:])
        inputs |= {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True}
        inputs |= {} if rule == "gdn2" else {"use_beta_sigmoid_in_kernel": True}
    if packed:
        inputs["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    if states:
        shape = (len(lengths) if packed else lengths[0], heads[1], dims[1], dims[0])
        inputs |= {"initial_state": normal(shape, next(seeds), std=0.5), "output_final_state": True}
    return inputs


def cache_for(rule: str, slots: int, inputs: Inputs, **options: Any) -> StateCache:
    k, v = inputs["k"], inputs["v"]
    heads = {"key_heads": k.shape[-2], "value_heads": v.shape[-2]}
    dims = {"key_dim": k.shape[-1], "value_dim": v.shape[-1]}
    return StateCache(rule, slots, **heads | dims | options, dtype=k.dtype, device=k.device)


def tokens_of(inputs: Inputs, index: Any) -> Inputs:
    """The same call on `x[index]` of each token tensor."""
    return {name: x[index] if name in TOKEN_INPUTS else x for name, x in inputs.items()}
