"""verl's own extension of vLLM's worker, with the options that its server passes."""

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import VOCABULARY
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from samebits.core.testing import assert_same_bits
from samebits.logprob import selected_logprob
from samebits.models import fingerprint, patch

from .checkpoints import build, load, serve
from .engines import engine, generate, mixed_prompts, sampled_logprobs, training_logits

OPTIONS = {
    "worker_extension_cls": "verl.workers.rollout.vllm_rollout.utils.vLLMColocateWorkerExtension",
    "compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"},
    "load_format": "dummy",
    "enable_sleep_mode": True,
}


def receive(worker, tensors):
    """What verl does with the buckets that come through its socket."""
    for at in range(0, len(tensors), 5):  # so a bucket may end among a layer's experts
        worker._update_weights(tensors[at : at + 5], peft_config=None, base_sync_done=False)
    process_weights_after_loading(worker.get_model(), worker.model_config, worker.device)


@pytest.mark.parametrize(
    ("family", "tokenizer_size"), [("qwen3_moe", VOCABULARY), ("kimi_linear", VOCABULARY - 6)]
)
def test_a_rollout_after_its_update(family, tokenizer_size, checkpoint, device):
    """verl masks the ids that the tokenizer lacks, so a trainer must leave them out too."""
    folder = checkpoint(family)
    with engine(folder, **OPTIONS) as llm:
        llm.collective_rpc("monkey_patch_model", kwargs={"vocab_size": tokenizer_size})
        llm.sleep(level=2)
        llm.wake_up()
        llm.collective_rpc(receive, args=(list(load_file(f"{folder}/model.safetensors").items()),))
        outputs = generate(llm, mixed_prompts()[:3], temperature=0.7)
    trained = [
        selected_logprob(logits[-5:], tokens[-5:], temperature=0.7, vocab_size=tokenizer_size)
        for logits, tokens in training_logits(load(folder, device), outputs)
    ]
    assert_same_bits(sampled_logprobs(outputs), torch.cat(trained))


@pytest.mark.parametrize("family", ["mixtral", "kimi_linear", "gpt_oss"])
def test_experts_as_its_fsdp_engine_sends_them(family):
    """These families' checkpoints have other names."""
    from verl.workers.engine.fsdp.utils import unfuse_moe_params

    trainer = build(family)
    served = serve(trainer)
    served.loader.load(unfuse_moe_params(trainer.state_dict().items(), family))
    patch(trainer)
    assert served.fingerprint() == fingerprint(trainer)
