"""Inductor, CUDA graphs and FSDP."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import StaticCache

from samebits.core.testing import assert_same_bits
from samebits.core.testing.patches import assert_agree, output_and_gradients

from .tiny_models import each_kind, generate, padded, patched, rollout_and_training, sequences


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def assert_compiled_equals_eager(model, **options):
    ids, mask = padded(sequences(11, 6, device=model.device))
    compiled = torch.compile(model, **options)

    def results(each):
        def run():
            return each(ids, attention_mask=mask, use_cache=False).logits * mask[..., None]

        return output_and_gradients(model, run)

    got, expected = results(compiled), results(model)
    assert_same_bits(got["output"], expected["output"])
    assert_agree(got, expected, 0.05)


@pytest.mark.gpu
@each_kind
def test_inductor(family):
    assert_compiled_equals_eager(patched(family, "cuda").train(), fullgraph=True)


@each_kind
def test_one_graph_with_checkpointing(family):
    model = patched(family).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    fusable = []

    def backend(graph, inputs):
        for node in (
            x for each in graph.modules() for x in each.graph.nodes if x.op != "placeholder"
        ):
            value, name = (
                node.meta.get("example_value"),
                getattr(node.target, "__name__", node.target),
            )
            if name in ("add", "mul", "sigmoid", "gelu", "cos") and value.is_floating_point():
                fusable.append(node.stack_trace)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    # The `kernels` library sets a variable inside each attention, patched or not.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_compiled_equals_eager(model, fullgraph=True, backend=backend)
    assert fusable == []


def test_inductor_changes_the_bits_unless_pointwise_code_is_wrapped(device):
    model = patched("granite", device, num_hidden_layers=1, residual_multiplier=0.3)
    ids = sequences(9, device=device)[0][None]
    with torch.no_grad():
        layer, hidden = model.model.layers[0], model.model.embed_tokens(ids)
        tables = model.model.rotary_emb(hidden, torch.arange(9, device=device)[None])
        arguments = {"hidden_states": hidden, "position_embeddings": tables}
        assert_same_bits(torch.compile(layer)(**arguments), layer(**arguments))
        unwrapped = torch.compile(type(layer).forward)
        assert not torch.equal(unwrapped(layer, **arguments), layer(**arguments))


@pytest.mark.gpu
def test_generate_compiles_its_decode_step():
    model, batch = patched("qwen3", "cuda"), padded(sequences(13, 5, device="cuda"))
    options = {"cache_implementation": "static", "disable_compile": False}
    assert_same_bits(*rollout_and_training(model, *batch, **options))
    assert hasattr(model, "_compiled_call")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@torch.no_grad()
def test_a_decode_step_in_a_cuda_graph(family):
    model, (prompts, mask) = patched(family, "cuda"), padded(sequences(13, 5, device="cuda"))
    expected = generate(model, prompts, mask, tokens=7)
    cache, mask = StaticCache(model.config, 32), torch.nn.functional.pad(mask, (0, 19), value=1)
    model(prompts, attention_mask=mask, past_key_values=cache)
    token, graph = expected.sequences[:, 13:14].clone(), torch.cuda.CUDAGraph()
    assert_same_bits(model(token, mask, past_key_values=cache).logits[:, 0], expected.logits[1])
    with torch.cuda.graph(graph):
        logits = model(token, mask, past_key_values=cache).logits
    for step in range(2, 7):
        token.copy_(expected.sequences[:, 12 + step, None])
        graph.replay()
        assert_same_bits(logits[:, 0], expected.logits[step])


def test_fsdp_on_two_processes(tmp_path):
    script, store = Path(__file__).with_name("fsdp_rank.py"), tmp_path / "store"
    ranks = [subprocess.Popen([sys.executable, script, rank, store]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
