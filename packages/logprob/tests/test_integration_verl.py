import os
import subprocess
import sys
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from samebits.core import trace
from samebits.core.testing import assert_same_bits, integers, normal
from samebits.core.testing.patches import assert_agree, output_and_gradients
from samebits.logprob import linear_token_stats, token_stats
from samebits.logprob.integrations.verl import patch

pytestmark = pytest.mark.filterwarnings("ignore:.* engine is not available")


@pytest.fixture
def model():
    from transformers import AutoModelForCausalLM, Qwen2Config

    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = Qwen2Config(vocab_size=40, hidden_size=16, intermediate_size=16, **heads)
    config.initializer_range = 0.3
    return AutoModelForCausalLM.from_config(config)


def assert_patch_agrees(model, run, ops):
    expected = output_and_gradients(model, run)
    with patch() as handle, trace() as records:
        with patch() as again:
            assert again.replaced == handle.replaced
        assert_agree(output_and_gradients(model, run), expected, 2e-5)
    assert {record.op for record in records if record.direction == "backward"} == ops
    assert_same_bits(output_and_gradients(model, run), expected)


@pytest.mark.parametrize("chunked", [False, True])
def test_the_fsdp_engine_imported_before_the_patch(model, chunked):
    from tensordict import TensorDict
    from verl.utils import tensordict_utils, torch_functional
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

    tokens = integers((12,), 0, high=40)
    sequences = torch.nested.nested_tensor_from_jagged(tokens, torch.tensor([0, 5, 12]))
    batch = TensorDict({"input_ids": sequences}, batch_size=[2])
    tensordict_utils.assign_non_tensor(batch, calculate_entropy=True, calculate_sum_pi_squared=True)
    arguments = {
        "input_ids_rmpad_rolled": tokens.roll(-1),
        "temperature_rmpad": torch.full((12,), 0.8),
        "pad_size": 0,
    }

    def run():
        engine = object.__new__(FSDPEngineWithLMHead)  # its constructor needs GPUs
        engine.use_ulysses_sp = False
        engine.engine_config = SimpleNamespace(
            entropy_checkpointing=False,
            entropy_from_logits_with_chunking=chunked,
            entropy_from_logits_chunk_size=5,
        )
        engine.compute_entropy_from_logits = getattr(
            torch_functional, "entropy_from_logits" + "_with_chunking" * chunked
        )
        outputs = engine.prepare_model_outputs(model(tokens[None]), arguments, batch, None)
        assert outputs.keys() == {"log_probs", "entropy", "sum_pi_squared"}
        return torch.stack([x.values() for x in outputs.values()])

    assert_patch_agrees(model, run, {"selected_logprob", "token_stats"})


def test_the_fused_forwards(model):
    from verl.models.transformers import dense_common

    def run(forward=dense_common.forward_with_torch_backend):
        output = forward(model, integers((2, 6), 0, high=40), temperature=0.8, return_dict=True)
        return torch.stack([output.log_probs.flatten(), output.entropy.flatten()])

    assert_patch_agrees(model, run, {"linear_logprob"})
    with patch():  # verl's own Triton head needs a GPU
        by_triton = partial(run, dense_common.forward_with_triton_backend)
        assert_same_bits(output_and_gradients(model, by_triton), output_and_gradients(model, run))


def test_entropy_compiled_as_the_engines_do():
    from verl.utils import torch_functional

    logits = normal((5, 40), 0)
    with patch():
        entropy = torch.compile(torch_functional.entropy_from_logits, dynamic=True, backend="eager")
        assert_same_bits(entropy(logits), token_stats(logits, torch.arange(5)).entropy)


@pytest.mark.parametrize("flash_attn", [False, True])
def test_logits_are_overwritten_only_where_verl_would(monkeypatch, flash_attn):
    from verl.utils import torch_functional

    monkeypatch.setattr(torch_functional, "FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE", flash_attn)
    leaf = normal((5, 40), 0).requires_grad_()
    logits = leaf.clone()
    with patch():
        torch_functional.logprobs_from_logits(logits, torch.arange(5)).sum().backward()
    assert torch.equal(logits, leaf.grad if flash_attn else leaf)


def test_megatrons_twins_in_workers_that_verl_patches(tmp_path):
    (tmp_path / "use_samebits.py").write_text(
        "from samebits.logprob.integrations.verl import patch\nhandle = patch()\n"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"VERL_USE_EXTERNAL_MODULES": "use_samebits", "PYTHONPATH": path}
    command = [sys.executable, __file__, str(tmp_path / "store")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def with_gradient(function, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    result = function(*(x.clone() for x in leaves))  # Megatron writes over its logits
    return result.detach(), *torch.autograd.grad(result, leaves, normal(result.shape, 9))


def on_one_of_two_ranks(rank, store):
    from megatron.core import parallel_state
    from verl.utils.kernel import linear_cross_entropy as fused
    from verl.utils.megatron import tensor_parallel as twins

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    logits, labels = normal((2, 3, 80), 0), integers((2, 3), 1, high=80)
    mine = slice(40 * rank, 40 * rank + 40)
    calls = [
        ("logprob", lambda x: twins.vocab_parallel_log_probs_from_logits(x, labels)),
        ("entropy", lambda x: twins.vocab_parallel_entropy(x)),
        ("entropy", lambda x: twins.vocab_parallel_entropy_with_chunking(x, chunk_size=3)),
        ("sum_p_squared", lambda x: twins.vocab_parallel_sum_pi_squared(x)),
    ]
    results = [with_gradient(call, logits[..., mine]) for _, call in calls]
    for (field, _), result in zip(calls, results, strict=True):
        whole, gradient = with_gradient(lambda x: vars(token_stats(x, labels))[field], logits)  # noqa: B023
        assert_same_bits(result, (whole, gradient[..., mine]), label=field)

    hidden, weight = normal((6, 16), 2), normal((80, 16), 3)
    group = parallel_state.get_tensor_model_parallel_group()
    got = with_gradient(
        lambda *x: sum(fused.linear_cross_entropy(*x, labels, 0.8, "none", group)),
        *(hidden, weight[mine]),
    )
    dist.all_reduce(got[1], group=group)  # as Megatron's sequence parallelism does next

    def unsharded(*x):
        stats = linear_token_stats(*x, labels.flatten(), temperature=0.8)
        return stats.logprob + stats.entropy

    whole, grad_hidden, grad_weight = with_gradient(unsharded, hidden, weight)
    assert_same_bits(got[0], whole)
    torch.testing.assert_close(got[1:], (grad_hidden, grad_weight[mine]))

    sys.modules["use_samebits"].handle.undo()
    with trace() as records:
        for (_, call), result in zip(calls[:3], results, strict=False):
            torch.testing.assert_close(with_gradient(call, logits[..., mine]), result)
        torch.testing.assert_close(calls[3][1](logits[..., mine]), results[3][0])  # no gradient
    assert records == []


if __name__ == "__main__":
    import verl  # noqa: F401  (which imports use_samebits)

    torch.multiprocessing.start_processes(on_one_of_two_ranks, sys.argv[1:], 2, start_method="fork")
