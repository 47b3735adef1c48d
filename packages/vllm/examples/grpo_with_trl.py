"""GRPO with TRL, which generates in vLLM on the same GPU. The sampling ratio is exactly 1.

    SAMEBITS_VLLM=1 python grpo_with_trl.py [--model NAME] [--steps N]

With `--unpatched` the trainer keeps its own kernels, and the ratio isn't 1.
"""

import argparse
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from samebits.models import patch

PROMPTS = ["2 3 5 7 11 13", "10 20 30", "64 32 16 8 4", "9 8"]


def share_of_digits(completions: list[str], **_: Any) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=32, help="the most in a completion")
    parser.add_argument("--unpatched", action="store_true")
    options = parser.parse_args()

    # float32 masters: under autocast they equal the bfloat16 copy that vLLM gets.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if not options.unpatched:
        patch(model, on_uncovered="raise")

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=not torch.cuda.is_available(),
            bf16=True,
            use_vllm=True,
            vllm_mode="colocate",
            vllm_enable_sleep_mode=True,
            vllm_max_model_length=128,
            temperature=0.7,
            max_completion_length=options.tokens,
            per_device_train_batch_size=8,
            num_generations=4,
            max_steps=options.steps,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            model, share_of_digits, config, Dataset.from_dict({"prompt": PROMPTS})
        )
        trainer.train()

    for log in trainer.state.log_history[: options.steps]:
        ratios = [log[f"sampling/importance_sampling_ratio/{end}"] for end in ("min", "max")]
        print(
            f"step {log['step']}: ratio from {ratios[0]!r} to {ratios[1]!r}, "
            f"largest log-prob difference {log['sampling/sampling_logp_difference/max']!r}, "
            f"gradient norm {log['grad_norm']:.3g}"
        )


if __name__ == "__main__":
    main()
