"""Ordinary uses of a patched model that are easy to get silently wrong."""

import pytest
import torch
from transformers import DynamicCache, StaticCache

from samebits.core.testing import assert_same_bits
from samebits.models import patch

from .tiny_models import padded, patched, rollout_and_training, sequences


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
