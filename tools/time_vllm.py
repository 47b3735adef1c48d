"""Times vLLM as it is, in its batch-invariant mode, and with samebits, each in its own process.

The models have real shapes, and the same random weights in each mode, since an MoE's time follows
its routing. No mode is compiled, and each decodes in graphs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tables import Row, Table, add_output_option
from time_models import MODELS
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

LAYERS = {"Qwen3-8B": 36, "Qwen3-30B-A3B": 48, "Qwen3.5": 32}
MODES = {
    "normal": {},
    "invariant": {"VLLM_BATCH_INVARIANT": "1"},
    "samebits": {"SAMEBITS_VLLM": "1", "SAMEBITS_BACKEND": "cuda"},
}
ON_THIS_MACHINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
ON_THIS_MACHINE |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # so that weights can be handed over
RESULT = "result: "


def save_config(name: str, folder: str, layers: int | None) -> None:
    family, sizes = MODELS[name]
    config = AutoConfig.for_model(family, **sizes, num_hidden_layers=layers or LAYERS[name])
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]
    config.save_pretrained(folder)


def random_weights(model: Any, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that transformers would give a model on the meta device, made a module at a time."""
    for prefix, module in model.named_modules():
        if any(True for _ in module.parameters(recurse=False)):
            torch.manual_seed(zlib.crc32(prefix.encode()))
            model._init_weights(module.to_empty(device=device, recurse=False))
            yield from module.named_parameters(prefix, recurse=False)
            module.to_empty(device="meta", recurse=False)


def measure(options: argparse.Namespace) -> dict[str, Any]:
    config = AutoConfig.from_pretrained(options.run)  # before vLLM registers its own classes
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)

    from vllm import LLM, SamplingParams

    llm = LLM(
        options.run,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=2 * options.prompt_tokens,
        max_num_seqs=max(options.batches),
        enable_prefix_caching=False,
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        **options.engine,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    llm.apply_model(lambda model: model.load_weights(random_weights(empty, device)))
    torch.manual_seed(0)
    sampling = SamplingParams(max_tokens=options.new_tokens, ignore_eos=True, logprobs=0)

    def milliseconds(batch: int) -> float:
        prompts = torch.randint(config.vocab_size, (batch, options.prompt_tokens)).tolist()
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False)
        return (time.perf_counter() - start) * 1e3

    milliseconds(2)  # compiles what the warm-up didn't
    times = [
        statistics.median(milliseconds(batch) for _ in range(options.repeats))
        for batch in options.batches
    ]
    return {"times": times, "tokens": llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens}


def measure_apart(folder: str, mode: str) -> dict[str, Any] | None:
    """None if the engine failed, as the invariant mode does on hybrids. stderr has the reason."""
    unset = {"SAMEBITS_VLLM": "0", "VLLM_BATCH_INVARIANT": "0"}
    environment = os.environ | ON_THIS_MACHINE | IN_ONE_PROCESS | unset | MODES[mode]
    command = [sys.executable, __file__, *sys.argv[1:], f"--run={folder}"]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.partition(RESULT)[2].splitlines()[0]) if RESULT in printed else None


def rows_of(name: str, results: dict[str, Any], batches: list[int]) -> Iterator[Row]:
    normal = results.get("normal")
    for mode, result in results.items():
        times = result["times"] if result else []
        ratios = [x / y for x, y in zip(times, normal["times"], strict=False)] if normal else ""
        yield {
            "Model": name,
            "Run": mode,
            f"ms at batch {' / '.join(map(str, batches))}": times or "failed",
            "Of normal": ratios,
            "Cached tokens": result["tokens"] if result else "",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="or folders with a config")
    parser.add_argument("--modes", nargs="+", default=list(MODES), choices=MODES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 128])
    parser.add_argument("--layers", type=int, help="default: the real model's")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--new-tokens", type=int, default=160)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--engine", type=json.loads, default={}, help="more options, as JSON")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    add_output_option(parser)
    options = parser.parse_args()
    if options.run:
        print(RESULT + json.dumps(measure(options)), flush=True)
        return
    table = Table("vllm", options.output)
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = name if Path(name).is_dir() else scratch
            if folder is scratch:
                save_config(name, folder, options.layers)
            results = {mode: measure_apart(folder, mode) for mode in options.modes}
        for row in rows_of(name, results, options.batches):
            table.add(row)


if __name__ == "__main__":
    main()
