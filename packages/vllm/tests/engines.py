"""Starts vLLM, gives it a mixed load, and scores its tokens as a trainer does."""

import gc
from contextlib import contextmanager
from unittest import mock

import torch
from tiny_models import padded, sequences
from transformers import CONFIG_MAPPING
from vllm import LLM, SamplingParams

from samebits.logprob import selected_logprob

OPTIONS = {
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,  # so prompts are cut, and share steps with decoding
    "block_size": 16,
    "kv_cache_memory_bytes": 1 << 23,
    "gpu_memory_utilization": 0.05,
    "logprobs_mode": "processed_logprobs",
    "kernel_config": {"enable_jit_warmup": False},
}


@contextmanager
def engine(folder, **options):
    gc.freeze()  # vLLM collects many times as it starts, for a second each
    llm = LLM(folder, **OPTIONS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        vars(llm).clear()  # a process has one engine's groups at a time, until that one is freed
        CONFIG_MAPPING._extra_content.clear()  # vLLM has put its own classes there
        gc.unfreeze()
        gc.collect()


def watch(cls, method):
    return mock.patch.object(cls, method, autospec=True, side_effect=getattr(cls, method))


def requests(prompts, **options):
    """An option that is a list has a value for each prompt."""
    options = {"max_tokens": 5, "logprobs": 0, "ignore_eos": True} | options
    each = [
        {name: x[at] if isinstance(x, list) else x for name, x in options.items()}
        for at in range(len(prompts))
    ]
    return [{"prompt_token_ids": x.tolist()} for x in prompts], [SamplingParams(**x) for x in each]


def generate(llm, prompts, **options):
    return llm.generate(*requests(prompts, **options), use_tqdm=False)


def mixed_prompts():
    """More than fit at once. One crosses a delta rule's chunk while it decodes."""
    return sequences(5, 62, 1, 33, 17)


def sampled_logprobs(outputs):
    completions = [x.outputs[0] for x in outputs]
    pairs = [pair for x in completions for pair in zip(x.logprobs, x.token_ids, strict=True)]
    return torch.tensor([reported[token].logprob for reported, token in pairs])


@torch.no_grad()
def _logits_and_tokens(model, outputs):
    rows = [torch.tensor([*x.prompt_token_ids, *x.outputs[0].token_ids]) for x in outputs]
    ids, _ = padded(rows, "right")
    logits = model(ids.to(model.device), use_cache=False).logits.float()
    return [(x[: len(row) - 1], row[1:].to(x.device)) for x, row in zip(logits, rows, strict=True)]


def training_logits(model, outputs):
    """For each request, those that predict its tokens from the second on, from one padded batch."""
    return [(logits.cpu(), tokens.cpu()) for logits, tokens in _logits_and_tokens(model, outputs)]


def training_logprobs(model, outputs, temperature=1.0):
    """Of the sampled tokens. `temperature` may be a list."""
    temperatures = temperature if isinstance(temperature, list) else [temperature] * len(outputs)
    scored = zip(_logits_and_tokens(model, outputs), temperatures, outputs, strict=True)
    return torch.cat(
        [
            selected_logprob(*pair, temperature=t or 1.0)[-len(x.outputs[0].token_ids) :]
            for pair, t, x in scored
        ]
    ).cpu()
