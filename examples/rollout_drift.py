"""Compares the log-probs that a real model sampled with those that its training pass finds.

    python rollout_drift.py    # needs transformers, samebits-swiglu and samebits-logprob

The patches remove their own operations' drift and no other's. The last line shows that: once the
rest of the model is computed widely enough to hide its order of summation, nothing differs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits.core.testing import Drift, drift_report, in_float64
from samebits.logprob import selected_logprob
from samebits.swiglu.integrations.transformers import patch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Why is the sky blue?", "Write a short poem about rounding errors in a long sum."]


def torch_logprob(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)


def drift(model: Any, prompts: Any, new_tokens: int, logprob: Callable[..., Tensor]) -> Drift:
    torch.manual_seed(0)
    sampled = model.generate(
        **prompts,
        do_sample=True,
        top_k=0,
        max_new_tokens=new_tokens,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = sampled.sequences[:, -new_tokens:]
    rollout = logprob(torch.stack(sampled.logits, 1), tokens)

    mask = torch.cat([prompts.attention_mask, torch.ones_like(tokens)], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(sampled.sequences, attention_mask=mask, position_ids=positions).logits
    return drift_report(rollout, logprob(logits[:, -new_tokens - 1 : -1], tokens))


@torch.no_grad()
def compare(new_tokens: int = 32) -> dict[str, Drift]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(device)
    prompts = AutoTokenizer.from_pretrained(MODEL, padding_side="left").apply_chat_template(
        [[{"role": "user", "content": prompt}] for prompt in PROMPTS],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )
    given = model, prompts.to(device), new_tokens

    reports = {"unpatched": drift(*given, torch_logprob)}
    patch(model)
    reports["patched"] = drift(*given, selected_logprob)
    with in_float64():
        reports["patched, the rest in float64"] = drift(*given, selected_logprob)
    return reports


if __name__ == "__main__":
    for name, report in compare().items():
        print(f"{name:>28}: {report}")
