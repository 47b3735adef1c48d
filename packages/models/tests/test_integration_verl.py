"""verl's FSDP engine, from building the model to its log-probs."""

import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from samebits.core.patching import PatchError
from samebits.core.testing import assert_same_bits
from samebits.core.testing.patches import one_rank_mesh
from samebits.logprob import selected_logprob
from samebits.models import patch as patch_model
from samebits.models.integrations.verl import patch

from .tiny_models import VOCABULARY, fsdp1, generate, padded, patched, sequences, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.* engine is not available")

TEMPERATURE, NEW_TOKENS = 0.7, 5


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Its constructor needs GPUs, so it gets here only what the steps under test read."""
    from transformers import Qwen2ForCausalLM
    from transformers.integrations import flash_attention
    from verl.models.transformers import monkey_patch
    from verl.workers.engine.fsdp import transformer_impl as fsdp

    for owner, name in (
        (Qwen2ForCausalLM, "forward"),
        (flash_attention, "_flash_attention_forward"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # verl replaces them for good
    monkeypatch.setattr(fsdp, "get_device_id", lambda: "cpu")
    monkeypatch.setattr(monkey_patch, "is_trl_available", lambda: False)  # it wants an older one
    model = tiny("qwen2", dtype=torch.float32, architectures=["Qwen2ForCausalLM"])
    model.save_pretrained(tmp_path)
    engine = object.__new__(fsdp.FSDPEngineWithLMHead)
    engine.engine_config = SimpleNamespace(
        model_dtype=None, forward_only=False, mixed_precision=None
    )
    engine.model_config = SimpleNamespace(
        hf_config=model.config,
        local_path=tmp_path,
        model_type="language_model",
        trust_remote_code=False,
        tokenizer=range(VOCABULARY),
        processor=None,
        use_liger=False,
        fused_kernel_options={"impl_backend": "torch"},
        enable_gradient_checkpointing=True,
    )
    engine.use_remove_padding, engine.use_ulysses_sp, engine.pad_to_length = True, False, False
    engine.device_mesh, engine.ulysses_sequence_parallel_size = None, 1
    return engine


@cache
def rollout(masked=()):
    """The rows, and their last tokens' log-probs, from a sampler with the weights' bf16 copy."""
    sampler = tiny("qwen2")
    with patch_model(sampler):
        options = {"temperature": TEMPERATURE, "suppress_tokens": [0, *masked]}
        sampled = generate(sampler, *padded(sequences(7, 2, 4)), NEW_TOKENS, **options)
    tokens, logits = sampled.sequences, torch.stack(sampled.logits, 1)
    logits[..., list(masked)] = -torch.inf
    logprobs = selected_logprob(logits, tokens[:, -NEW_TOKENS:], temperature=TEMPERATURE)
    return [row[row != 0] for row in tokens], logprobs


def fsdp2(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def trained_logprobs(engine, rows, fused, shard=fsdp2, **options):
    from tensordict import TensorDict
    from verl.utils.tensordict_utils import assign_non_tensor

    def jagged(values):
        return torch.nested.as_nested_tensor(values, layout=torch.jagged)

    positions = [torch.arange(len(row)) for row in rows]
    batch = TensorDict({"input_ids": jagged(rows), "position_ids": jagged(positions)}, [len(rows)])
    assign_non_tensor(batch, temperature=TEMPERATURE, use_fused_kernels=fused, **options)
    engine.model_config.use_fused_kernels = fused
    with one_rank_mesh() as mesh:
        engine.module = model = shard(engine._build_module().train(), mesh)
        engine.get_data_parallel_group = mesh.get_group
        loss, output = engine.forward_step(
            batch, lambda model_output, **_: (model_output["log_probs"].values().sum(), {}), False
        )
        loss.backward()
        gradients = [getattr(x.grad, "full_tensor", x.grad.clone)() for x in model.parameters()]
        assert all(x.any() and x.isfinite().all() for x in gradients)
    logprobs = output["model_output"]["log_probs"].unbind()
    return torch.stack([x[-NEW_TOKENS - 1 : -1] for x in logprobs]).float()


def test_an_unpatched_engines_ratio_is_not_1(engine):
    rows, sampled = rollout()
    assert (trained_logprobs(engine, rows, fused=False) != sampled).all()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_remove_padding": False}, {"shard": lambda model, _: fsdp1(model)}],
    ids=["packed", "padded", "fsdp1"],
)
def test_the_ratio_is_1(engine, fused, options):
    rows, sampled = rollout()
    with patch(on_uncovered="raise"):
        assert_same_bits(trained_logprobs(engine, rows, fused, **options), sampled)


@pytest.mark.parametrize(("fused", "masks"), [(False, True), (True, True), (False, False)])
def test_tokens_that_verl_keeps_vllm_from_sampling(engine, fused, masks):
    placeholder = int(sequences(7)[0][3])  # a prompt holds one
    engine.model_config.tokenizer = range(VOCABULARY - 6)
    engine.model_config.processor = SimpleNamespace(image_token_id=placeholder)
    rows, sampled = rollout(masked=(placeholder, *range(VOCABULARY - 6, VOCABULARY)))
    with patch(on_uncovered="raise", mask_vocabulary=masks):
        trained = trained_logprobs(engine, rows, fused)
    assert torch.equal(trained, sampled) == masks
    assert "lm_head.bias" not in engine.module.state_dict()


def test_a_dtype_that_fsdp_would_round_away_is_refused(engine):
    with patch(dtype=torch.float16), pytest.raises(PatchError, match=r"dtype must be.*bfloat16"):
        trained_logprobs(engine, sequences(7), fused=False)


def test_the_old_trl_that_verl_installs_is_not_named(monkeypatch):
    import trl.trainer.utils
    import verl.utils.torch_functional

    monkeypatch.delattr(trl.trainer.utils, "_ChunkedLogProbFunction")
    assert patch_model(tiny()).uncovered == {}
    monkeypatch.delitem(sys.modules, verl.utils.torch_functional.__name__)
    assert list(patch_model(tiny(), on_uncovered="ignore").uncovered) == ["trl"]


def test_a_bad_option_is_refused_before_an_engine_is_made():
    with pytest.raises(ValueError, match="on_uncovered must be"):
        patch(on_uncovered="error")


def test_sequence_parallelism_is_refused(monkeypatch):
    from verl.utils import ulysses

    model = patched()
    monkeypatch.setattr(ulysses, "get_ulysses_sequence_parallel_world_size", lambda: 2)
    with pytest.raises(PatchError, match="sequence parallelism"):
        model(*padded(sequences(4)))
