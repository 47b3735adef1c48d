"""Every architecture that the plug-in accepts, from its checkpoint."""

import pytest
import torch
from safetensors.torch import save_file

from samebits.core.testing import assert_same_bits
from samebits.models import fingerprint
from samebits.vllm.architectures import MODEL_CLASSES

from .checkpoints import ALL_FAMILIES, build, load
from .engines import engine, generate, mixed_prompts, sampled_logprobs, training_logprobs


def test_these_are_all_the_architectures():
    assert {type(build(family)).__name__ for family in ALL_FAMILIES} == MODEL_CLASSES.keys()


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_logprobs_are_the_trainers(family, checkpoint, device):
    folder = checkpoint(family)
    with engine(folder) as llm:
        outputs = generate(llm, mixed_prompts(), temperature=0.7)
        (served,) = llm.apply_model(lambda model: model.fingerprint())
        llm.llm_engine.vllm_config.__post_init__()  # as an engine in its own process checks again
    trainer, unpatched = load(folder, device), load(folder, device, patched=False)
    sampled = sampled_logprobs(outputs)
    assert_same_bits(sampled, training_logprobs(trainer, outputs, 0.7))
    assert served == fingerprint(trainer)

    close = training_logprobs(unpatched, outputs, 0.7)
    assert (close != sampled).float().mean() > 0.5
    assert (close - sampled).abs().median() < 0.05
    assert served != fingerprint(unpatched)


def test_mistrals_second_copy_of_the_weights_is_left(checkpoint, device):
    folder = checkpoint("mistral")
    save_file({"norm.weight": torch.ones(128)}, f"{folder}/consolidated.safetensors")
    with engine(folder) as llm:
        (served,) = llm.apply_model(lambda model: model.fingerprint())
    assert served == fingerprint(load(folder, device))


def test_float16_from_float32_masters(checkpoint, device):
    folder = checkpoint("qwen3_next", dtype=torch.float32)
    with engine(folder, dtype="float16") as llm:
        outputs = generate(llm, mixed_prompts()[:2])
    with torch.autocast(device.type, torch.float16):
        trained = training_logprobs(load(folder, device, dtype=torch.float32), outputs)
    assert_same_bits(sampled_logprobs(outputs), trained)


def test_overrides_of_the_config_apply(checkpoint, device):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    folder = checkpoint("qwen3", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    rope = {"rope_parameters": yarn | {"rope_theta": 500.0}}
    with engine(folder, hf_overrides={"rope_parameters": yarn}) as llm:
        (served,) = llm.apply_model(lambda model: model.fingerprint())
    assert served == fingerprint(load(checkpoint("qwen3", **rope), device))
    assert served != fingerprint(load(folder, device))


@pytest.mark.parametrize(("family", "neutral"), [("qwen3_moe", 1), ("gemma3_text", 0)])
def test_dummy_weights_leave_norms_neutral_as_in_vllms_own_models(family, neutral, checkpoint):
    with engine(checkpoint(family), load_format="dummy", enforce_eager=True) as llm:
        (weights,) = llm.apply_model(lambda model: dict(model.named_parameters()))
    constant = {name for name, x in weights.items() if (x == neutral).all()}
    assert constant == {name for name in weights if "norm" in name} != set()
