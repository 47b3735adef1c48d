"""Scores text with a real model, and shows that the bits don't depend on the device or the batch.

    python score_text.py --save logits.pt    # needs transformers; runs the model on the CPU
    python score_text.py --load logits.pt    # on any machine: the same bits again

Without options it does both in one go. The logits are saved because a model's own matrix products
change with the device and the batch; samebits starts where they end.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from samebits.core import trace
from samebits.core.testing import assert_batch_invariant, assert_same_bits, fingerprint
from samebits.logprob import selected_logprob, token_stats

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The capital of France is Paris, and the capital of Italy is Rome.",
    "def add(a, b):\n    return a + b",
    "Floating-point addition is not associative, so the order of a sum changes its last bits.",
    "Purple the of quickly seventeen under.",
]


def score_with_model() -> dict[str, Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    batch = tokenizer(TEXTS, return_tensors="pt", padding=True)
    with torch.no_grad():
        logits = model(**batch).logits.bfloat16()
    targets = batch.input_ids[:, 1:].masked_fill(batch.attention_mask[:, 1:] == 0, -100)

    stats = token_stats(logits[:, :-1], targets)  # the view is read where it lies
    tokens = (targets != -100).sum(1)
    print("log-prob  entropy  (means over tokens)")
    for text, logprob, entropy, count in zip(
        TEXTS, stats.logprob, stats.entropy, tokens, strict=True
    ):
        print(f"{logprob.sum() / count:8.3f} {entropy.sum() / count:8.3f}  {text!r}")
    return {"logits": logits, "targets": targets, "logprob": stats.logprob}


def score_again(saved: dict[str, Tensor]) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits, targets = saved["logits"].to(device)[:, :-1], saved["targets"].to(device)
    with trace() as records:
        logprob = selected_logprob(logits, targets)
    assert_same_bits(logprob, saved["logprob"], label="against the saved scores")
    assert_batch_invariant(selected_logprob, logits, targets)
    decoded = [selected_logprob(logits[:, at], targets[:, at]) for at in range(targets.shape[1])]
    assert_same_bits(torch.stack(decoded, 1), logprob, label="token by token")
    print(
        f"{records[0].backend} on {device} returns the CPU's bits ({fingerprint(logprob)[:16]}): "
        "together, alone, in other batches and token by token"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Score text with " + MODEL)
    parser.add_argument("--save", type=Path, help="write the logits and the CPU's scores here")
    parser.add_argument("--load", type=Path, help="score saved logits in place of the model's")
    arguments = parser.parse_args()
    scored = torch.load(arguments.load) if arguments.load else score_with_model()
    if arguments.save:
        torch.save(scored, arguments.save)
    else:
        score_again(scored)
