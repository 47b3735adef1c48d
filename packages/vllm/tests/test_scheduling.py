"""Whatever vLLM's scheduler does with a request, its tokens and log-probs stay."""

import pytest
import torch
from tiny_models import sequences
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from samebits.core.testing import assert_same_bits

from .checkpoints import KINDS, load
from .engines import engine, generate, mixed_prompts, sampled_logprobs, training_logprobs, watch

# gpt-oss has a window, whose pages are freed, and Kimi Linear the other delta rule.
CACHES = [*KINDS, "gpt_oss", "kimi_linear"]


def tokens(outputs):
    return [list(x.outputs[0].token_ids) for x in outputs]


@pytest.mark.parametrize("family", CACHES)
def test_a_cached_prefix(family, checkpoint, device):
    folder = checkpoint(family)
    shared, *ends = sequences(70, 3, 20)
    prompts = [torch.cat([shared, end]) for end in ends]
    with engine(folder) as llm:
        cold = generate(llm, prompts[:1], seed=1)
        warm = generate(llm, prompts, seed=1)
    assert cold[0].num_cached_tokens == 0
    assert warm[0].num_cached_tokens >= 32
    assert tokens(warm[:1]) == tokens(cold)
    assert_same_bits(sampled_logprobs(warm), training_logprobs(load(folder, device), warm))


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_preemption(family, prefix_caching, checkpoint, device):
    folder = checkpoint(family)
    # A page of 48 tokens holds every backend's state. Each sequence outgrows its first.
    few_pages = {"block_size": 48, "max_model_len": 64}
    few_pages["num_gpu_blocks_override"] = 4 if family == "qwen3" else 6
    with (
        engine(folder, **few_pages, enable_prefix_caching=prefix_caching) as llm,
        watch(Scheduler, "_preempt_request") as preempt,
    ):
        outputs = generate(llm, sequences(46, 44, 45), max_tokens=9)
    assert preempt.called
    assert_same_bits(sampled_logprobs(outputs), training_logprobs(load(folder, device), outputs))


@pytest.mark.parametrize("family", KINDS)
def test_a_seeded_request_is_the_same_alone_eagerly_and_in_graphs(family, checkpoint, device):
    folder, prompts, seeds = checkpoint(family), mixed_prompts(), [1, 2, 3, 4, 5]
    options = {"temperature": [0.7, 1, 0, 1.3, 0.7], "top_k": [0, 9, 0, 0, 0], "seed": seeds}
    with engine(folder, enforce_eager=True, max_num_seqs=1, max_num_batched_tokens=256) as llm:
        alone = generate(llm, prompts, **options)
        reseeded = generate(llm, prompts[:1], temperature=0.7, seed=6)
    assert tokens(reseeded) != tokens(alone[:1])

    graphs = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 48]}  # prefills too
    with (
        engine(folder, compilation_config=graphs) as llm,
        watch(CudaGraphManager, "run_fullgraph") as replay,
    ):
        together = generate(llm, prompts, **options)
    assert {call.args[1].num_tokens for call in replay.call_args_list} == {4, 48}
    assert tokens(together) == tokens(alone)
    assert_same_bits(sampled_logprobs(together), sampled_logprobs(alone))


def test_decoding_is_captured_by_default_and_survives_vllms_warm_up(checkpoint, device):
    folder = checkpoint("qwen3_5_text")
    with (
        engine(folder, kernel_config={"enable_jit_warmup": True}) as llm,
        watch(CudaGraphManager, "run_fullgraph") as replay,
    ):
        outputs = generate(llm, sequences(1, 1, 1))  # even the first step has one token each
    assert replay.call_count >= 4
    assert_same_bits(sampled_logprobs(outputs), training_logprobs(load(folder, device), outputs))
