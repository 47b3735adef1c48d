"""`find_drift` and `samebits drift`."""

import json

import pytest
import torch
from torch import nn

from samebits.core.cli import main
from samebits.models import find_drift

from .tiny_models import padded, patched, sequences, tiny

BATCH = padded(sequences(12, 5, 9))


def follow_the_shape(module, dimension):
    """Makes a module's last bits depend on one of its result's sizes."""

    def shift(result):
        return result * (1 + (result.shape[dimension] % 5) / 64)

    forward = module.forward
    module.forward = lambda *args, **kwargs: shift(forward(*args, **kwargs))


@pytest.mark.parametrize(
    ("name", "dimension", "in_decode", "alone"),
    [
        ("model.layers.1.mlp.up_proj", 1, True, True),
        ("model.layers.0.self_attn.k_norm", 0, False, True),  # its heads come before its tokens
        ("model.layers.1.mlp", 0, False, True),
        ("lm_head", 1, True, True),
    ],
)
def test_it_names_the_module_that_drifts(name, dimension, in_decode, alone):
    model = patched("gemma3_text")
    follow_the_shape(model.get_submodule(name), dimension)
    report = find_drift(model, *BATCH, decoded_tokens=2)
    assert (report.module, report.is_exact) == (name, False)
    assert [report.decode.module, report.alone.module] == [
        name if x else None for x in (in_decode, alone)
    ]
    assert report.drift.differing > 0.2
    assert f"It starts in {name}." in str(report)


def test_an_exact_model_is_left_as_it_was():
    model = patched("mixtral").train()
    report = find_drift(model, *BATCH, decoded_tokens=2)
    assert (report.module, report.drift.differing, report.drift.tokens) == (None, 0, 23)
    assert "No module drifts" in str(report)
    assert all(
        x.training and not (x._forward_hooks or x._forward_pre_hooks) for x in model.modules()
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_an_unpatched_model(family):
    model = tiny(family, dtype=torch.float32)
    report = find_drift(model, *BATCH, decoded_tokens=2)
    assert report.drift.differing > 0
    assert report.module in dict(model.named_modules())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BATCH[0][0],), r"input_ids must be \[B, T\]"),
        ((BATCH[0], BATCH[1][:2]), "attention_mask must have the shape of input_ids"),
        ((BATCH[0][:, :1],), "two real tokens"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        find_drift(nn.Identity(), *arguments)


@pytest.mark.parametrize(
    "wrong", [{"model": "a name"}, {"attention_mask": [[1, 1]]}, {"decoded_tokens": 2.5}]
)
def test_an_argument_of_another_type_is_named(wrong):
    with pytest.raises(TypeError, match=f"{next(iter(wrong))} must be"):
        find_drift(**{"model": nn.Identity(), "input_ids": BATCH[0]} | wrong)


def test_the_command_on_real_weights(capsys):
    assert main(["drift", "--json", "--device=cpu", "--tokens=6"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["unpatched"]["differing"] > 0.5
    assert (result["patched"]["differing"], result["patched"]["module"]) == (0, None)
    assert (result["model"], result["uncovered"]) == ("HuggingFaceTB/SmolLM2-135M-Instruct", {})


def test_the_command_fails_if_drift_remains(tmp_path, capsys):
    tiny(attention_dropout=0.1).save_pretrained(tmp_path)
    assert main(["drift", str(tmp_path), "--device=cpu", "--tokens=2", "--dtype=float32"]) == 1
    table = capsys.readouterr().out
    assert "drift starts in" in table
    assert "model.layers.0.self_attn: keeps its own attention, since it has dropout" in table


def test_the_command_says_why_a_model_will_not_load(tmp_path, capsys):
    assert main(["drift", str(tmp_path)]) == 2
    assert capsys.readouterr().err.startswith(f"samebits drift: can't load {tmp_path}: ")
