import copy
from functools import partial
from types import MethodType

import pytest
import torch

from samebits.core import trace
from samebits.core.patching import PatchError
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.core.testing.patches import assert_patch_keeps_the_model, output_and_gradients
from samebits.swiglu import swiglu

pytestmark = pytest.mark.filterwarnings("error:swiglu's patch left")

TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
MOE = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.fixture
def patch():
    from samebits.swiglu.integrations.transformers import patch

    return patch


def tiny(family, device="cpu", experts=None, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **TINY | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=experts).to(device)
    return model, lambda: model(integers((2, 9), 0, high=64).to(device)).logits


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "phi3"])
def test_dense_models(patch, device, family):
    model, run = tiny(family, device)
    ops = assert_patch_keeps_the_model(model, run, partial(patch, model), 2e-5)
    assert ops == {"packed_swiglu" if family == "phi3" else "swiglu"}


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_every_implementation_of_experts(patch, device, family, experts):
    model, run = tiny(family, device, experts, **MOE)
    if family == "gpt_oss":
        model.model.layers[0].mlp.experts.limit = 0.5  # so that the clamps act
    ops = assert_patch_keeps_the_model(model, run, partial(patch, model), 2e-5)
    bypasses_apply_gate = experts == "eager" and family != "gpt_oss"
    assert ops == {"swiglu" if bypasses_apply_gate else "packed_swiglu"}


TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 2, "initializer_range": 0.2}
GRID_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
SQUARE_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
INDEXER = {"q_lora_rank": 16, "index_n_heads": 2, "index_head_dim": 16}
# Each family's text config and vision config. The limits are low, so that the clamps act.
WHOLE_MODELS = {
    "deepseek_v4": (
        ROUTED
        | INDEXER
        | {"mlp_layer_types": ["moe"] * 2}
        | {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 8, "swiglu_limit": 0.5},
        None,
    ),
    "glm5_next": (
        ROUTED
        | INDEXER
        | DENSE_THEN_SPARSE
        | {"kv_lora_rank": 16, "v_head_dim": 16, "qk_nope_head_dim": 16, "head_dim": 0}
        | {"layer_types": ["deepseek_sparse_attention"] * 2, "swiglu_limit": 0.5},
        GRID_TOWER | {"projection_intermediate_size": 24, "swiglu_limit": 0.5},
    ),
    "step3p7": (
        ROUTED
        | DENSE_THEN_SPARSE
        | {"sliding_window": 4}
        | {"share_expert_dim": 16, "swiglu_limits": [0.5] * 2, "swiglu_limits_shared": [0.5] * 2},
        SQUARE_TOWER,
    ),
    "llama4": (
        MOE | {"intermediate_size_mlp": 24},
        SQUARE_TOWER
        | {"intermediate_size": 64, "vision_output_dim": 24}
        | {"projector_input_dim": 24, "projector_output_dim": 24},
    ),
    "qwen2_5_vl": (MROPE, GRID_TOWER | {"fullatt_block_indexes": [0], "window_size": 8}),
}


@pytest.mark.parametrize("family", WHOLE_MODELS)
def test_whole_models_with_their_vision_towers(patch, family):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, vision = WHOLE_MODELS[family]
    if vision is None:
        model, run = tiny(family, **text)
    else:
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, text_config=TINY | text, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config)

        def run():
            if "depth" in vision:
                tower, image = model.model.visual, (normal((16, 24), 1), torch.tensor([[1, 4, 4]]))
            else:
                tower = next(
                    x for name, x in model.named_modules() if name.endswith("vision_model")
                )
                image = (normal((1, 3, 8, 8), 1),)
            seen = tower(*image)
            features = seen.pooler_output if "depth" in vision else seen.last_hidden_state
            logits = model(input_ids=integers((2, 9), 0, high=64), use_cache=False).logits
            return torch.cat([features.flatten(), logits.flatten()])

    assert assert_patch_keeps_the_model(model, run, partial(patch, model), 1e-4)
    with patch(model) as handle:
        run()
    called = [name for name, count in handle.calls.items() if count]
    gated = [name for name, module in model.named_modules() if hasattr(module, "down_proj")]
    assert gated
    assert [name for name in gated if not any(x.startswith(f"{name}.") for x in called)] == []


@pytest.mark.parametrize("family", ["lfm2", "seed_oss"])
def test_families_with_other_code(patch, family):
    model, run = tiny(family, residual_dropout=0.5)

    def run_with_the_same_dropout():
        torch.manual_seed(1)
        return run()

    ops = assert_patch_keeps_the_model(
        model, run_with_the_same_dropout, partial(patch, model), 2e-5
    )
    assert ops == {"swiglu"}


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_the_patch_outlasts_use_kernels(patch, experts):
    model, run = tiny("qwen3_moe", experts=experts, mlp_only_layers=[0], **MOE)
    model.eval().set_use_kernels(True)
    counts, handle = [], patch(model)
    for training in (False, True, False):
        model.train(training)
        with trace() as records:
            run()
        counts.append(len(records))
        assert len(handle.replaced) == 3
    assert counts[0] == counts[1] == counts[2] > 1


def test_a_hub_kernel_around_the_experts_gives_way(patch):
    model, run = tiny("gpt_oss", **MOE)
    expected, block = run(), model.model.layers[0].mlp
    block.__class__ = type("Block", (type(block),), {"kernel_layer_name": "MegaBlocksMoeMLP"})
    block.forward, block._kernel_repo = MethodType(lambda _, x: (x, None), block), "repo"
    with patch(model):
        torch.testing.assert_close(run(), expected)
    assert not torch.allclose(run(), expected)


@pytest.mark.parametrize("rounding", ["once", "eager"])
def test_an_mlp_has_the_operators_bits(patch, device, rounding):
    mlp = tiny("llama", device)[0].bfloat16().model.layers[0].mlp
    x = normal((5, 32), 0, dtype=torch.bfloat16).to(device)
    patch(mlp, rounding=rounding)
    expected = swiglu(mlp.gate_proj(x), mlp.up_proj(x), rounding=rounding)
    assert_same_bits(mlp(x=x), mlp.down_proj(expected))


def test_gradient_checkpointing_changes_no_bit(patch):
    model, run = tiny("llama")
    handle = patch(model)
    expected = output_and_gradients(model, run)
    model.gradient_checkpointing_enable()
    assert_same_bits(output_and_gradients(model, run), expected)
    assert handle.calls == {f"model.layers.{at}.mlp.forward": 3 for at in range(2)}


def test_lora_and_a_checkpoint_wrapper(patch):
    from peft import LoraConfig, inject_adapter_in_model
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, run = tiny("llama")
    inject_adapter_in_model(LoraConfig(target_modules=["up_proj"], init_lora_weights=False), model)
    model.model.layers[0].mlp = checkpoint_wrapper(model.model.layers[0].mlp)
    assert assert_patch_keeps_the_model(model, run, partial(patch, model), 2e-5) == {"swiglu"}


def test_saving_copying_and_offloading(patch, tmp_path):
    from accelerate import cpu_offload

    model, run = tiny("qwen3_moe", experts="eager", mlp_only_layers=[0], **MOE)
    tokens, unpatched = integers((2, 9), 0, high=64), run()
    patch(model)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, experts_implementation="eager")
    assert_same_bits(loaded(tokens).logits, unpatched)
    assert_same_bits(copy.deepcopy(model)(tokens).logits, run())
    patch(cpu_offload(loaded, "cpu"))
    assert_same_bits(loaded(tokens).logits, run())


def test_refusals_change_nothing(patch):
    with pytest.raises(PatchError, match="found no SiLU-gated MLP or experts in GemmaForCausalLM"):
        patch(tiny("gemma")[0])
    model, run = tiny("mixtral", **MOE)
    with pytest.raises(ValueError, match="rounding"):
        patch(model, rounding="twice")
    model.config._experts_implementation = "sonicmoe"
    with pytest.raises(PatchError, match="under experts_implementation 'sonicmoe'"):
        patch(model)
    model.config._experts_implementation = "eager"
    with trace() as records:
        run()
    assert records == []


def test_experts_with_another_gate_keep_it(patch):
    model, run = tiny("mixtral", experts="grouped_mm", **MOE)
    experts = model.model.layers[1].mlp.experts

    class Newer(type(experts)):
        def _apply_gate(self, gate_up):
            return 2 * super()._apply_gate(gate_up)

    experts.__class__ = Newer
    ops = assert_patch_keeps_the_model(model, run, partial(patch, model), 2e-5)
    assert ops == {"packed_swiglu", "swiglu"}
