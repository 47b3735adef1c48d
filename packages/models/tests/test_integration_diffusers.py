"""Each family: it stays the same model, and loses its drift."""

import copy
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.core import trace, use_backend
from samebits.core.testing import assert_same_bits
from samebits.core.testing.patches import (
    assert_agree,
    assert_patch_keeps_the_model,
    output_and_gradients,
)
from samebits.models import patch
from samebits.models.watch import Watch

from .tiny_diffusers import (
    alone,
    build,
    each_family,
    each_model,
    inputs,
    patched,
    select,
    tiny,
    velocity,
    with_lora,
)

# Each of these runs some samples in two ways, and returns both results.


@torch.no_grad()
def in_a_batch(model, given):
    """Each sample has its own timestep, and in Qwen-Image its own padding."""
    return alone(model, given)[[2, 0, 1, 0]], velocity(model, select(given, [2, 0, 1, 0]))


@torch.no_grad()
def guided(model, given):
    """One latent and timestep under a prompt and a negative one, in two calls or in one."""
    both = select(given, [0, 0])
    both |= {x: y[:2] for x, y in given.items() if x.startswith(("encoder", "pooled"))}
    return alone(model, both), velocity(model, both)


@torch.no_grad()
def among_other_timesteps(model, given):
    """A sampler has one timestep for the batch, and a trainer one for each sample."""
    if "timestep_indices" in given:  # H3 has a table of them, which may have rows for others
        shared = given | {"timestep_indices": given["timestep_indices"] * 0}
        own = shared | {"timestep": given["timestep"][:1]}
        return velocity(model, own), velocity(model, shared)
    return velocity(model, select(given, [1])), velocity(model, given)[[1]]


# Training changes the batch as well as the mode, and in the next three it is the batch that makes
# the control differ: on a CPU, gradients and checkpointing alone don't move PyTorch's bits. They
# show that the patch still holds in those modes.


def in_training(model, given):
    rollout = alone(model.eval(), given)
    training = velocity(model.train(), given)
    assert training.requires_grad
    return rollout, training.detach()


def checkpointed(model, given):
    model.enable_gradient_checkpointing()
    results = in_training(model, given)
    model.disable_gradient_checkpointing()
    return results


def with_adapters(model, given):
    return checkpointed(model if hasattr(model, "peft_config") else with_lora(model), given)


CHANGES = (in_a_batch, guided, among_other_timesteps, in_training, checkpointed, with_adapters)


@each_model
def test_outputs_and_gradients_are_the_unpatched_models(family):
    model = tiny(family, torch.float32).train()
    run = partial(velocity, model, inputs(model))
    strictly = partial(patch, model, on_uncovered="raise")
    assert {"linear", "attention"} <= assert_patch_keeps_the_model(model, run, strictly, 2e-4)


@each_family
def test_in_16_bits_it_is_as_close_to_float32_as_the_unpatched_model(family):
    given = inputs(tiny(family))
    exact = output_and_input_gradients(tiny(family).float(), widened(given))
    theirs, ours = (output_and_input_gradients(x(family), given) for x in (tiny, patched))
    for name, x in exact.items():
        assert ours[name].dtype == theirs[name].dtype
        assert (ours[name] - x).norm() < 1.2 * (theirs[name] - x).norm(), name


def widened(given):
    return {
        x: y.float() if x.endswith(("states", "image", "projections")) else y
        for x, y in given.items()
    }


@each_family
@pytest.mark.parametrize("change", CHANGES, ids=lambda x: x.__name__)
def test_a_velocity_keeps_its_bits(family, change):
    """In float32, since in 16 bits a model this small may round its drift away."""
    control, model = tiny(family, torch.float32), patched(family, torch.float32)
    assert not torch.equal(*change(control, inputs(control)))
    assert_same_bits(*change(model, inputs(model)))


@each_family
def test_adapters_need_the_patch_themselves(family, monkeypatch):
    """The control is patched too, except for its adapters, so only they can make it differ."""
    control, model = (with_lora(patched(family, torch.float32)) for _ in range(2))
    assert_same_bits(*in_a_batch(model, inputs(model, text=1)))
    monkeypatch.setattr(Watch, "catch_up", lambda *_: None)
    assert not torch.equal(*in_a_batch(control, inputs(control, text=1)))


@each_family
def test_the_mode_alone_with_the_batch_unchanged(family):
    """A trainer's autocast is what makes the control differ: it narrows the float32 adapters."""

    def sampled_and_trained(model):
        given = inputs(with_lora(model, target_modules=["to_q", "to_v"]))
        with torch.inference_mode():
            rollout = velocity(model, given)
        model.train().enable_gradient_checkpointing()
        with torch.autocast("cpu", torch.bfloat16):
            return rollout, velocity(model, given).detach()

    assert not torch.equal(*sampled_and_trained(tiny(family)))
    assert_same_bits(*sampled_and_trained(patched(family)))


@each_model
def test_rollout_equals_training_in_16_bits(family, device):
    control, model = tiny(family, torch.float32, device), patched(family).to(device)
    # H3's Image model has no other product of one row, which a CPU needs to drift at this size.
    assert not torch.equal(*with_adapters(control, inputs(control, text=1)))
    assert_same_bits(*with_adapters(model, inputs(model)))


@pytest.mark.gpu
@each_family
@pytest.mark.parametrize("named", [None, "triton"], ids=["cuda", "triton"])
def test_real_widths_past_2048_tokens(family, named):
    model = build(family, torch.bfloat16, "cuda")
    given = inputs(model, side=45, text=200)
    control = copy.deepcopy(model)  # the last change adds adapters, without which Flux may agree
    assert not all(torch.equal(*change(control, given)) for change in CHANGES)
    del control
    # In torch 2.11, cuDNN's backward reuses a plan for gradients of other strides, as in Flux.
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        expected = output_and_input_gradients(model, given)
    with patch(model, on_uncovered="raise"), use_backend(named), trace() as records:
        assert_agree(output_and_input_gradients(model, given), expected, 0.05)
        for change in CHANGES:
            assert_same_bits(*change(model, given), label=change.__name__)
    assert {x.backend for x in records} == {named or "cuda"}
    del model
    torch.cuda.empty_cache()


def output_and_input_gradients(model, given):
    names = ("hidden_states", "encoder_hidden_states")
    leaves = torch.nn.ParameterDict({name: given[name] for name in names})
    return output_and_gradients(leaves, partial(velocity, model, given | dict(leaves)))


@torch.no_grad()
def test_a_prompt_padded_to_any_length():
    def padded_to_two_lengths(model):
        given = inputs(model, text=70)
        given["encoder_hidden_states_mask"][:, 9:] = 0
        given["encoder_hidden_states_mask"][2] = 0  # an empty prompt
        short = given | {x: y[:, :9] for x, y in given.items() if x.startswith("encoder")}
        return velocity(model, short), velocity(model, given)

    assert not torch.equal(*padded_to_two_lengths(tiny("qwen_image", torch.float32)))
    assert_same_bits(*padded_to_two_lengths(patched("qwen_image", torch.float32)))


@torch.no_grad()
def test_padding_may_hold_anything():
    control, model = tiny("qwen_image"), patched("qwen_image")
    given = inputs(model)
    expected = velocity(model, given)
    given["encoder_hidden_states"][given["encoder_hidden_states_mask"] == 0] = torch.nan
    assert velocity(control, given).isnan().any()
    assert_same_bits(velocity(model, given), expected)


@torch.no_grad()
def test_wan_with_a_timestep_for_each_token():
    def by_sample_and_by_token(model):
        given = inputs(model, samples=1)
        by_token = given | {"timestep": given["timestep"][:, None].expand(-1, 30)}
        return velocity(model, given), velocity(model, by_token)

    assert not torch.equal(*by_sample_and_by_token(tiny("wan", torch.float32)))
    assert_same_bits(*by_sample_and_by_token(patched("wan", torch.float32)))


@pytest.mark.parametrize("shared", ["timestep", "encoder_hidden_states"])
@torch.no_grad()
def test_wan_with_one_input_for_the_whole_batch(shared):
    """Its pipeline passes one prompt's embeddings as they are, for any number of videos."""
    model = patched("wan")
    given = inputs(model) | {"timestep": torch.arange(30.0).repeat(3, 1)}
    given[shared] = given[shared][[0, 0, 0]]
    once = given | {shared: given[shared][:1]}
    assert_same_bits(velocity(model, once), velocity(model, given))


@each_family
def test_checkpointing_keeps_the_gradients(family):
    model = patched(family).train()
    run = partial(velocity, model, inputs(model))
    expected = output_and_gradients(model, run)
    model.enable_gradient_checkpointing()
    assert_same_bits(output_and_gradients(model, run), expected)


@each_model
@torch.no_grad()
def test_float32_masters_equal_their_16_bit_copy(family):
    given = inputs(tiny(family))

    def masters_and_copy(make):
        with torch.autocast("cpu", torch.bfloat16):
            training = velocity(make(family, torch.float32), widened(given))
        return training, velocity(make(family), given)

    assert not torch.equal(*masters_and_copy(tiny))
    assert_same_bits(*masters_and_copy(patched))


@pytest.mark.parametrize("family", ["wan", "minimax_h3"])
@torch.no_grad()
def test_the_dtype_option_with_adapters_and_layers_that_stay_in_float32(family, tmp_path):
    masters = tiny(family, torch.float32)
    masters.save_pretrained(tmp_path)
    copy = type(masters).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    patch(copy, on_uncovered="raise")
    masters, copy = with_lora(masters), with_lora(copy)
    given = inputs(copy)
    assert not torch.equal(velocity(masters, widened(given)), velocity(copy, given))
    patch(masters, dtype=torch.bfloat16, on_uncovered="raise")
    assert_same_bits(velocity(masters, widened(given)), velocity(copy, given))


@pytest.mark.parametrize("family", ["flux", "wan_from_image", "minimax_h3"])
@torch.no_grad()
def test_fused_projections_change_no_bit(family):
    model = patched(family)
    expected = velocity(model, inputs(model))
    model.fuse_qkv_projections()
    for name, x in model.named_parameters():
        if ".to_k." in name or ".add_k_proj." in name:
            x.fill_(torch.nan)
    assert_same_bits(velocity(model, inputs(model)), expected)
