"""`vllm serve` and TRL, each in a process of its own."""

import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from openai import OpenAI
from tiny_models import sequences

from samebits.core.testing import assert_same_bits
from samebits.logprob import selected_logprob
from samebits.models import fingerprint

from .checkpoints import load

EXAMPLE = Path(__file__).parents[1] / "examples/grpo_with_trl.py"
STEP = r"ratio from (\S+) to (\S+), largest log-prob difference (\S+), gradient norm (\S+)"


@contextmanager
def server(folder, log, device):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = (
        f"{sys.executable} -m vllm.entrypoints.cli.main serve {folder} "
        f"--host 127.0.0.1 --port {port} "
        "--served-model-name tiny --logprobs-mode processed_logprobs --max-model-len 256 "
        "--max-num-seqs 4 --max-num-batched-tokens 48 "
        "--gpu-memory-utilization 0.05 --kernel-config.enable_jit_warmup=false"
    )
    if device.type == "cpu":  # on a GPU, vLLM measures the memory and grows its cache into it
        command += " --kv-cache-memory-bytes 8388608"
    with (
        log.open("w") as output,
        subprocess.Popen(command.split(), stdout=output, stderr=output) as process,
    ):
        try:
            while "Application startup complete" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.5)
            yield OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        finally:
            process.terminate()


def test_concurrent_requests_to_a_server(checkpoint, tmp_path, device):
    folder, prompts = checkpoint("qwen3_5"), sequences(5, 62, 1, 33, 17, 9)
    with (
        server(folder, tmp_path / "log", device) as client,
        ThreadPoolExecutor(len(prompts)) as threads,
    ):

        def complete(prompt):
            extra = {"return_token_ids": True, "ignore_eos": True}
            options = {"max_tokens": 6, "temperature": 0.7, "logprobs": 0, "extra_body": extra}
            return client.completions.create(model="tiny", prompt=prompt.tolist(), **options)

        replies = [x.choices[0] for x in threads.map(complete, prompts)]

    trainer = load(folder, device)
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = torch.tensor([*prompt, *reply.token_ids], device=device)
        with torch.no_grad():
            trained = selected_logprob(trainer(ids[None]).logits[0, :-1], ids[1:], temperature=0.7)
        assert_same_bits(torch.tensor(reply.logprobs.token_logprobs), trained[-6:].cpu())
    logged = re.findall(r"samebits is on.*fingerprint is (\w+)", (tmp_path / "log").read_text())
    assert logged == [fingerprint(trainer)]


@pytest.mark.parametrize("patched", [True, False])
def test_the_trl_example(patched, checkpoint, device):
    steps = 3 if patched else 1
    options = f"--model {checkpoint('qwen3')} --steps {steps} --tokens 6" + " --unpatched" * (
        not patched
    )
    small_cache = {"VLLM_CPU_KVCACHE_SPACE": "1"} if device.type == "cpu" else {}
    example = subprocess.run(
        [sys.executable, EXAMPLE, *options.split()],
        env=os.environ | small_cache,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    printed = example.stdout
    assert example.returncode == 0, printed
    assert printed.count("samebits is on") == 1
    found = [tuple(map(float, line)) for line in re.findall(STEP, printed)]
    assert len(found) == steps
    for least, most, difference, gradient_norm in found:
        assert ((least, most, difference) == (1, 1, 0)) == patched
        assert gradient_norm > 0  # so the next step's weights are new
