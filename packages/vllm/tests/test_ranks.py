"""Tensor parallelism changes no bit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from samebits.core.testing import assert_same_bits
from samebits.models import fingerprint
from samebits.vllm.served.ranks import Ranks

from .checkpoints import ALL_FAMILIES, load, serve
from .engines import engine, generate, mixed_prompts, sampled_logprobs, training_logprobs


def in_threads(models):
    """Each rank's fingerprint, with the ranks as threads that share one device."""
    with ThreadPoolExecutor(len(models)) as threads:
        return list(threads.map(lambda model: model.fingerprint(), models))


def thread_ranks(size):
    parts, barrier = [None] * size, threading.Barrier(size, timeout=300)

    def all_gather(rank, part):
        parts[rank] = part
        barrier.wait()
        whole = torch.cat(parts, -1)
        barrier.wait()
        return whole

    return [Ranks(rank, size, lambda x, rank=rank: all_gather(rank, x)) for rank in range(size)]


def count_values(model):
    return sum(x.numel() for x in model.backbone.layers.parameters())


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_the_ranks_shards(family, checkpoint, device):
    folder = checkpoint(family)
    trainer, tensors = load(folder, device), load_file(f"{folder}/model.safetensors").items()
    whole = count_values(serve(trainer))
    for size in (2, 4):
        models = [serve(trainer, ranks) for ranks in thread_ranks(size)]
        for model in models:
            model.loader.load(tensors)
            assert count_values(model) < whole * (1 / size + 0.15)
        assert in_threads(models) == [fingerprint(trainer)] * size


def test_a_size_that_cuts_a_head_is_refused(checkpoint):
    trainer = load(checkpoint("qwen3_5_text", linear_num_value_heads=2))
    with pytest.raises(ValueError, match="tensor_parallel_size must divide a layer's 2 heads"):
        serve(trainer, Ranks(0, 4))


@pytest.mark.parametrize(("family", "size"), [("gpt_oss", 2), ("qwen3_next", 4)])
def test_ranks_as_processes(family, size, checkpoint, monkeypatch):
    folder, prompts, seeds = checkpoint(family), mixed_prompts(), [1, 2, 3, 4, 5]
    with engine(folder) as llm:
        one = generate(llm, prompts, seed=seeds)
    monkeypatch.delenv("SAMEBITS_VLLM")  # as for Ray's workers, which get only vLLM's variables
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    with engine(folder, tensor_parallel_size=size) as llm:
        several = generate(llm, prompts, seed=seeds)
    assert_same_bits(sampled_logprobs(several), sampled_logprobs(one))
    assert_same_bits(sampled_logprobs(several), training_logprobs(load(folder), several))
