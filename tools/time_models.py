"""Times whole transformers models on a GPU, unpatched and patched, and measures their drift.

Each has a real model's widths, a few of its layers and random bfloat16 weights.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from tables import Row, Table, add_output_option
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

from samebits.models import find_drift, patch

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3-8B": (
        "qwen3",
        QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8},
    ),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        QWEN3
        | {"hidden_size": 2048, "num_key_value_heads": 4, "norm_topk_prob": True}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "Qwen3.5": ("qwen3_5_text", {}),
}
TRAINED, PROMPTS, NEW_TOKENS = (2, 4096), (32, 512), 16


def build(name: str, layers: int) -> Any:
    family, sizes = MODELS[name]
    config = AutoConfig.for_model(family, **sizes, num_hidden_layers=layers, eos_token_id=None)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def milliseconds(call: Callable[[], object], repeats: int = 3) -> float:
    """By the clock, after one call that compiles and plans."""
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times[1:])


def train(model: Any, ids: torch.Tensor) -> None:
    """Without the head, which a trainer fuses with its loss."""
    model.zero_grad()
    hidden = model.model(ids, use_cache=False).last_hidden_state
    hidden.backward(hidden.detach())


def measure(model: Any) -> Row:
    ids, prompts = (torch.randint(1000, shape, device="cuda") for shape in (TRAINED, PROMPTS))
    model.train().zero_grad()
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_allocated()
    training = milliseconds(partial(train, model, ids))
    memory = (torch.cuda.max_memory_allocated() - weights) / 2**30
    model.eval().zero_grad()
    mask = torch.ones_like(prompts)
    generate = partial(model.generate, prompts, attention_mask=mask, pad_token_id=0)
    one, many = (milliseconds(partial(generate, max_new_tokens=1 + n)) for n in (0, NEW_TOKENS))
    drift = find_drift(model, prompts[:4, :32], decoded_tokens=8).drift.differing
    return {
        "Training, ms": training,
        "Training, GiB": memory,
        "A generated token, ms": (many - one) / NEW_TOKENS,
        "Log-probs that differ": f"{drift:.0%}",
    }


def free_delta_rule() -> AbstractContextManager[object]:
    """Takes the rule out of the unpatched model, so that no library's kernel could be faster.

    FLA itself refuses this backward on Hopper with Triton 3.6, unless TileLang is installed.
    """

    def rule(q: Any, k: Any, v: Any, initial_state: Any = None, **_: Any) -> tuple[Any, Any]:
        shape = len(v), v.shape[2], k.shape[3], v.shape[3]
        if initial_state is None:
            initial_state = v.new_empty(shape, dtype=torch.float32)
        return v, initial_state

    rules = {"torch_chunk_gated_delta_rule": rule, "torch_recurrent_gated_delta_rule": rule}
    return mock.patch.dict(vars(modeling_qwen3_5), rules)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="default: all")
    parser.add_argument("--layers", type=int, default=8)
    add_output_option(parser)
    arguments = parser.parse_args()
    table = Table("models", arguments.output)
    for name in arguments.models:
        model = build(name, arguments.layers)
        is_hybrid = "linear_attention" in getattr(model.config, "layer_types", ())
        with free_delta_rule() if is_hybrid else nullcontext():
            row = measure(model)
        if is_hybrid:  # what is left of it says nothing about drift
            row["Log-probs that differ"] = ""
        label = "unpatched, less its delta rule" if is_hybrid else "unpatched"
        table.add({"Model": name, "Run": label} | row)
        with patch(model, on_uncovered="raise"):
            table.add({"Model": name, "Run": "samebits"} | measure(model))


if __name__ == "__main__":
    main()
