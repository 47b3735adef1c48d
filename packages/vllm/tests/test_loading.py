"""Weights that a served model takes, and those that it refuses."""

import pytest
import torch

from samebits.models import fingerprint, patch

from .checkpoints import build, serve


def test_the_text_model_of_a_vision_language_checkpoint():
    """A trainer that loaded it with AutoModelForCausalLM has other names."""
    served, trainer = serve(build("qwen3_5")), build("qwen3_5_text")
    served.loader.load(trainer.state_dict().items())
    patch(trainer)
    assert served.fingerprint() == fingerprint(trainer)


def test_parts_that_are_not_served_are_skipped():
    served = serve(build("qwen3_5"))
    names = ["mtp.fc.weight", "model.visual.pos_embed.weight", "layers.0.rotary_emb.inv_freq"]
    assert served.loader.load((name, torch.ones(3)) for name in names) == set()


@pytest.mark.parametrize(
    ("name", "tensor", "error", "message"),
    [
        ("model.layers.0.mlp.lora_A.weight", torch.ones(2, 128), ValueError, "model doesn't"),
        ("model.layers.7.mlp.gate.weight", torch.ones(8, 128), ValueError, "model doesn't"),
        ("model.layers.0.mlp.experts.8.up_proj.weight", torch.ones(32, 128), ValueError, "8 exp"),
        ("model.norm.weight", torch.ones(1), ValueError, r"as \[1\], expected \[128\]"),
        ("model.layers.0.mlp.experts.3.up_proj.weight", torch.ones(128, 32), ValueError, "32, 128"),
        ("model.norm.weight", torch.ones(128).to(torch.float8_e4m3fn), TypeError, "quantised"),
    ],
)
def test_a_bad_tensor_is_named_and_changes_nothing(name, tensor, error, message):
    served = serve(build("qwen3_moe"))
    with pytest.raises(error, match=f"weights has {name}.*{message}"):
        served.loader.load([(name, tensor)])
    assert not any(x.any() for x in served.backbone.parameters())


def test_a_checkpoint_may_hold_both_tied_weights_if_they_are_equal():
    trainer = build("llama")
    served, weights = serve(trainer), trainer.state_dict()
    assert "lm_head.weight" in served.loader.load(weights.items())
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        served.loader.load((weights | {"lm_head.weight": weights["lm_head.weight"] * 2}).items())


def test_a_weight_counts_as_loaded_with_its_last_piece():
    served, prefix = serve(build("qwen3_moe")), "model.layers.0.mlp.experts"
    pieces = [(f"{prefix}.{at}.down_proj.weight", torch.ones(128, 32)) for at in range(8)]
    assert served.loader.load(pieces[1:] + pieces[1:]) == set()
    assert served.loader.load(pieces[:1]) == {f"{prefix}.down_proj"}


def test_models_that_would_drift_are_refused():
    with pytest.raises(
        ValueError, match=r"model has parts that may drift.*final_logit_softcapping"
    ):
        serve(build("gemma3_text", final_logit_softcapping=30.0))
    with pytest.raises(ValueError, match=r"model has parts that may drift.*self_attn"):
        serve(build("gemma3_text", use_bidirectional_attention=True))

    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    scaled = build("llama", rope_parameters=rope, max_position_embeddings=128)
    serve(scaled, max_length=128)
    with pytest.raises(ValueError, match="max_model_len must be at most 128"):
        serve(scaled, max_length=129)
