"""The ways of running a model under which a token's logits keep their bits."""

import copy
from itertools import accumulate, product

import pytest
import torch
from transformers import DynamicCache

from samebits.core.testing import assert_same_bits
from samebits.core.testing.patches import output_and_gradients
from samebits.models import find_drift, patch

from .tiny_models import (
    FAMILIES,
    KINDS,
    alone,
    assert_exact,
    each_kind,
    generate,
    padded,
    patched,
    rollout_and_training,
    sequences,
    tiny,
)


def counted(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


@each_kind
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(family, side, device):
    ids, mask = padded(sequences(19, 1, 8, device=device), side)
    model = tiny(family, device)
    with pytest.raises(AssertionError):
        assert_exact(model, model(padded([*ids, ids[0]], length=70)[0]).logits[:3, -19:], ids)
    patch(model)
    assert_exact(model, model(ids, attention_mask=mask).logits, ids)
    assert_exact(model, model(ids, mask.bool(), counted(mask)).logits, ids)


@each_kind
def test_padding_between_tokens(family, device):
    (first, _), (second, _) = (padded(sequences(*x, device=device)) for x in [(9, 3), (2, 12)])
    ids, model = torch.cat([first, second], 1), patched(family, device)
    assert_exact(model, model(ids, attention_mask=ids != 0).logits, ids)


def test_padding_that_is_decoded(device):
    ids = torch.tensor([[0, 0, 5, 6, 0, 7, 8], [3, 4, 5, 0, 0, 0, 9]], device=device)
    assert find_drift(patched("qwen3_next", device), ids, ids != 0).is_exact


@each_kind
@pytest.mark.parametrize("mark", ["position_ids", "cu_seq_lens_q", "seq_idx"])
def test_packing(family, mark, device):
    lengths = (9, 1, 14)
    rows, model = sequences(*lengths, device=device), patched(family, device)
    marks = {
        "position_ids": torch.cat([torch.arange(n) for n in lengths])[None],
        "cu_seq_lens_q": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        "seq_idx": torch.arange(3).repeat_interleave(torch.tensor(lengths))[None],
    }
    ids, expected = torch.cat(rows)[None], alone(model, rows)
    assert not torch.equal(model(ids).logits[0], expected)
    assert_same_bits(model(ids, **{mark: marks[mark].to(device)}).logits[0].detach(), expected)


WAYS = {"cache_implementation": "static", "prefill_chunk_size": 4, "use_cache": False}
CASES = list(product(KINDS, WAYS))
if "kimi_linear" not in FAMILIES:  # such an old transformers has no static cache for hybrids
    CASES.remove(("qwen3_next", "cache_implementation"))


@pytest.mark.parametrize(("family", "way"), CASES)
def test_ways_to_generate(family, way, device):
    options = {way: WAYS[way]}
    batch = padded(sequences(13, 2, 5, device=device))
    assert_same_bits(*rollout_and_training(patched(family, device), *batch, tokens=6, **options))


def test_a_sliding_cache_past_several_tiles(device):
    """Its keys lie in other columns than training's, and must fall in the same tiles."""
    model = patched("mistral", device, sliding_window=100, num_hidden_layers=1)
    batch = padded(sequences(300, 170, device=device))
    assert_same_bits(*rollout_and_training(model, *batch, tokens=3))


@each_kind
def test_a_later_turn_on_the_same_cache(family, device):
    model = patched(family, device)
    cache = DynamicCache(config=model.config if family == "qwen3_next" else None)
    first = generate(model, *padded(sequences(7, 3, device=device)), 3, past_key_values=cache)
    ids = torch.cat([first.sequences, padded(sequences(2, 6, device=device))[0]], 1)
    assert_same_bits(*rollout_and_training(model, ids, ids != 0, tokens=3, past_key_values=cache))


def test_a_sliding_cache_that_padding_has_emptied_is_refused():
    model = patched("mistral")
    ids = torch.tensor([[3] * 8 + [0] * 5 + [4]])
    cache = DynamicCache(config=model.config)
    model(ids[:, :-1], attention_mask=ids[:, :-1] != 0, past_key_values=cache)
    with pytest.raises(ValueError, match="sliding cache has dropped keys"):
        model(ids[:, -1:], attention_mask=ids != 0, past_key_values=cache)


@each_kind
def test_beam_search(family, device):
    model, batch = patched(family, device), padded(sequences(7, 3, device=device))
    found = generate(model, *batch, tokens=5, do_sample=False, num_beams=3, output_scores=True)
    steps = torch.stack(found.logits)[torch.arange(5, device=device), found.beam_indices]
    with torch.no_grad():
        training = model(found.sequences, attention_mask=found.sequences != 0).logits
    assert_same_bits(steps, training[:, -6:-1])


@each_kind
def test_training_mode_gradients_and_checkpointing(family, device):
    model, (ids, mask) = patched(family, device), padded(sequences(11, 6, device=device))

    def run():
        return model(ids, attention_mask=mask, use_cache=False).logits * mask[..., None]

    with torch.inference_mode():
        inferred = run()
    expected = output_and_gradients(model.train(), run)
    assert_same_bits(expected["output"], inferred)
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same_bits(output_and_gradients(model, run), expected)


@pytest.mark.parametrize(
    "family",
    sorted(FAMILIES.keys() & {"gemma3_text", "gpt_oss", "qwen3_next", "olmo", "kimi_linear"}),
)
def test_float32_masters_equal_their_copy(family, device):
    masters, ids = tiny(family, device, torch.float32), padded(sequences(15, 15, device=device))[0]
    narrow = copy.deepcopy(masters).bfloat16()

    def under_autocast():
        with torch.autocast(device.type, torch.bfloat16):
            return masters(ids).logits

    assert not torch.equal(under_autocast(), narrow(ids).logits)
    patch(narrow)
    with patch(masters):
        assert_same_bits(under_autocast(), narrow(ids).logits)
        under_autocast().sum().backward()
    assert {x.grad.dtype for x in masters.parameters()} == {torch.float32}
    with patch(masters, dtype=torch.bfloat16):
        assert_same_bits(masters(ids).logits, narrow(ids).logits)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types(dtype):
    batch = padded(sequences(13, 4))
    assert_same_bits(*rollout_and_training(patched("qwen3_next", dtype=dtype), *batch, tokens=4))


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora(patch_first):
    from peft import LoraConfig, get_peft_model

    base, batch = tiny(), padded(sequences(13, 4))
    handle = patch(base) if patch_first else None
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    handle = handle or patch(model, on_uncovered="raise")
    rollout, training = rollout_and_training(model, *batch)
    assert_same_bits(rollout, training)
    with torch.autocast("cpu", torch.bfloat16):  # the adapters are float32
        assert_same_bits(rollout_and_training(model, *batch)[1], rollout)
    with model.disable_adapter():
        assert_same_bits(model(*batch).logits, patched()(*batch).logits)
    handle.undo()
    assert not any("forward" in vars(module) for module in model.modules())
    assert not torch.equal(*rollout_and_training(model, *batch))
