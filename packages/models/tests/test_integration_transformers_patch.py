"""The handle, what is left uncovered, and what is refused."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from samebits.core.patching import PatchError
from samebits.core.testing import assert_same_bits
from samebits.linattn.integrations.transformers import patch as patch_linattn
from samebits.models import UncoveredWarning, patch
from samebits.swiglu.integrations.transformers import patch as patch_swiglu

from .tiny_models import FAMILIES, SIZES, padded, patched, rollout_and_training, sequences, tiny

BATCH = padded(sequences(9, 4))


@torch.no_grad()
def logits(model):
    return model(*BATCH).logits[BATCH[1] != 0]


def attributes(model):
    return [{x: id(y) for x, y in vars(module).items()} for module in model.modules()]


def test_undo_restores_the_model_and_keeps_changes_to_its_config():
    model = tiny("qwen3_next")
    expected, before, saved = logits(model), attributes(model), model.config.to_dict()
    handle = patch(model)
    assert model.config.to_dict() == saved
    assert not torch.equal(logits(model), expected)
    model.config.use_cache = False
    handle.undo()
    assert attributes(model) == before
    assert_same_bits(logits(model), expected)
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "sdpa")


def test_a_model_that_shares_the_config_stays_as_it_is():
    model = tiny()
    other = type(model)(model.config)
    expected = logits(other)
    patch(model)
    assert_same_bits(logits(other), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stays_patched(duplicate):
    model = tiny("gpt_oss")
    unpatched, handle = logits(model), patch(model)
    expected, other = logits(model), duplicate(model)
    handle.undo()
    assert_same_bits(logits(other), expected)
    patch(other).undo()
    assert_same_bits(logits(other), unpatched)


@pytest.mark.parametrize("older", [patch_swiglu, patch_linattn])
@pytest.mark.parametrize("older_first", [False, True])
def test_with_an_operators_own_patch(older, older_first):
    model = tiny("qwen3_5_text")
    with older(model):
        only_older = logits(model)
    with patch(model):
        whole = logits(model)
    first, second = (each(model) for each in ((older, patch) if older_first else (patch, older)))
    assert_same_bits(logits(model), whole)
    first.undo()
    assert_same_bits(logits(model), whole if older_first else only_older)
    second.undo()
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_model_without_weights_can_be_patched():
    source, config = patched("gpt_oss"), tiny("gpt_oss").config
    with torch.device("meta"):
        model = type(source)(config).bfloat16()
    assert patch(model).uncovered == {}
    model.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert_same_bits(logits(model.eval()), logits(source))


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(-1, keepdim=True)


class Int8Linear(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.in_features = self.out_features = width
        self.weight = nn.Parameter(torch.eye(width, dtype=torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.to(x.dtype)


def with_unknown_parts():
    model = tiny()
    model.model.norm = Centred()
    model.model.layers[0].self_attn.o_proj = Int8Linear(128)
    model.model.layers[1].mlp = nn.Sequential(model.model.layers[1].mlp, nn.Dropout(0.1).eval())
    model.lm_head.forward = partial(nn.functional.linear, weight=model.lm_head.weight)
    return model


def test_what_may_drift_is_named_in_one_warning():
    model = with_unknown_parts()
    expected = logits(model)
    with pytest.warns(UncoveredWarning, match=r"model\.norm: runs PyTorch's mean") as warned:
        uncovered = patch(model).uncovered
    assert len(warned) == 1
    reasons = {
        "model.layers.0.self_attn.o_proj": "quantised",
        "model.layers.1.mlp.1": "random",
        "model.norm": "mean",
        "lm_head": "other code",
    }
    assert list(uncovered) == list(reasons)
    assert all(word in uncovered[name] for name, word in reasons.items())
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=0.05)


def test_an_error_in_its_place_changes_nothing():
    model = with_unknown_parts()
    before = attributes(model)
    with pytest.raises(PatchError, match=r"model\.norm"):
        patch(model, on_uncovered="raise")
    assert attributes(model) == before


def test_a_part_that_is_added_later_is_named():
    model = patched()
    model.model.norm = Centred()
    with pytest.raises(PatchError, match=r"model\.norm"):
        logits(model)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("llama4_text", {"attention_chunk_size": 3, "intermediate_size_mlp": 32}, "chunked"),
        ("gpt_neox", {}, None),
        ("falcon", {}, "own attention"),
        ("bloom", {}, "inspected"),
    ],
)
def test_other_attention_is_followed_or_named(family, options, reason):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | options)
    model = AutoModelForCausalLM.from_config(config).eval()
    ids = torch.stack(sequences(9, 9))
    expected = model(ids).logits
    uncovered = patch(model, on_uncovered="ignore").uncovered
    assert reason in " ".join(uncovered.values()) if reason else uncovered == {}
    torch.testing.assert_close(model(ids).logits, expected, rtol=0, atol=1e-4)


def test_a_4d_mask_is_refused():
    with pytest.raises(ValueError, match=r"attention_mask must be \[B, L\]"):
        patched()(BATCH[0], attention_mask=torch.ones(2, 1, 9, 9, dtype=torch.bool))


def test_another_attention_implementation_is_refused():
    model = patched()
    model.set_attn_implementation("eager")
    with pytest.raises(PatchError, match="undo the patch first"):
        logits(model)


def test_a_vision_language_model_on_text():
    text = SIZES | {"head_dim": 64}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = AutoModelForCausalLM.from_config(config).bfloat16().eval()
    assert list(patch(model, on_uncovered="ignore").uncovered) == ["model.vision_tower"]
    assert_same_bits(*rollout_and_training(model, *BATCH, tokens=3))
    kinds = torch.zeros_like(BATCH[0])
    assert_same_bits(model(BATCH[0], token_type_ids=kinds).logits, model(BATCH[0]).logits)
    with pytest.raises(ValueError, match="see later ones"):
        model(BATCH[0], token_type_ids=kinds + 1, pixel_values=None, use_cache=False)


def test_qwen3_5_as_it_is_published():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    text = SIZES | FAMILIES["qwen3_5_text"]
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).bfloat16().eval()
    assert list(patch(model, on_uncovered="ignore").uncovered) == ["model.visual"]
    assert_same_bits(*rollout_and_training(model, *BATCH, tokens=3))


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rope_that_changes_as_a_sequence_grows_is_refused_there(kind):
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    rope |= factors | {"original_max_position_embeddings": 16} if kind == "longrope" else {}
    limit = 16 if kind == "dynamic" else 64
    model = tiny("llama", dtype=torch.float32, rope_parameters=rope, max_position_embeddings=limit)
    short, long = sequences(16, 17)
    expected = model(short[None]).logits
    patch(model)
    torch.testing.assert_close(model(short[None]).logits, expected, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="position_ids reach 16"):
        model(long[None])


def test_rope_tables_survive_a_cast_of_the_model():
    exact, model = tiny(dtype=torch.float32), tiny()
    x, positions = torch.zeros(1), torch.tensor([[2049, 100_001]])
    expected = exact.model.rotary_emb(x, positions)
    assert (model.model.rotary_emb(x, positions)[0] - expected[0]).abs().max() > 0.5
    patch(model)
    torch.testing.assert_close(model.model.rotary_emb(x, positions), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "a name"}, TypeError, "model must be a torch.nn.Module"),
        ({"model": nn.ReLU()}, PatchError, "nothing to replace"),
        ({"model": nn.Linear(1, 1), "dtype": torch.int8}, ValueError, "dtype must be"),
        ({"model": nn.Linear(1, 1), "on_uncovered": True}, ValueError, "on_uncovered must be"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        patch(**arguments)
