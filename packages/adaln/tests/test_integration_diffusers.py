from functools import partial
from unittest import mock

import pytest
import torch

from samebits.adaln import ops
from samebits.adaln.layout import layout_of, tables_of
from samebits.adaln.views import table_views
from samebits.core import trace
from samebits.core.patching import PatchError
from samebits.core.testing import assert_same_bits, in_float64, integers, normal
from samebits.core.testing.patches import (
    assert_agree,
    assert_patch_keeps_the_model,
    one_rank_mesh,
    output_and_gradients,
)

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
ROPE = {"axes_dims_rope": (4, 6, 6), "joint_attention_dim": 12, "in_channels": 8}


def qwen_image(diffusers, zero_cond_t=False):
    model = diffusers.QwenImageTransformer2DModel(**HEADS, **ROPE, zero_cond_t=zero_cond_t)
    shapes = [[(1, 2, 3), (1, 2, 2)], [(1, 2, 2), (1, 2, 3)]] if zero_cond_t else [[(1, 2, 5)]] * 2
    return model, {
        "hidden_states": normal((2, 10, 8), 0),
        "encoder_hidden_states": normal((2, 5, 12), 1),
        "timestep": torch.tensor([0.3, 0.8]),
        "img_shapes": shapes,
    }


def minimax_h3(diffusers):
    sizes = ("hidden_size", "ffn_dim", "time_embed_hidden_dim", "time_embed_dim", "freq_dim")
    model = diffusers.MiniMaxH3Transformer3DModel(
        **HEADS, **dict.fromkeys(sizes, 32), in_channels=2, text_dim=12, rope_freq_dim=2
    )
    return model, {
        "hidden_states": normal((2, 6, 8), 0),
        "audio_hidden_states": normal((2, 3, 32), 1),
        "encoder_hidden_states": normal((2, 2, 12), 2),
        "timestep": torch.tensor([0.3, 0.8]),
        "timestep_indices": torch.arange(11) % 2,
        "token_tags": torch.tensor([1] * 2 + [2] * 3 + [0] * 6),
        "position_ids": integers((11, 3), 3, high=5),
        "text_indices": torch.arange(2),
        "audio_indices": torch.arange(2, 5),
        "video_indices": torch.arange(5, 11),
    }


def flux(diffusers):
    model = diffusers.FluxTransformer2DModel(
        **HEADS, **ROPE, num_single_layers=2, pooled_projection_dim=4
    )
    return model, {
        "hidden_states": normal((2, 10, 8), 0),
        "encoder_hidden_states": normal((2, 5, 12), 1),
        "pooled_projections": normal((2, 4), 2),
        "timestep": torch.tensor([0.3, 0.8]),
        "img_ids": integers((10, 3), 3, high=5),
        "txt_ids": integers((5, 3), 4, high=5),
    }


def wan(diffusers, per_token=False):
    model = diffusers.WanTransformer3DModel(**HEADS, in_channels=4, text_dim=12, ffn_dim=32)
    return model, {
        "hidden_states": normal((2, 4, 2, 4, 4), 0),
        "encoder_hidden_states": normal((2, 5, 12), 1),
        "timestep": integers((2, 8) if per_token else (2,), 2, high=1000),
    }


FAMILIES = {
    "qwen-image": qwen_image,
    "qwen-image-edit": partial(qwen_image, zero_cond_t=True),
    "minimax-h3": minimax_h3,
    "flux": flux,
    "wan": wan,
    "wan-per-token": partial(wan, per_token=True),
}


@pytest.fixture
def patch():
    from samebits.adaln.integrations.diffusers import patch

    return patch


def tiny(family, device="cpu", dtype=torch.float32):
    import diffusers

    torch.manual_seed(0)
    model, inputs = FAMILIES[family](diffusers)
    for seed, parameter in enumerate(model.parameters()):  # norms' weights start as ones
        parameter.data += normal(parameter.shape, seed, std=0.1)
    torch.nn.Module.to(model, device, dtype)  # diffusers warns in its own
    for name, x in inputs.items():
        if torch.is_tensor(x):
            inputs[name] = x.to(device, dtype if x.is_floating_point() else x.dtype)

    def run(**changes):
        return torch.cat([x.flatten(1) for x in model(**inputs | changes, return_dict=False)], 1)

    return model, run, inputs


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients(patch, device, family):
    model, run, _ = tiny(family, device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        used = assert_patch_keeps_the_model(model, run, partial(patch, model), 1e-4)
    fused = set() if "wan" in family else {"gated_residual_modulate"}
    assert used == {"modulate", "gated_residual", *fused}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_eager_rounding_follows_a_narrow_model(patch, family, dtype):
    model, run, _ = tiny(family, dtype=dtype)
    with torch.no_grad():
        expected = run()
        handle = patch(model, rounding="eager")
        assert_agree({"output": run()}, {"output": expected}, torch.finfo(dtype).eps)
    assert set(handle.calls.values()) == {1}


@pytest.mark.parametrize("family", ["qwen-image-edit", "minimax-h3", "flux", "wan"])
def test_gradient_checkpointing_changes_no_bit(patch, family):
    model, run, _ = tiny(family)
    handle = patch(model)
    expected = output_and_gradients(model, run)
    model.enable_gradient_checkpointing()
    assert_same_bits(output_and_gradients(model, run), expected)
    assert max(handle.calls.values()) == 3


def test_a_sample_has_its_own_rows_and_the_gate_is_never_expanded(patch):
    model, run, inputs = tiny("qwen-image-edit")
    block, saved = model.transformer_blocks[0], []
    patch(model)
    inputs["img_shapes"] = inputs["img_shapes"][:1] * 2  # the model has one rotary table for all
    with in_float64():
        assert_same_bits(run(**{name: x[1:] for name, x in inputs.items()}), run()[1:])

    x, temb, index = normal((2, 10, 32), 0), normal((4, 32), 1), integers((2, 10), 2, high=2)
    gates = block.img_mod(temb)[:, 64:96]
    expanded = gates[index * 2 + torch.arange(2)[:, None]]
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        block(x, x[:, :5], None, temb, modulate_index=index)
    assert any(torch.equal(tensor, gates) for tensor in saved)
    assert not any(torch.equal(tensor, expanded) for tensor in saved)


@pytest.mark.parametrize("family", ["wan", "wan-per-token"])
def test_kernels_read_wans_six_tables_where_they_lie(patch, family):
    model, run, inputs = tiny(family)
    patch(model)
    with (
        mock.patch.object(ops, "_modulate", wraps=ops._modulate) as norms,
        mock.patch.object(ops, "_gated_residual", wraps=ops._gated_residual) as gates,
    ):
        run()
    calls = [each.args[0] for each in norms.call_args_list + gates.call_args_list]
    assert len(calls) == 2 * 4
    for call in calls:
        tables = tables_of(call)
        for view in filter(None, table_views(tables, call.rows_by, layout_of(call, tables))):
            assert view.tensor.untyped_storage().nbytes() == inputs["timestep"].numel() * 6 * 32 * 4


@torch.no_grad()
def test_round_weights_makes_float32_norms_equal_their_16_bit_copy(patch):
    model, run, _ = tiny("minimax-h3", dtype=torch.bfloat16)
    with patch(model):
        expected = run()
    blocks = model.transformer_blocks
    for norm in (model.norm_out.norm, *(x for each in blocks for x in (each.norm1, each.norm2))):
        norm.weight.data = norm.weight.float() * (1 + 2**-10)  # it rounds back
    with patch(model):
        assert not torch.equal(run(), expected)
    with patch(model, round_weights=True):
        assert_same_bits(run(), expected)


def test_blocks_compile_without_a_break(patch):
    model, run, _ = tiny("minimax-h3")
    patch(model)
    expected = run()
    torch.compiler.reset()
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert_same_bits(run(), expected)


def test_float16_saturates_as_in_diffusers(patch):
    block = tiny("qwen-image", dtype=torch.float16)[0].transformer_blocks[0]
    block.img_mlp.net[2].bias.data.fill_(60000)
    x, temb = 1000 * normal((1, 4, 32), 0).half(), 8 * normal((1, 32), 1).half()
    expected = block(x, x, None, temb)[1].abs() == 65504
    patch(block)
    assert expected.any()
    assert torch.equal(block(x, x, None, temb)[1].abs() == 65504, expected)


def test_fluxs_ip_adapter_is_added(patch):
    block = tiny("flux")[0].transformer_blocks[0]
    block.attn.register_forward_hook(lambda module, inputs, output: (*output, 3 * output[0]))
    x, temb = normal((2, 4, 32), 0), normal((2, 32), 1)
    assert assert_patch_keeps_the_model(
        block, lambda: torch.cat(block(x, -x, temb)), partial(patch, block), 1e-4
    )


def test_saving_offloading_and_diffusers_hooks(patch, tmp_path):
    from accelerate import cpu_offload
    from diffusers.hooks import HookRegistry, ModelHook

    model, run, inputs = tiny("minimax-h3")
    unpatched, handle = model(**inputs).sample, patch(model)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_same_bits(loaded(**inputs).sample, unpatched)
    patch(cpu_offload(loaded, "cpu"))
    assert_same_bits(loaded(**inputs).sample, model(**inputs).sample)

    expected = run()
    HookRegistry.check_if_exists_or_initialize(model.norm_out).register_hook(ModelHook(), "idle")
    with patch(model) as again:
        assert again.replaced == handle.replaced
    assert_same_bits(run(), expected)
    handle.undo()
    assert_same_bits(model(**inputs).sample, unpatched)


def test_refusals_change_nothing(patch):
    model, run, _ = tiny("flux")
    with pytest.raises(PatchError, match=r"found no QwenImage.* in AdaLayerNormContinuous"):
        patch(model.norm_out)
    with pytest.raises(ValueError, match="grad_order"):
        patch(model, grad_order="any")
    model.norm_out.norm = torch.nn.LayerNorm(32)
    with pytest.raises(PatchError, match=r"norm_out\.norm has an unknown layout: .* no bias"):
        patch(model)
    block = model.transformer_blocks[1]

    class Newer(type(block)):
        def forward(self, **inputs):
            return super().forward(**inputs)

    block.__class__ = Newer
    with pytest.raises(PatchError, match=r"transformer_blocks\.1\.forward has an unknown layout"):
        patch(model)
    with trace() as records:
        run()
    assert records == []


def norms_of(model):
    return [module for module in model.modules() if isinstance(module, torch.nn.RMSNorm)]


@pytest.mark.parametrize("patch_first", [True, False])
def test_norms_that_are_their_own_fsdp2_units(patch, patch_first):
    from torch.distributed.fsdp import fully_shard

    def shard():
        for module in (*norms_of(model), model):
            fully_shard(module, mesh=mesh)

    model, run, _ = tiny("minimax-h3")
    with patch(model):
        expected = output_and_gradients(model, run)
    with one_rank_mesh() as mesh:
        for step in (partial(patch, model), shard)[:: 1 if patch_first else -1]:
            step()
        got = output_and_gradients(model, run)
        assert_same_bits(got.pop("output"), expected.pop("output"))
        # FSDP's nodes change the order in which autograd adds up a tensor's gradients.
        assert_agree({name: x.full_tensor() for name, x in got.items()}, expected, 1e-5)


def test_a_norm_that_fsdp2_keeps_in_float32(patch):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, run, _ = tiny("minimax-h3", dtype=torch.bfloat16)
    block = model.transformer_blocks[0]
    patch(model)
    with one_rank_mesh() as mesh, torch.no_grad():
        expected = run()
        for norm in (block.norm1, block.norm2):
            fully_shard(norm.float(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float32))
        assert_same_bits(run(), expected)


def test_wrapped_and_hooked_norms(patch):
    from peft.utils.other import ModulesToSaveWrapper
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, run, _ = tiny("minimax-h3")
    first, second = model.transformer_blocks
    first.norm1 = ModulesToSaveWrapper(first.norm1, "default")
    first.norm1.original_module.weight.data.zero_()
    first.norm2 = checkpoint_wrapper(first.norm2)
    second.norm1.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    second.norm2.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert "gated_residual_modulate" in assert_patch_keeps_the_model(
        model, run, partial(patch, model), 1e-4
    )


def tidied(self, x, conditioning_embedding, offset=1.0):
    scale, shift = self.linear(self.silu(conditioning_embedding)).unsqueeze(1).chunk(2, -1)
    return torch.addcmul(shift, self.norm(x), offset + scale)


def edited(module, **methods):
    module.__class__ = type("Edited", (type(module),), methods)


def test_an_edited_leaf_is_judged_by_what_it_computes(patch):
    model, run, _ = tiny("qwen-image")
    layer, block = model.norm_out, model.transformer_blocks[0]
    plain_norm, modulate = torch.nn.LayerNorm.forward, type(block)._modulate

    def forward(offset):
        return lambda self, x, conditioning_embedding: tidied(
            self, x, conditioning_embedding, offset
        )

    for module, name, harmless, harmful in [
        (layer, "forward", forward(1.0), forward(1.001)),
        (
            layer.norm,
            "forward",
            lambda self, x: plain_norm(self, x.float()).to(x.dtype),
            lambda self, x: torch.nn.functional.layer_norm(x, (32,), eps=2 * self.eps),
        ),
        (
            block,
            "_modulate",
            lambda *args: modulate(*args),
            lambda self, x, *args: modulate(self, x.detach(), *args),
        ),
    ]:
        edited(module, **{name: harmful})
        with pytest.raises(PatchError, match="has an unknown layout"):
            patch(model)
        edited(module, **{name: harmless})
    assert assert_patch_keeps_the_model(model, run, partial(patch, model), 1e-4)
