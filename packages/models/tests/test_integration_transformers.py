"""Each family: it stays the same model, and loses its drift."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from samebits.core import trace, use_backend
from samebits.core.testing import assert_same_bits
from samebits.core.testing.patches import assert_patch_keeps_the_model
from samebits.models import find_drift, patch

from .tiny_models import FAMILIES, SIZES, each_family, padded, rollout_and_training, sequences, tiny

# Families that no code or other test here names.
UNNAMED = {
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.3},
    "starcoder2": {},
    "glm4": {"head_dim": 64},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gemma2": {"head_dim": 64, "sliding_window": 6, "final_logit_softcapping": None},
}


def assert_keeps_the_model(model):
    ids, mask = padded(sequences(11, 7))

    def run():
        return model(ids, attention_mask=mask, use_cache=False).logits[mask != 0]

    model.train()
    return assert_patch_keeps_the_model(
        model, run, lambda: patch(model, on_uncovered="raise"), 2e-4
    )


def assert_loses_its_drift(model):
    batch = padded(sequences(13, 4, 9, device=model.device))
    # In 16 bits, a model this small may round its drift away.
    assert not torch.equal(*rollout_and_training(copy.deepcopy(model).float(), *batch))
    assert patch(model).uncovered == {}
    assert_same_bits(*rollout_and_training(model, *batch))
    assert find_drift(model, *batch, decoded_tokens=3).is_exact


@each_family
def test_outputs_and_gradients_are_the_unpatched_models(family):
    assert {"linear", "attention"} <= assert_keeps_the_model(tiny(family, dtype=torch.float32))


@each_family
def test_generate_equals_training(family, device):
    assert_loses_its_drift(tiny(family, device))


@pytest.mark.gpu
@each_family
@pytest.mark.parametrize("named", [None, "triton"], ids=["cuda", "triton"])
@torch.no_grad()
def test_real_widths_past_2048_tokens(family, named):
    """A config's defaults are a published model's sizes. Phi-3's heads of 96 always take Triton."""
    kept = ("layer_types", "vocab_size", "num_hidden_layers", "pad_token_id", "eos_token_id")
    sizes = {x: y for x, y in (SIZES | FAMILIES[family]).items() if x in kept}
    if family != "mixtral":  # which has 8
        sizes |= {x: 16 for x in ("num_experts", "num_local_experts") if x in FAMILIES[family]}
    config = AutoConfig.for_model(family, **sizes, bos_token_id=None, max_position_embeddings=4096)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    batch = padded(sequences(2100, 1023, 5, device="cuda"))
    assert not torch.equal(*rollout_and_training(model, *batch, tokens=3))
    with patch(model, on_uncovered="raise"), use_backend(named), trace() as records:
        assert_same_bits(*rollout_and_training(model, *batch, tokens=4))
    others = {x.op for x in records if x.backend != (named or "cuda")}
    assert others == ({"attention"} if (family, named) == ("phi3", None) else set())
    del model
    torch.cuda.empty_cache()


@pytest.mark.parametrize("family", UNNAMED)
def test_a_family_of_known_parts(family):
    assert_keeps_the_model(tiny(family, dtype=torch.float32, **UNNAMED[family]))
    assert_loses_its_drift(tiny(family, dtype=torch.float32, **UNNAMED[family]))
