"""What `samebits bench` times."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.core.suite import Benchmark, Inputs, Traffic
from samebits.moe import combine, dispatch, oracle, route

DEEPSEEK_V3: dict[str, Any] = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
_EXPERTS, _K, _WIDTH = 128, 8, 2048  # Qwen3-30B-A3B


def _route_inputs(tokens: int, experts: int, biased: bool, device: torch.device) -> Inputs:
    if biased:  # such routers work in float32
        logits, bias = torch.randn(tokens + 1, experts, device=device).split([tokens, 1])
        return {"logits": logits, "bias": bias[0] / 16}
    return {"logits": torch.randn(tokens, experts, dtype=torch.bfloat16, device=device)}


def _eager_route(logits: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    return oracle.route(logits.float(), _K, **options)


def _dispatch_inputs(tokens: int, device: torch.device) -> Inputs:
    return {
        "x": torch.randn(tokens, _WIDTH, dtype=torch.bfloat16, device=device),
        "experts": torch.rand(tokens, _EXPERTS, device=device).topk(_K).indices,
    }


def _combine_inputs(tokens: int, device: torch.device) -> Inputs:
    experts = torch.rand(tokens, _EXPERTS, device=device).topk(_K).indices
    return {
        "rows": torch.randn(tokens * _K, _WIDTH, dtype=torch.bfloat16, device=device),
        "weights": torch.rand(tokens, _K, device=device),
        "order": experts.flatten().argsort(stable=True).argsort().view(tokens, _K).int(),
    }


def _route(name: str, tokens: int, experts: int, **options: Any) -> Benchmark:
    logit_bytes, choice_bytes = tokens * experts * (4 if options else 2), tokens * _K * 12
    return Benchmark(
        f"route {name} {tokens}x{experts}",
        partial(route, k=_K, **options),
        partial(_route_inputs, tokens, experts, bool(options)),
        partial(_eager_route, **options),
        Traffic(logit_bytes, choice_bytes),
        Traffic(logit_bytes + choice_bytes, logit_bytes),
        differentiable=("logits",),
        small=True,
    )


def _dispatch_and_combine(tokens: int) -> list[Benchmark]:
    token_bytes = 2 * tokens * _WIDTH
    row_bytes, shape = _K * token_bytes, f"{tokens}x{_WIDTH}, {_K} of {_EXPERTS} bfloat16"
    return [
        Benchmark(
            f"dispatch {shape}",
            partial(dispatch, num_experts=_EXPERTS),
            partial(_dispatch_inputs, tokens),
            partial(oracle.dispatch, num_experts=_EXPERTS),
            Traffic(token_bytes, row_bytes),
            Traffic(row_bytes, token_bytes),
            differentiable=("x",),
            small=tokens <= 32,
        ),
        Benchmark(
            f"combine {shape}",
            combine,
            partial(_combine_inputs, tokens),
            oracle.combine,
            Traffic(row_bytes, token_bytes),
            Traffic(row_bytes + token_bytes, row_bytes),
            differentiable=("rows", "weights"),
            small=tokens <= 32,
        ),
    ]


BENCHMARKS = [
    _route("softmax", 32, _EXPERTS),
    _route("DeepSeek-V3", 32, 256, **DEEPSEEK_V3),
    *_dispatch_and_combine(16384),
    *_dispatch_and_combine(32),
]
