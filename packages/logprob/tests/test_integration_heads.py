"""The frameworks' fused heads compute what each model's own head does, or say why they can't."""

import ast
import copy
import importlib.util
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from samebits.core import FallbackWarning, trace
from samebits.core.patching import PatchError
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.core.testing.patches import assert_agree, output_and_gradients
from samebits.logprob import linear_logprob
from samebits.logprob.integrations import trl, verl

pytestmark = pytest.mark.filterwarnings("ignore:.* engine is not available")

IDS = integers((2, 7), 0, high=40)
FAMILIES = {
    "gemma2": {"final_logit_softcapping": 3.0, "head_dim": 8},
    "recurrent_gemma": {"logits_soft_cap": 3.0, "block_types": ["attention"], "lru_width": 16},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "minicpm3": {"dim_model_base": 4, "q_lora_rank": 8, "kv_lora_rank": 8},  # scales hidden states
    "phi": {},  # has a bias
}


def tiny(family, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    sizes |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    config = AutoConfig.for_model(family, **sizes | FAMILIES.get(family, {}) | options)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.lm_head.weight.data = normal((40, 16), 1)
    if model.lm_head.bias is not None:
        model.lm_head.bias.data = normal((40,), 2)
    return model


def with_lora():
    from peft import LoraConfig, inject_adapter_in_model

    model = tiny("qwen2")
    inject_adapter_in_model(LoraConfig(target_modules=["lm_head"], init_lora_weights=False), model)
    return model.requires_grad_()


def with_hook():
    model = tiny("qwen2")
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.sin())
    return model


def with_a_token_forbidden():
    model = tiny("qwen2")

    class Forbidding(type(model)):
        def forward(self, *args, **kwargs):
            outputs = super().forward(*args, **kwargs)
            outputs.logits[..., 0] = -30.0
            return outputs

    model.__class__ = Forbidding
    return model


def by_itself(model, ids=IDS):
    logprobs = (model(ids, use_cache=False).logits[:, :-1] / 0.8).log_softmax(-1)
    return logprobs.gather(-1, ids[:, 1:, None])[..., 0]


def by_verl(model, forward, ids=IDS):
    outputs = forward(model, ids, temperature=0.8, return_dict=True, use_cache=False)
    return outputs.log_probs.view(ids.shape)[:, :-1]


def verls(backend):
    from verl.models.transformers import dense_common

    return getattr(dense_common, f"forward_with_{backend}_backend")


def lifted(module, name, **names):
    """One function of a verl module that imports only beside another transformers or Megatron."""
    path = Path(importlib.util.find_spec("verl").origin).parents[1] / module.replace(".", "/")
    tree = ast.parse(path.with_suffix(".py").read_text())
    source = next(ast.unparse(node) for node in tree.body if getattr(node, "name", "") == name)
    names |= {"__name__": module, "torch": torch}
    exec(f"from __future__ import annotations\n{source}", names)
    return names[name]


def assert_scores_as_itself(model, score, op="linear_logprob"):
    expected = output_and_gradients(model, lambda: by_itself(model))
    with trace() as records:
        assert_agree(output_and_gradients(model, score), expected, 5e-5)
    assert [record.op for record in records if record.direction == "backward"] == [op]


# verl's forward needs a key-value cache in the backbone's outputs.
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"recurrent_gemma"}))
def test_verl_scales_caps_and_adds_what_the_model_does(family):
    model, forwards = tiny(family), [verls("torch"), verls("triton")]
    assert (by_verl(model, forwards[0]) - by_itself(model)).abs().max() > 0.1
    with verl.patch():
        for forward in forwards:
            assert_scores_as_itself(model, lambda forward=forward: by_verl(model, forward))


def test_verl_has_the_bits_of_the_configs_numbers_after_it_replaced_the_forward(monkeypatch):
    from verl.models.transformers.monkey_patch import patch_forward_with_backends

    model = tiny("gemma2", final_logit_softcapping=49.0)  # 1 / 49 * 49 isn't 1
    monkeypatch.setattr(type(model), "forward", type(model).forward)
    patch_forward_with_backends(model, True, "torch")
    hidden, options = model.model(IDS)[0], {"softcap": 49.0, "temperature": 0.8}
    expected = linear_logprob(hidden[:, :-1], model.lm_head.weight, IDS[:, 1:], **options)
    with verl.patch():
        assert_same_bits(by_verl(model, torch.nn.Module.__call__), expected)
        torch.compiler.reset()
        compiled = torch.compile(model, backend="eager")
        assert_same_bits(by_verl(compiled, torch.nn.Module.__call__), expected)


@pytest.mark.parametrize("backend_name", ["torch", "triton"])
def test_verl_in_a_whole_graph_scores_a_plain_head_and_refuses_another(backend_name):
    plain, capped = tiny("gemma2", final_logit_softcapping=None), tiny("gemma2")
    torch.compiler.reset()
    whole = torch.compile(verls(backend_name), backend="eager", fullgraph=True)
    with verl.patch():
        assert_same_bits(by_verl(plain, whole), by_verl(plain, verls(backend_name)))
        with pytest.raises(RuntimeError, match="Gemma2ForCausalLM's head is more than a product"):
            by_verl(capped, whole)


def test_verls_heads_called_directly_in_a_whole_graph():
    from verl.utils.experimental.torch_functional import FusedLinearForPPO
    from verl.utils.kernel import linear_cross_entropy

    def both(*inputs):
        flat = linear_cross_entropy.linear_cross_entropy(*inputs)
        return FusedLinearForPPO().forward(*inputs), flat

    inputs = normal((2, 7, 16), 0), normal((40, 16), 1), IDS
    with verl.patch():
        whole = torch.compile(both, backend="eager", fullgraph=True)
        assert_same_bits(whole(*inputs), both(*inputs))


@pytest.mark.parametrize("backend_name", ["torch", "triton"])
@pytest.mark.parametrize(
    ("family", "prefix"),
    [("qwen2_vl", "Qwen2VL"), ("qwen3_vl", "Qwen3VL"), ("qwen3_5", "Qwen3_5"), ("glm4v", "Glm4v")],
)
def test_verls_forwards_for_vision_models(family, prefix, backend_name):
    """They only call the backbone, so a text model with a bias can stand in."""
    names = {
        f"{prefix}CausalLMOutputForPPO": SimpleNamespace,
        f"{family}_forward": lambda model, ids, **options: model.model(ids, **options),
        "DTensor": DTensor,
        "get_ulysses_sequence_parallel_world_size": lambda: 1,
    }
    module, model = f"verl.models.transformers.{family}", tiny("phi")
    forward = lifted(module, f"forward_with_{backend_name}_backend", **names)
    with verl.patch():
        assert_scores_as_itself(model, lambda: by_verl(model, forward))


@pytest.mark.parametrize("with_gradient", [False, True])
def test_trl_stays_patched_in_a_compiled_model(monkeypatch, with_gradient):
    from trl.trainer import utils

    monkeypatch.setattr(utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", 40)  # TRL's own then traces whole
    model, own = tiny("qwen2"), vars(utils._ChunkedLogProbFunction)["forward"]
    utils.add_fused_lm_head(model, 0.8)
    torch.compiler.reset()
    compiled, inputs = torch.compile(model, backend="eager"), {"labels": IDS, "fused_lm_head": True}
    with trl.patch(), torch.set_grad_enabled(with_gradient):
        with trace() as records:
            got = compiled(IDS, **inputs).log_probs
        assert records
        assert_same_bits(got, model(IDS, **inputs).log_probs)
    assert vars(utils._ChunkedLogProbFunction)["forward"] is own


UNFUSABLE = [
    (with_lora, "its LM head is a peft.tuners.lora"),
    (with_a_token_forbidden, "its forward does more than scale and cap"),
    (with_hook, "its LM head has hooks"),
]


@pytest.mark.parametrize(("make", "reason"), UNFUSABLE)
def test_verl_runs_any_other_head_as_it_is(make, reason):
    model = make()
    with verl.patch(), pytest.warns(FallbackWarning, match=reason):
        assert_scores_as_itself(model, lambda: by_verl(model, verls("torch")), "token_stats")


def by_trl(model):
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model, temperature=0.8)
    return lambda: model(IDS, labels=IDS, fused_lm_head=True).log_probs


@pytest.mark.parametrize("family", FAMILIES)
def test_trl_scales_caps_and_adds_what_the_model_does(family):
    score = by_trl(model := tiny(family))
    known_to_trl = family != "recurrent_gemma"
    assert ((score() - by_itself(model)).abs().max() < 1e-3) == known_to_trl
    with trl.patch():
        assert_scores_as_itself(model, score)


@pytest.mark.parametrize(("make", "reason"), UNFUSABLE[:2])
def test_trl_refuses_any_other_head(make, reason):
    with trl.patch(), pytest.raises(PatchError, match=reason):
        by_trl(make())()


def test_megatrons_output_layer():
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from verl.utils.kernel import linear_cross_entropy as kernel

    class Capped(ColumnParallelLinear):
        def forward(self, hidden):
            return super().forward(hidden).tanh()

    hidden, weight, bias = normal((7, 1, 16), 0), normal((40, 16), 1), normal((40,), 2)

    def score(kind):
        processor = lifted(
            "verl.models.mcore.model_forward_fused",
            "fused_output_processor",
            CausalLMOutputForPPO=SimpleNamespace,
            linear_cross_entropy=kernel.linear_cross_entropy,
            parallel_state=SimpleNamespace(get_tensor_model_parallel_group=lambda: None),
            has_config_logger_enabled=lambda config: False,
        )
        layer = object.__new__(kind)  # its constructor needs process groups
        vars(layer).update(weight=weight, bias=bias)
        return processor(
            hidden_states=hidden,
            output_layer=layer,
            output_weight=None,
            labels=IDS[0],
            context=SimpleNamespace(temperature=1.0),
            config=SimpleNamespace(sequence_parallel=False, use_mup=True, mup_output_mult=0.25),
        ).log_probs

    with verl.patch():
        expected = linear_logprob(hidden[:, 0], weight, IDS[0], bias=bias, logit_scale=0.25)
        assert_same_bits(score(ColumnParallelLinear), expected)
        with pytest.raises(PatchError, match="output layer, a Capped"):
            score(Capped)


def test_a_head_that_is_its_own_fsdp2_unit(tmp_path):
    command = [sys.executable, __file__, str(tmp_path / "store")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def on_one_of_two_ranks(rank, store, models, forward):
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for model in models:
        whole = copy.deepcopy(model)
        (expected := by_itself(whole)).sum().div(2).backward()  # FSDP averages over the ranks
        fully_shard(model.lm_head, mesh=mesh)
        model.forward = forward.__get__(model)
        fully_shard(model, mesh=mesh)
        with verl.patch():
            logprobs = by_verl(model, torch.nn.Module.__call__, IDS[rank : rank + 1])
        logprobs.sum().backward()
        torch.testing.assert_close(logprobs[0], expected[rank])
        for sharded, plain in zip(model.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(sharded.grad.full_tensor(), plain.grad, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    verl.patch().undo()  # imports verl once, for both ranks
    arguments = sys.argv[1], [tiny("phi"), with_lora()], verls("torch")
    torch.multiprocessing.start_processes(on_one_of_two_ranks, arguments, 2, start_method="fork")
