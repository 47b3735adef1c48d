"""Measure a model's drift between decode and training, before and after the patch."""

import argparse
import sys
import time
from dataclasses import asdict
from typing import Any

import torch

from samebits.core.cli.common import (
    default_device,
    environment,
    print_environment,
    print_json,
    print_table,
)
from samebits.models import DriftReport, find_drift, patch
from samebits.models.handle import summary

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_TEXTS = (
    "The sky looks blue because air scatters short wavelengths of light more than long ones, and "
    "it turns red at sunset because the light has then crossed far more air on its way to us.",
    "Floating-point addition rounds its result, so a long sum depends on the order of its terms.",
    "To brew tea, warm the pot, add one spoon of leaves for each cup, pour on boiling water and "
    "wait for three minutes before you serve it.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=_DEFAULT_MODEL, help="a name or a folder; default: %(default)s"
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="bfloat16", help="default: bfloat16")
    parser.add_argument(
        "--tokens", type=_positive, default=24, help="how many to decode; default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> int:
    """0 if the patched model has no drift, 1 if it has, and 2 if there is no model to measure."""
    try:
        import transformers
        from tqdm import tqdm  # transformers brings it
    except ImportError as error:
        return _fail(f"{error}: install samebits-models[transformers]")
    device = arguments.device or default_device()
    try:
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(arguments.model, dtype=_DTYPES[arguments.dtype]).to(device)
    except Exception as error:  # the Hub, the files and each family raise their own
        return _fail(f"can't load {arguments.model}: {str(error).strip().splitlines()[0]}")
    ids, mask = (x.to(device) for x in _batch(arguments.model, model))

    def measure() -> tuple[DriftReport, float]:
        start = time.perf_counter()
        report = find_drift(model, ids, mask, decoded_tokens=arguments.tokens)
        return report, time.perf_counter() - start

    calls = 3 + min(arguments.tokens, ids.shape[1] - 1) + len(ids)
    with tqdm(total=2 * calls, desc="unpatched", unit="call", leave=False) as bar:

        def count_call(*_: Any) -> None:
            bar.update()

        model.register_forward_hook(count_call)
        results = {"unpatched": measure()}
        bar.set_description("patched")
        uncovered = patch(model, on_uncovered="ignore").uncovered
        results["patched"] = measure()
    (_print_json if arguments.json else _print)(arguments, device, results, uncovered)
    return int(not results["patched"][0].is_exact)


def _batch(name: str, model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Left-padded, as prompts are."""
    from transformers import AutoTokenizer

    try:
        rows = AutoTokenizer.from_pretrained(name)(list(_TEXTS)).input_ids
    except Exception:  # a checkpoint's folder often has no tokenizer
        rows = []
    vocabulary = model.get_input_embeddings().num_embeddings
    if not rows or not all(len(row) > 1 and max(row) < vocabulary for row in rows):
        generator = torch.Generator().manual_seed(0)
        rows = [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in (40, 19, 31)]
    length = max(map(len, rows))
    ids = torch.tensor([[0] * (length - len(row)) + row for row in rows])
    return ids, torch.tensor([[0] * (length - len(row)) + [1] * len(row) for row in rows])


Results = dict[str, tuple[DriftReport, float]]


def _print(
    arguments: argparse.Namespace, device: torch.device, results: Results, uncovered: dict[str, str]
) -> None:
    print_environment(device)
    print(f"{arguments.model} in {arguments.dtype}: log-probs of decode and of one pass\n")
    rows = [
        [
            name,
            f"{report.drift.differing:.0%} of {report.drift.tokens}",
            f"{report.drift.largest:.2g}",
            f"{report.drift.kl:.2g}",
            f"{seconds:.1f}",
            report.module or "-",
        ]
        for name, (report, seconds) in results.items()
    ]
    print_table(["model", "differ", "largest", "KL", "seconds", "drift starts in"], rows)
    print("\nUncovered:", *summary(uncovered) or ["nothing"], sep="\n  " if uncovered else " ")


def _print_json(
    arguments: argparse.Namespace, device: torch.device, results: Results, uncovered: dict[str, str]
) -> None:
    runs = {
        name: asdict(report.drift) | {"module": report.module, "seconds": seconds}
        for name, (report, seconds) in results.items()
    }
    given = {"model": arguments.model, "dtype": arguments.dtype}
    print_json({"environment": environment(device), **given, **runs, "uncovered": uncovered})


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def _fail(message: str) -> int:
    print(f"samebits drift: {message}", file=sys.stderr)
    return 2
