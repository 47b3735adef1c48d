"""A patched Qwen3.5 whose classes have verl's forwards, on verl's remove-padding batches."""

from functools import partial

import pytest
import torch
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.qwen3_5 import modeling_qwen3_5

from samebits.core.testing import integers
from samebits.core.testing.patches import assert_agree, output_and_gradients
from samebits.linattn.integrations.transformers import patch

from .hybrid_models import logits, tiny

LENGTHS = (6, 2, 5)
TOKENS = 1 + integers((1, sum(LENGTHS)), 0, high=31)


def use_verls_forwards(model, monkeypatch):
    """What its `apply_monkey_patch` does to the text model, but undone after the test."""
    # verl imports this name, which the transformers that it asks for has and later ones don't.
    output_class = "Qwen3_5CausalLMOutputWithPast"
    monkeypatch.setattr(modeling_qwen3_5, output_class, CausalLMOutputWithPast, raising=False)
    from verl.models.transformers import qwen3_5

    layer, block = modeling_qwen3_5.Qwen3_5GatedDeltaNet, modeling_qwen3_5.Qwen3_5DecoderLayer
    monkeypatch.setattr(layer, "forward", qwen3_5.qwen3_5_gated_delta_net_forward)
    monkeypatch.setattr(block, "forward", qwen3_5.qwen3_5_decoder_layer_forward)
    for each, kind in zip(model.model.layers, model.config.layer_types, strict=True):
        each.layer_type = kind  # also renamed since


@pytest.mark.parametrize("verl_first", [True, False])
@pytest.mark.parametrize("offsets", [None, [0, 6, 8, 13, 16]], ids=str)
def test_each_sample_has_its_own_logits_and_gradients(verl_first, offsets, monkeypatch):
    model = tiny()
    expected = output_and_gradients(
        model, lambda: torch.cat([logits(model, x) for x in TOKENS.split(LENGTHS, 1)], 1)
    )
    steps = [partial(patch, model), partial(use_verls_forwards, model, monkeypatch)]
    for step in reversed(steps) if verl_first else steps:
        step()
    model.gradient_checkpointing_enable()
    tokens = torch.nn.functional.pad(TOKENS, (0, 3))  # verl pads with one more sample
    positions = torch.cat([torch.arange(length) for length in (*LENGTHS, 3)]).expand(4, 1, -1)
    batch = {"input_ids": tokens, "attention_mask": None, "position_ids": positions}
    if offsets is not None:
        batch |= dict.fromkeys(["cu_seqlens", "cu_seqlens_cpu"], torch.tensor(offsets))
    got = output_and_gradients(model, lambda: model(**batch, use_cache=False).logits[:, :-3])
    assert_agree(got, expected, 2e-4)


def test_sequence_parallelism_is_refused():
    """verl's Ulysses slices the tokens on their way into the first decoder layer."""
    model = tiny()
    patch(model)
    model.model.layers[0].register_forward_pre_hook(lambda _, args: (args[0][:, :7], *args[1:]))
    with pytest.raises(ValueError, match="sequence parallelism isn't supported"):
        model(TOKENS, cu_seqlens=torch.tensor([0, 13]), use_cache=False)
