import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from samebits.core import trace
from samebits.core.patching import PatchError
from samebits.core.testing import assert_same_bits, in_float64
from samebits.core.testing.float64 import KINDS
from samebits.core.testing.patches import (
    assert_agree,
    assert_patch_keeps_the_model,
    output_and_gradients,
)
from samebits.linattn import StateCache
from samebits.linattn.integrations.transformers import patch

from .hybrid_models import (
    VERSION,
    each_family,
    linear_layer,
    logits,
    new_cache,
    since,
    tiny,
    tokens_and_mask,
)

STATIC_CACHE = {"cache_implementation": "static", "disable_compile": True}


@pytest.mark.parametrize("use_cache", [True, False])
@each_family
def test_outputs_and_gradients(family, use_cache):
    model = tiny(family)
    tokens, mask = tokens_and_mask(70)
    mask[0, 30:33] = mask[1, -4:] = 0

    def run():
        return logits(model, tokens, attention_mask=mask, use_cache=use_cache) * mask[..., None]

    ops = assert_patch_keeps_the_model(model, run, partial(patch, model), 2e-4)
    assert ops == {"causal_conv1d", "kda" if family == "kimi_linear" else "gdn"}


@each_family
def test_a_layer_returns_the_training_bits_at_every_decoded_token(device, family):
    """The prompts are padded for `generate` and not for training. Decode crosses a chunk's end."""
    model = tiny(family, device)
    layer, seen = linear_layer(model), []
    layer.register_forward_hook(
        lambda _, args, kwargs, output: seen.append((*args, kwargs.get("hidden_states"), output)),
        with_kwargs=True,
    )

    def both_passes():
        tokens, mask = tokens_and_mask(60, device)
        with in_float64(*KINDS.keys() - {"convolution"}):  # the projections and norm aren't ours
            seen.clear()
            model.generate(tokens, attention_mask=mask, max_new_tokens=14, do_sample=True)
            inputs, outputs = (torch.cat([call[at] for call in seen], 1) for at in (0, -1))
            trained = [layer(inputs[:1]), layer(inputs[1:, 5:])]
        assert all(x.requires_grad for x in trained)
        return [outputs[:1], outputs[1:, 5:]], trained

    if device.type == "cpu":  # on a GPU it would run FLA, which tunes itself for minutes
        with pytest.raises(AssertionError, match="differ"):
            assert_same_bits(*both_passes())
    patch(model)
    assert_same_bits(*both_passes())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"prefill_chunk_size": 4},
        *([STATIC_CACHE] if VERSION >= (5, 13) else []),  # until then hybrids had none
    ],
    ids=str,
)
def test_generate_agrees_with_the_unpatched_model(options):
    model = tiny()
    tokens, mask = tokens_and_mask(12)
    options = options | {"return_dict_in_generate": True, "output_logits": True}
    generate = partial(model.generate, tokens, attention_mask=mask, max_new_tokens=6, **options)
    expected = generate(prefill_chunk_size=None)  # some versions lose track between chunks
    patch(model)
    got = generate()
    assert torch.equal(got.sequences, expected.sequences)
    assert_agree(*({"logits": torch.stack(x.logits)} for x in (got, expected)), 2e-5)
    assert isinstance(got.past_key_values.layers[0]._states, StateCache)


@pytest.mark.parametrize("rows", [[1, 0], [1, 1, 0], [1]], ids=str)
@pytest.mark.parametrize("prefill_mode", [torch.no_grad, torch.enable_grad])
def test_the_states_follow_a_reordering(device, rows, prefill_mode):
    model, (tokens, _) = tiny(device=device), tokens_and_mask(70, device, (0, 0))
    patch(model)
    cache, rows = new_cache(model), torch.tensor(rows, device=device)
    with in_float64():
        with prefill_mode():
            logits(model, tokens[:, :67], cache)
        cache.reorder_cache(rows)
        with torch.no_grad():
            continued = logits(model, tokens[rows, 67:], cache)
            assert_same_bits(continued, logits(model, tokens[rows])[:, 67:])


@since(5, 15)
@torch.no_grad()
def test_drafted_tokens_are_rolled_back_exactly(device):
    model, (tokens, _) = tiny(device=device), tokens_and_mask(70, device, (0, 0))
    patch(model)
    cache = new_cache(model)
    with in_float64():
        expected = logits(model, tokens)
        logits(model, tokens[:, :60], cache)
        cache.activate_past_recording()
        assert_same_bits(logits(model, tokens[:, 60:62], cache), expected[:, 60:62])
        logits(model, tokens[:, :5], cache)
        with pytest.raises(ValueError, match="can't remove 8 tokens: 7 were recorded"):
            cache.crop(-8)
        cache.crop(-5)
        assert_same_bits(logits(model, tokens[:, 62:], cache), expected[:, 62:])


@since(5, 27)
def test_assisted_generation():
    model, prompt = tiny().eval(), torch.arange(1, 32).repeat(2)[None, :40]
    patch(model)
    generate = partial(model.generate, prompt, max_new_tokens=8)
    assert torch.equal(generate(prompt_lookup_num_tokens=3), generate())


@pytest.mark.parametrize("prefix_mode", [torch.no_grad, torch.enable_grad])
def test_training_after_a_cached_prefix(prefix_mode):
    layer = linear_layer(model := tiny())
    x = model.model.embed_tokens(tokens_and_mask(70, paddings=(0, 0))[0]).detach()
    patch(model)

    def gradient(run):
        leaf = x.clone().requires_grad_()
        with in_float64():
            output = run(leaf)
        return output, {"x": torch.autograd.grad(output.square().sum(), leaf)[0]}

    def in_two(leaf):
        cache = new_cache(model)
        with prefix_mode():
            layer(leaf[:, :30], cache)
        return layer(leaf[:, 30:], cache)

    output, got = gradient(in_two)
    expected_output, expected = gradient(lambda leaf: layer(leaf)[:, 30:])
    assert_same_bits(output, expected_output)
    if prefix_mode is torch.no_grad:
        expected["x"][:, :30] = 0
    assert_agree(got, expected, 1e-5)


@torch.no_grad()
def test_a_cache_from_before_the_patch_and_after_it():
    model, (tokens, _) = tiny(), tokens_and_mask(12)
    expected, cache = logits(model, tokens), new_cache(model)
    logits(model, tokens[:, :8], cache)
    with patch(model):
        twin = copy.deepcopy(cache)
        got = logits(model, tokens[:, 8:], cache)
        assert_agree({"logits": got}, {"logits": expected[:, 8:]}, 2e-5)
        logits(model, tokens[:, :1], twin)
        twin.layers[0].reset()
        x, layer = model.model.embed_tokens(tokens), linear_layer(model)
        with in_float64():
            assert_same_bits(layer(x, twin), layer(x))
    with pytest.raises(RuntimeError, match="only a patched one can use it"):
        logits(model, tokens[:, :2], cache)


@since(5, 17)
def test_checkpointing_saving_and_offloading(tmp_path):
    from accelerate import cpu_offload

    model, (tokens, _) = tiny("kimi_linear"), tokens_and_mask(12)
    run = partial(logits, model, tokens, use_cache=False)
    unpatched, handle = run(), patch(model)
    expected = output_and_gradients(model, run)
    model.gradient_checkpointing_enable()
    assert_same_bits(output_and_gradients(model, run), expected)
    assert handle.calls["model.layers.0.self_attn.forward"] == 3

    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_same_bits(logits(loaded, tokens, use_cache=False), unpatched)
    patch(cpu_offload(loaded, "cpu"))
    assert_same_bits(logits(loaded, tokens, use_cache=False), expected["output"])


@each_family
def test_children_that_are_fsdp_units_of_their_own(family):
    model, (tokens, _) = tiny(family), tokens_and_mask(12)
    run = partial(logits, model, tokens, use_cache=False)
    patch(model)
    expected = output_and_gradients(model, run)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for name, module in model.named_modules():
            if name.endswith(("conv1d", "forget_gate")):
                fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh)
        got = output_and_gradients(model, run)
        got |= {name: x.full_tensor() for name, x in got.items() if name != "output"}
    finally:
        torch.distributed.destroy_process_group()
    assert_agree(got, expected, 1e-6)


def test_compiled_training_and_decode():
    layer = linear_layer(model := tiny())
    x = model.model.embed_tokens(tokens_and_mask(12)[0]).detach()
    patch(model)
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: layer(*args), backend="aot_eager", fullgraph=True)
    mask = tokens_and_mask(12)[1]
    assert_same_bits(compiled(x, None, mask), layer(x, None, mask))
    with torch.no_grad():
        caches = new_cache(model), new_cache(model)
        for cache in caches:
            layer(x, cache)
        for token in x.split(1, 1)[:3]:
            assert_same_bits(compiled(token, caches[0]), layer(token, caches[1]))


@since(5, 17)
def test_kimis_gate_is_known_by_what_it_computes():
    model = tiny("kimi_linear")
    gate = linear_layer(model).forget_gate

    class Rewritten(type(gate)):
        floor = -torch.inf

        def forward(self, x):
            a = self.f_b_proj(self.f_a_proj(x)) + self.dt_bias
            rates = torch.nn.functional.softplus(a).unflatten(-1, (-1, self.head_dim))
            return (-self.A_log.exp() * rates).clamp(min=self.floor)

    gate.__class__ = Rewritten
    run = partial(logits, model, tokens_and_mask(6)[0])
    assert "kda" in assert_patch_keeps_the_model(model, run, partial(patch, model), 2e-4)
    with gate.register_forward_hook(lambda *call: 30 * call[-1]):  # then the gate itself is called
        assert_patch_keeps_the_model(model, run, partial(patch, model), 2e-4)
    gate.floor = -20.0
    with pytest.raises(PatchError, match="forget_gate has an unknown layout"):
        patch(model)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_model_that_an_earlier_release_patched_and_pickled(release):
    """The file has what the patch added to each module, and refers to modules by their paths."""
    model, fresh, (tokens, mask) = tiny(), tiny(), tokens_and_mask(12)
    with (Path(__file__).parent / f"data/patched-by-{release}.pickle").open("rb") as file:
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": model.get_submodule})
        for path, added in unpickler(file).load().items():
            vars(model.get_submodule(path)).update(added)
    patch(fresh)
    with trace() as records:
        got = logits(model, tokens, attention_mask=mask)
    assert [record.op for record in records] == ["causal_conv1d", "gdn"]
    assert_same_bits(got, logits(fresh, tokens, attention_mask=mask))


def test_float32_masters_under_autocast_convolve_as_their_copy():
    model, (tokens, _) = tiny(), tokens_and_mask(12)
    patch(model)
    layers, seen = [linear_layer(x) for x in (model, copy.deepcopy(model).bfloat16())], []
    x = model.model.embed_tokens(tokens).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        for layer in layers:
            layer.conv1d.register_forward_hook(lambda *call: seen.append(call[-1]))
            layer(x)
    assert_same_bits(*seen)


def test_refusals_change_nothing():
    model = tiny()
    with pytest.raises(PatchError, match="found no delta-rule layer"):
        patch(model.model.layers[1])
    layer = linear_layer(model)

    class NewerDeltaNet(type(layer)):
        def forward(self, *args, **kwargs):
            return -super().forward(*args, **kwargs)

    layer.__class__ = NewerDeltaNet
    with pytest.raises(PatchError, match=r"layers\.0\.linear_attn\.forward has an unknown layout"):
        patch(model)
    with trace() as records:
        logits(model, tokens_and_mask(6)[0])
    assert records == []
