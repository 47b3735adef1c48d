"""GRPO with verl's FSDP engine, loss and vLLM worker, in one process and without Ray.

    SAMEBITS_VLLM=1 VERL_USE_EXTERNAL_MODULES=use_samebits python grpo_with_verl.py

This file doesn't import samebits: the two variables turn it on, as they would in verl's own
trainer. Without the second, the trainer keeps its own kernels and the ratio isn't 1.
"""

import argparse
import os
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.config import CheckpointConfig
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage
from verl.utils.tensordict_utils import assign_non_tensor
from verl.workers.config import ActorConfig, FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
from verl.workers.engine.fsdp import FSDPEngineWithLMHead
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import no_padding_2_padding
from vllm import LLM, SamplingParams

PROMPTS = ["2 3 5 7 11 13", "10 20 30"]
GROUP, TEMPERATURE = 4, 0.7


def start_vllm(model: HFModelConfig) -> LLM:
    """With the options that verl's rollout server passes."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the trainer shares its process group
    llm = LLM(
        model.local_path,
        dtype="bfloat16",
        load_format="dummy",  # the weights come from the trainer
        logprobs_mode="processed_logprobs",
        worker_extension_cls="verl.workers.rollout.vllm_rollout.utils.vLLMColocateWorkerExtension",
        max_model_len=128,
        max_num_seqs=len(PROMPTS) * GROUP,
        gpu_memory_utilization=0.3,
    )
    llm.collective_rpc("monkey_patch_model", kwargs={"vocab_size": len(model.tokenizer)})
    return llm


def start_trainer(model: HFModelConfig) -> FSDPEngineWithLMHead:
    engine = FSDPEngineWithLMHead(
        model,
        FSDPEngineConfig(strategy="fsdp2"),
        FSDPOptimizerConfig(lr=1e-4),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def send_weights(engine: FSDPEngineWithLMHead, llm: LLM) -> None:
    """verl sends these through a socket, to the same method."""
    weights, _ = engine.get_per_tensor_param()
    llm.collective_rpc("_update_weights", args=(list(weights), None, False))
    llm.reset_prefix_cache()


def jagged(rows: Iterable[Sequence[float]]) -> Tensor:
    return torch.nested.as_nested_tensor([torch.tensor(x) for x in rows], layout=torch.jagged)


def roll_out(llm: LLM, tokens: int) -> TensorDict:
    """A batch in verl's layout. The reward is the share of even tokens."""
    prompts = [prompt for prompt in PROMPTS for _ in range(GROUP)]
    sampling = SamplingParams(temperature=TEMPERATURE, max_tokens=tokens, logprobs=0)
    requests = llm.generate(prompts, sampling, use_tqdm=False)
    answers = [x.outputs[0] for x in requests]
    rows = [[*x.prompt_token_ids, *x.outputs[0].token_ids] for x in requests]
    logprobs = [
        [top[token].logprob for top, token in zip(x.logprobs, x.token_ids, strict=True)]
        for x in answers
    ]
    responses = jagged(x.token_ids for x in answers)
    padded = responses.to_padded_tensor(-1, (len(rows), tokens))
    mask = padded >= 0
    rewards = (padded % 2 == 0) / mask.sum(1, keepdim=True)
    advantages, _ = compute_grpo_outcome_advantage(rewards, mask, np.array(prompts))
    tensors = {
        "prompts": jagged(x.prompt_token_ids for x in requests),
        "responses": responses,
        "input_ids": jagged(rows),
        "position_ids": jagged(range(len(row)) for row in rows),
        "rollout_log_probs": jagged(logprobs).to_padded_tensor(0.0, padded.shape),
        "response_mask": mask,
        "loss_mask": mask,
        "advantages": advantages,
    }
    batch = TensorDict(tensors, [len(rows)])
    assign_non_tensor(
        batch,
        temperature=TEMPERATURE,
        max_response_len=tokens,
        global_batch_size=len(rows),
        use_dynamic_bsz=False,
        micro_batch_size_per_gpu=GROUP,
    )
    return batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=32, help="the most in a response")
    options = parser.parse_args()

    # verl's default attention would need flash-attn. The patch replaces either.
    model = HFModelConfig(path=options.model, override_config={"attn_implementation": "sdpa"})
    llm = start_vllm(model)
    engine = start_trainer(model)
    actor = ActorConfig(strategy="fsdp2", rollout_n=GROUP, ppo_micro_batch_size_per_gpu=GROUP)

    for step in range(1, options.steps + 1):
        send_weights(engine, llm)
        batch = roll_out(llm, options.tokens)
        with engine.eval_mode():
            scored = engine.infer_batch(batch)["model_output"]["log_probs"]
        batch["old_log_probs"] = no_padding_2_padding(scored, batch).cpu()
        with engine.train_mode():
            metrics = engine.train_batch(batch, partial(ppo_loss, actor))["metrics"]

        difference = (batch["old_log_probs"] - batch["rollout_log_probs"])[batch["response_mask"]]
        print(
            f"step {step}: ratio from {difference.exp().min().item()!r} "
            f"to {difference.exp().max().item()!r}, "
            f"{difference.count_nonzero()} of {len(difference)} log-probs differ, "
            f"gradient norm {metrics['grad_norm']:.3g}"
        )


if __name__ == "__main__":
    main()
