"""moe, matmul and swiglu make a whole MoE layer, which agrees with transformers' own."""

from functools import partial

import pytest
import torch

from samebits.core.testing import assert_batch_invariant, assert_same_bits, normal
from samebits.core.testing.patches import assert_agree, output_and_gradients
from samebits.matmul import grouped_linear, linear
from samebits.moe import combine, dispatch, route
from samebits.swiglu import packed_swiglu

WIDTH, INNER, EXPERTS, K = 32, 16, 16, 3
SIGMOID = {"scoring": "sigmoid", "scale": 2.5}
# For each model: the class of its layer, its configuration, and the same as options of `route`.
FAMILIES = {
    "mixtral": ("MixtralSparseMoeBlock", {}, {}),
    "qwen3_moe": ("Qwen3MoeSparseMoeBlock", {"norm_topk_prob": False}, {"normalize": False}),
    "qwen3_next": ("Qwen3NextSparseMoeBlock", {"norm_topk_prob": True}, {}),
    "gpt_oss": ("GptOssMLP", {}, {}),
    "deepseek_v3": (
        "DeepseekV3MoE",
        {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
        SIGMOID | {"groups": 4, "top_groups": 2},
    ),
    "kimi_linear": ("KimiLinearMoE", {"routed_scaling_factor": 2.5}, SIGMOID),
}


def experts_of(x, routing, gate_up, down, biases=(None, None), **activation):
    rows, offsets, order = dispatch(x, routing.experts, len(down))
    inner = packed_swiglu(grouped_linear(rows, gate_up, offsets, biases[0]), **activation)
    return combine(grouped_linear(inner, down, offsets, biases[1]), routing.weights, order)


def ours(block, options, x):
    router, experts = getattr(block, "router", None) or block.gate, block.experts
    logits = linear(x, router.weight, getattr(router, "bias", None))
    routing = route(logits, K, bias=getattr(router, "e_score_correction_bias", None), **options)
    if hasattr(experts, "down_proj_bias"):  # gpt-oss
        weights = experts.gate_up_proj.mT, experts.down_proj.mT
        biases = experts.gate_up_proj_bias, experts.down_proj_bias
        activation = {"interleaved": True, "alpha": 1.702, "up_offset": 1.0, "limit": 7.0}
        return experts_of(x, routing, *weights, biases, **activation)
    result = experts_of(x, routing, experts.gate_up_proj, experts.down_proj)
    if hasattr(block, "shared_expert_gate"):
        return result + block.shared_expert_gate(x).sigmoid() * block.shared_expert(x)
    return result + block.shared_experts(x) if hasattr(block, "shared_experts") else result


@pytest.mark.peers
@pytest.mark.parametrize("family", FAMILIES)
def test_against_transformers(family):
    from importlib import import_module

    from transformers import AutoConfig

    name, settings, options = FAMILIES[family]
    config = AutoConfig.for_model(family, experts_implementation="eager", **settings)
    sizes = {"hidden_size": WIDTH, "num_experts_per_tok": K}
    sizes |= {f"{x}intermediate_size": INNER for x in ("", "moe_", "shared_expert_")}
    sizes |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS)
    config.update(sizes)
    block = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    for seed, tensor in enumerate(block.state_dict().values()):
        tensor.copy_(normal(tensor.shape, seed, std=0.25))
    block.x = torch.nn.Parameter(normal((2, 9, WIDTH), 99))  # so that its gradient is compared too

    def theirs():
        result = block(block.x)
        return result[0] if isinstance(result, tuple) else result

    expected = output_and_gradients(block, theirs)
    assert expected["router.weight" if family == "gpt_oss" else "gate.weight"].any()
    assert_agree(
        output_and_gradients(block, partial(ours, block, options, block.x)), expected, 1e-5
    )


@pytest.fixture
def weights(device):
    shapes = (EXPERTS, WIDTH), (EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)
    return [normal(x, at, std=0.25, dtype=torch.bfloat16).to(device) for at, x in enumerate(shapes)]


def test_a_token_alone_has_its_batchs_bits(weights, device):
    router, *experts = weights

    def layer(x):
        return experts_of(x, route(linear(x, router, out_dtype=torch.float32), K), *experts)

    x = normal((700 if device.type == "cuda" else 12, WIDTH), 9, dtype=torch.bfloat16)
    assert_batch_invariant(layer, x.to(device).requires_grad_())


def test_ranks_that_drop_each_others_experts_add_up(weights, backend, device):
    router, *experts = weights
    x = normal((3, WIDTH), 9, dtype=torch.bfloat16).to(device)
    routing = route(linear(x, router), 1)
    parts = [
        experts_of(
            x, routing._replace(experts=routing.experts - first), *(w[first:][:8] for w in experts)
        )
        for first in (0, 8)
    ]
    assert all(part.any() for part in parts)
    assert_same_bits(parts[0] + parts[1], experts_of(x, routing, *experts))
