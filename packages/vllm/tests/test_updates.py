"""New weights in a running engine."""

import pytest
import torch
from vllm.model_executor.model_loader.checkpoint_weight_patch import (
    CheckpointWeightPatch,
    load_checkpoint_weight_patches,
)
from vllm.model_executor.model_loader.reload import direct

from samebits.core.testing import assert_same_bits
from samebits.models import fingerprint

from .checkpoints import load
from .engines import engine, generate, mixed_prompts, sampled_logprobs, training_logprobs

PROMPTS = mixed_prompts()[:2]


def trained(folder, device):
    model = load(folder, device, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 64
    return model


def assert_serves(llm, trainer):
    llm.reset_prefix_cache()
    outputs = generate(llm, PROMPTS)
    with torch.autocast(trainer.device.type, torch.bfloat16):
        assert_same_bits(sampled_logprobs(outputs), training_logprobs(trainer, outputs))
        assert llm.apply_model(lambda model: model.fingerprint()) == [fingerprint(trainer)]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5", "kimi_linear", "gemma3"])
def test_a_tensor_at_a_time_after_a_deep_sleep(family, checkpoint, device):
    """As TRL sends them: float32 masters, and a tied weight only once."""
    folder = checkpoint(family)
    trainer = trained(folder, device)
    with engine(folder, enable_sleep_mode=True) as llm:
        before = generate(llm, PROMPTS)
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        for name, parameter in trainer.named_parameters():
            llm.apply_model(lambda model, pair=(name, parameter.data): model.load_weights([pair]))
        llm.wake_up(tags=["kv_cache"])
        assert_serves(llm, trainer)
    assert (sampled_logprobs(before) != training_logprobs(trainer, before)).all()


def test_a_light_sleep_keeps_the_weights(checkpoint, device):
    folder = checkpoint("qwen3_5_text")
    with engine(folder, enable_sleep_mode=True) as llm:
        generate(llm, PROMPTS)
        llm.sleep(level=1)
        llm.wake_up()
        assert_serves(llm, load(folder, device))


def test_a_sparse_update_of_tied_weights(checkpoint, device):
    folder = checkpoint("llama")
    trainer, places = load(folder, device), torch.tensor([130, 700], device=device)
    weight = trainer.lm_head.weight.data
    weight.view(-1)[places] = values = torch.tensor([0.5, -1]).to(weight)
    names = "model.embed_tokens.weight", "lm_head.weight"
    patches = [CheckpointWeightPatch(x, weight.shape, weight.dtype, values, places) for x in names]
    with engine(folder) as llm:
        llm.apply_model(lambda model: load_checkpoint_weight_patches(model, patches))
        assert_serves(llm, trainer)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_vllms_own_reload(mode, checkpoint, device, monkeypatch):
    """Its weight transfer, which TRL's server mode uses, brackets the updates in the same way."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, second = checkpoint("kimi_linear"), checkpoint("kimi_linear", initializer_range=0.05)
    with engine(first) as llm:
        assert llm.apply_model(direct.reloads_directly) == [mode == "direct"]
        llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
        assert_serves(llm, load(second, device))
