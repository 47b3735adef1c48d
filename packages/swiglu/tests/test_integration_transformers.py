import copy
import importlib
from functools import partial

import pytest
import torch

from samebits.core import trace
from samebits.core.patching import PatchError
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.core.testing.patches import assert_patch_keeps_the_model, output_and_gradients
from samebits.swiglu import swiglu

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


@pytest.mark.parametrize(
    ("family", "config", "name", "arguments"),
    [
        ("deepseek_v4", "DeepseekV4Config", "DeepseekV4MLP", ()),
        ("deepseek_v4", "DeepseekV4Config", "DeepseekV4Experts", ()),
        ("glm5_next", "Glm5NextTextConfig", "Glm5NextTextMLP", ()),
        ("glm5_next", "Glm5NextTextConfig", "Glm5NextTextExperts", ()),
        ("glm5_next", "Glm5NextVisionConfig", "Glm5NextVisionMLP", ()),
        ("step3p7", "Step3p7TextConfig", "Step3p7MLP", (0,)),
        ("step3p7", "Step3p7TextConfig", "Step3p7Experts", (0,)),
        ("llama4", "Llama4TextConfig", "Llama4TextMLP", ()),
        ("llama4", "Llama4TextConfig", "Llama4TextExperts", ()),
        ("qwen2_5_vl", "Qwen2_5_VLVisionConfig", "Qwen2_5_VLMLP", ()),
    ],
)
def test_other_layouts(patch, family, config, name, arguments):
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = getattr(source, config)()
    for size in ("hidden_size", "out_hidden_size", "intermediate_size", "moe_intermediate_size"):
        setattr(config, size, 16)
    module = getattr(source, name)(config, *arguments)
    for seed, parameter in enumerate(module.parameters()):
        parameter.data = normal(parameter.shape, seed, std=0.3)
    for limit in vars(module).keys() & {"limit", "swiglu_limit"}:
        setattr(module, limit, 0.5)
    routes = (
        (integers((16, 2), 1, high=4), normal((16, 2), 2)) if "_apply_gate" in dir(module) else ()
    )
    run = partial(module, normal((16, 16), 0), *routes)
    assert assert_patch_keeps_the_model(module, run, partial(patch, module), 2e-6)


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
    experts = model.model.layers[1].mlp.experts
    original = type(experts)

    class Newer(original):
        def _apply_gate(self, gate_up):
            return 2 * super()._apply_gate(gate_up)

    experts.__class__ = Newer
    with pytest.raises(PatchError, match=r"layers\.1\.mlp\.experts\._apply_gate has an unknown"):
        patch(model)
    with trace() as records:
        run()
    assert records == []
    model.config._experts_implementation = "sonicmoe"
    with pytest.raises(PatchError, match="under experts_implementation 'sonicmoe'"):
        patch(model)
