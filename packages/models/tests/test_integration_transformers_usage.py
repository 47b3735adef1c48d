"""Ordinary uses of a patched model that are easy to get silently wrong."""

import pytest
import torch
from torch import nn
from transformers import DynamicCache, StaticCache

from samebits.core.testing import assert_same_bits
from samebits.models import UncoveredWarning, patch

from .tiny_models import padded, patched, rollout_and_training, sequences, tiny


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_config_that_asks_for_the_routers_loss(family):
    model = patched(family, output_router_logits=True)
    ids, mask = padded(sequences(9, 4))
    assert model(ids, mask, labels=ids).aux_loss > 0
    model.config.output_router_logits = False  # transformers' loss can't take a decode step
    assert_same_bits(*rollout_and_training(model, ids, mask, tokens=2))


@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_a_mask_of_only_the_new_tokens_is_refused(is_static):
    model, (ids, mask) = patched(), padded(sequences(7))
    cache = StaticCache(model.config, max_cache_len=12) if is_static else DynamicCache()
    model(ids[:, :6], mask[:, :6], past_key_values=cache)
    with pytest.raises(ValueError, match="7 in all, got 1 columns"):
        model(ids[:, 6:], mask[:, 6:], past_key_values=cache)


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
@torch.no_grad()
def test_a_mask_that_is_longer_than_a_dynamic_cache(family):
    model, (ids, mask) = patched(family), padded(sequences(10, 7))
    cache = model(ids[:, :8], mask[:, :8]).past_key_values
    step = model(ids[:, 8:9], mask, past_key_values=cache).logits
    assert_same_bits(step, model(ids, mask).logits[:, 8:9])


def test_a_model_built_from_a_patched_config_does_not_mix_packed_samples():
    source, (ids,) = patched(), sequences(7)
    model = type(source)(source.config).bfloat16()
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), "use_cache": False}
    with pytest.raises(ValueError, match="patch it too"):
        model(ids[None], **packed)
    patch(model, on_uncovered="raise")
    assert_same_bits(model(ids[None], **packed).logits[:, 3:], model(ids[None, 3:]).logits)


@torch.no_grad()
def test_positions_that_do_not_start_at_0_stay_the_models_own():
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = tiny("roberta", dtype=torch.float32, is_decoder=True, **dropouts)
    ids, mask = padded(sequences(7, 7))
    expected = model(ids, mask).logits
    assert "don't start at 0" in " ".join(patch(model, on_uncovered="ignore").uncovered.values())
    torch.testing.assert_close(model(ids, mask).logits, expected, rtol=0, atol=1e-4)


def test_an_unknown_embedding_with_float32_masters_is_named():
    class Shifted(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids + 2)

    model = tiny(tie_word_embeddings=False)
    model.model.embed_tokens = Shifted(100, 128)
    with patch(model, on_uncovered="ignore") as handle:
        assert list(handle.uncovered) == ["model.embed_tokens"]
    assert patch(model.bfloat16()).uncovered == {}


@torch.no_grad()
def test_a_window_that_only_the_cache_follows_is_refused():
    model, batch = patched("llama", sliding_window=4), padded(sequences(7))
    with pytest.raises(ValueError, match="set sliding_window to None"):
        rollout_and_training(model, *batch, tokens=2)
    assert_same_bits(*rollout_and_training(model, *batch, tokens=2, past_key_values=DynamicCache()))


@pytest.mark.parametrize("name", ["model.layers.0.self_attn", "model.norm"])
@torch.no_grad()
def test_the_handle_learns_of_a_forward_that_is_replaced_later(name):
    model, (ids,) = tiny(), sequences(5)
    handle, module = patch(model), model.get_submodule(name)
    module.forward = lambda *args, **kwargs: type(module).forward(module, *args, **kwargs)
    with pytest.warns(UncoveredWarning, match="other code"):
        model(ids[None])
    assert list(handle.uncovered) == [name]


@torch.no_grad()
def test_trainable_tokens_on_a_tied_head_after_the_patch():
    from peft import LoraConfig, get_peft_model

    base, ids = tiny(), sequences(5)[0][None]
    handle, expected = patch(base, on_uncovered="ignore"), base(ids).logits
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3]))
    torch.testing.assert_close(model(ids).logits.float(), expected, rtol=0, atol=0.02)
    assert "lm_head.token_adapter" in handle.uncovered
