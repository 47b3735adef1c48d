"""Samples packed in a row of a patched model, in the forms that collators and trainers send."""

import sys
from functools import partial
from itertools import accumulate

import pytest
import torch
from transformers import DataCollatorWithFlattening

from samebits.core.testing import assert_same_bits, in_float64, integers
from samebits.core.testing.patches import assert_agree, output_and_gradients
from samebits.linattn.integrations.transformers import patch

from .hybrid_models import each_family, linear_layer, logits, new_cache, tiny

LENGTHS = (5, 1, 1, 2, 7)  # some are shorter than the convolution
TOKENS = 1 + integers((1, sum(LENGTHS)), 0, high=31)
OFFSETS = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
SEQ_IDX = torch.arange(len(LENGTHS)).repeat_interleave(OFFSETS.diff())[None].int()


def flattened(**options):
    samples = [{"input_ids": x} for x in TOKENS[0].split(LENGTHS)]
    batch = DataCollatorWithFlattening(**options)(samples)
    return {name: x for name, x in batch.items() if name not in ("input_ids", "labels")}


FORMS = {
    "the collator's default": flattened(),
    "the collator's all": flattened(return_flash_attn_kwargs=True, return_seq_idx=True),
    "cu_seq_lens_q": flattened(return_flash_attn_kwargs=True, return_position_ids=False),
    "seq_idx": {"seq_idx": SEQ_IDX},
    "int64 cu_seqlens": {"cu_seqlens": OFFSETS.long(), "cu_seqlens_cpu": OFFSETS.long()},
    "empty samples": {"cu_seq_lens_q": OFFSETS.repeat_interleave(2)},
    "no last offset": {"cu_seq_lens_q": OFFSETS[:-1]},
    "positions that run on": {"cu_seq_lens_q": OFFSETS, "position_ids": torch.arange(16)[None]},
    "positions from 2": {"position_ids": POSITIONS.int() + 2},
    "a mask of ones": {"position_ids": POSITIONS, "attention_mask": torch.ones_like(TOKENS)},
    "M-RoPE's three rows": {"position_ids": POSITIONS.expand(3, 1, -1)},
    "M-RoPE's four rows": {"position_ids": POSITIONS.expand(4, 1, -1)},
}


def alone(model, tokens=TOKENS, lengths=LENGTHS):
    return torch.cat([logits(model, x, use_cache=False) for x in tokens.split(lengths, 1)], 1)


def assert_close(got, expected):
    assert_agree({"logits": got.detach()}, {"logits": expected.detach()}, 2e-5)


@pytest.fixture(scope="module")
def patched():
    """A patched model, and the unpatched one's results for each sample alone."""
    model = tiny()
    expected = output_and_gradients(model, partial(alone, model))
    with pytest.raises(AssertionError, match="is off by"):
        assert_close(
            logits(model, TOKENS, position_ids=POSITIONS, use_cache=False), expected["output"]
        )
    patch(model)
    return model, expected


@pytest.mark.parametrize("form", FORMS)
def test_each_sample_has_its_own_logits_and_gradients(patched, form):
    model, expected = patched
    got = output_and_gradients(model, partial(logits, model, TOKENS, **FORMS[form]))
    assert_agree(got, expected, 2e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@each_family
def test_every_family_under_checkpointing(family, reentrant):
    model = tiny(family, attn_implementation="eager" if reentrant else "sdpa")
    expected = output_and_gradients(model, partial(alone, model))
    patch(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def run():  # the second call comes between the first and its backward
        packed = logits(model, TOKENS, position_ids=POSITIONS)
        return packed + 0 * logits(model, TOKENS)

    assert_agree(output_and_gradients(model, run), expected, 2e-4)


@each_family
def test_a_packed_sample_has_the_bits_of_that_sample_alone(device, family):
    model, lengths, seen = tiny(family, device), (3, 70, 1, 6), []
    tokens = 1 + integers((1, sum(lengths)), 0, high=31).to(device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    linear_layer(model).register_forward_hook(lambda *call: seen.append(call[-1]))
    patch(model)
    with in_float64():  # the projections and the norm aren't ours
        logits(model, tokens)
        logits(model, tokens, position_ids=positions)
        alone(model, tokens, lengths)
    unmarked, packed, *samples = seen
    assert_same_bits(packed, torch.cat(samples, 1))
    assert not torch.equal(packed, unmarked)


@pytest.mark.parametrize("mark", ["position_ids", "seq_idx", "cu_seq_lens_q"])
@pytest.mark.parametrize("masked", [False, True])
def test_several_packed_rows_with_padding(patched, mark, masked):
    """The rows hold samples of 5, 1 and 1 tokens and of 2 and 7, and padding after or before."""
    model, expected = patched
    real = torch.tensor([[1] * 7 + [0] * 4, [0] * 2 + [1] * 9]).bool()
    marks = {
        "position_ids": torch.zeros(2, 11).long().masked_scatter(real, POSITIONS),
        "seq_idx": torch.full((2, 11), -1).int().masked_scatter(real, SEQ_IDX),
        "cu_seq_lens_q": torch.tensor([0, 5, 6, 7, 11, 13, 15, 22], dtype=torch.int32),
    }
    tokens = torch.zeros(2, 11).long().masked_scatter(real, TOKENS)
    got = logits(model, tokens, attention_mask=real if masked else None, **{mark: marks[mark]})
    assert_close(got[real][None], expected["output"])


def test_an_overflow_stays_in_its_sample(patched):
    layer = linear_layer(model := patched[0])
    x = model.model.embed_tokens(TOKENS).detach()
    expected = layer(x, cu_seqlens=OFFSETS)
    x[:, 4] = torch.inf
    assert_same_bits(layer(x, cu_seqlens=OFFSETS)[:, 5:], expected[:, 5:])


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ({"linear_conv_kernel_dim": 2}, torch.float32),
        ({"linear_conv_kernel_dim": 5}, torch.float32),
        ({"hidden_act": "gelu"}, torch.float32),
        ({}, torch.float64),
    ],
    ids=str,
)
def test_other_convolutions(changes, dtype):
    model = tiny(changes=changes).to(dtype)
    expected = alone(model)
    patch(model)
    assert_close(logits(model, TOKENS, seq_idx=SEQ_IDX), expected)


def test_a_wider_convolution_gives_causal_conv1d_what_it_takes(monkeypatch):
    """That library needs a GPU. This stands in for it, with the layout of one sample alone."""
    model = tiny(changes={"linear_conv_kernel_dim": 5})
    expected = alone(model)
    patch(model)
    calls = []

    def causal_conv1d_fn(x, weight, bias, *, activation):
        calls.append((x.stride(1), activation))
        padded = torch.nn.functional.pad(x, (weight.shape[1] - 1, 0))
        windows = padded.unfold(2, weight.shape[1], 1)
        return torch.nn.functional.silu((windows * weight[:, None]).sum(-1))

    monkeypatch.setattr(sys.modules[type(model).__module__], "causal_conv1d_fn", causal_conv1d_fn)
    assert_close(logits(model, TOKENS, seq_idx=SEQ_IDX), expected)
    logits(model, TOKENS, use_cache=False)
    assert calls == [(1, "silu")] * 2


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0"])
def test_a_patch_of_a_part(patched, part):
    model = tiny()
    patch(model.get_submodule(part))
    got = logits(model, TOKENS, position_ids=POSITIONS, use_cache=False)
    assert_close(got, patched[1]["output"])


def test_a_patch_of_one_layer_warns_and_takes_offsets():
    layer = linear_layer(model := tiny())
    with pytest.warns(UserWarning, match="can't see position_ids"):
        patch(layer)
    x, cache = model.model.embed_tokens(TOKENS).detach(), new_cache(model)
    with in_float64():
        expected = torch.cat([layer(sample) for sample in x.split(LENGTHS, 1)], 1)
        assert_same_bits(layer(x, cache, cu_seq_lens_q=OFFSETS), expected)
    with pytest.raises(ValueError, match="can't continue packed sequences"):
        layer(x, cache)


def test_positional_arguments(patched):
    model, expected = patched
    hidden = model.model(TOKENS, torch.ones_like(TOKENS), POSITIONS).last_hidden_state
    assert_close(model.lm_head(hidden), expected["output"])


def test_compiled(patched):
    """Offsets keep the graph whole. Positions have to be read, which breaks it."""
    model, expected = patched
    for marks, whole in (({"cu_seq_lens_q": OFFSETS}, True), ({"position_ids": POSITIONS}, False)):
        torch.compiler.reset()
        compiled = torch.compile(model, backend="eager", fullgraph=whole)
        assert_close(logits(compiled, TOKENS, **marks), expected["output"])


@pytest.mark.parametrize("exported", [False, True])
def test_a_whole_graph_takes_positions_that_pack_nothing(patched, exported):
    model, _ = patched
    plain = {"position_ids": torch.arange(TOKENS.shape[1])[None], "use_cache": False}
    torch.compiler.reset()
    if exported:
        whole = torch.export.export(model, (TOKENS,), plain).module()
    else:
        whole = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(whole(TOKENS, **plain).logits, model(TOKENS, **plain).logits)
    with pytest.raises(RuntimeError, match="position_ids marks packed samples"):
        whole(TOKENS, **plain | {"position_ids": POSITIONS})


MASK = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 1, 1, 0]])
COUNTED = MASK.cumsum(1) - 1
# A text token, an image of 2 x 3, and a text token.
IMAGE = torch.tensor([[0, 1, 1, 1, 1, 1, 1, 4], [0, 1, 1, 1, 2, 2, 2, 4], [0, 1, 2, 3, 1, 2, 3, 4]])


@pytest.mark.parametrize(
    ("mask", "positions"),
    [
        (MASK, COUNTED),
        (MASK, COUNTED.clamp(min=0)),
        (MASK, COUNTED.masked_fill(MASK == 0, 0)),
        (MASK, COUNTED.masked_fill(MASK == 0, 1).expand(3, 2, 8)),
        (MASK, torch.arange(8)[None]),
        (None, IMAGE[:, None].expand(3, 2, 8)),
        (None, IMAGE[:, None].expand(3, 2, 8) - 1),
        (None, torch.cat([torch.arange(8)[None], IMAGE])[:, None].expand(4, 2, 8)),
        (None, IMAGE[:1]),
    ],
)
def test_padding_and_images_are_not_packing(patched, mask, positions):
    model, seen = patched[0], []
    with linear_layer(model).register_forward_hook(lambda *call: seen.append(call[-1])):
        logits(model, TOKENS.view(2, 8), attention_mask=mask)
        output = model(TOKENS.view(2, 8), attention_mask=mask, position_ids=positions)
    assert_same_bits(*seen)
    assert output.past_key_values is not None


@torch.no_grad()
def test_decode_reads_no_mark(patched):
    """A tensor on the meta device has no values, so reading one would raise."""
    layer = linear_layer(model := patched[0])
    x, caches = model.model.embed_tokens(TOKENS), (new_cache(model), new_cache(model))
    for cache in caches:
        layer(x, cache)
    decode = partial(model.model.layers[0], x[:, :1], position_embeddings=None)
    marks = {name: POSITIONS[:, :1].to("meta") for name in ("position_ids", "seq_idx")}
    assert_same_bits(decode(past_key_values=caches[0], **marks), decode(past_key_values=caches[1]))


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"cu_seq_lens_q": OFFSETS * 2}, "cu_seq_lens_q must end at or before the token count, 16"),
        ({"cu_seqlens": OFFSETS[1:]}, "cu_seqlens must start at 0"),
        ({"cu_seqlens": OFFSETS[None]}, r"cu_seqlens must be \[N \+ 1\]"),
        ({"cu_seqlens": OFFSETS}, "cu_seqlens must index the flattened batch"),
        ({"seq_idx": SEQ_IDX}, r"seq_idx must end in \[B, T\], \[2, 8\]"),
        (
            {"seq_idx": SEQ_IDX.view(2, 8), "attention_mask": MASK},
            "attention_mask has padding inside a sample that seq_idx packs",
        ),
    ],
)
def test_marks_that_cannot_be_served_are_named(patched, marks, message):
    with pytest.raises(ValueError, match=message):
        logits(patched[0], TOKENS.view(2, 8), **marks)


def test_a_cache_refuses_packed_samples_and_stays_as_it_was(patched):
    model = patched[0]
    cache = new_cache(model)
    logits(model, TOKENS[:, :9], cache)
    with pytest.raises(ValueError, match="past_key_values holds one sequence a row"):
        logits(model, TOKENS, cache, position_ids=POSITIONS)
    with pytest.raises(ValueError, match="can't continue packed sequences"):
        linear_layer(model)(model.model.embed_tokens(TOKENS), cache, cu_seqlens=OFFSETS)
    assert_close(logits(model, TOKENS[:, 9:], cache), logits(model, TOKENS)[:, 9:])


def test_parents_that_other_code_wrapped_before_the_patch():
    """As accelerate's mixed precision and `torch.compile(module.forward)` do."""
    model, calls = tiny(), []
    parents = model.model, model.model.layers[0]

    def wrap(forward):
        return lambda *args, **kwargs: calls.append(kwargs) or forward(*args, **kwargs)

    for module in parents:
        module.forward = wrap(module.forward)
    wrappers = [module.forward for module in parents]
    tokens, positions = 1 + torch.arange(12)[None], torch.arange(6).repeat(2)[None]

    def leak():
        packed = logits(model, tokens, position_ids=positions, use_cache=False)
        return (packed[:, 6:] - logits(model, tokens[:, 6:])).abs().max()

    assert leak() > 1e-2
    with patch(model), patch(model):
        calls.clear()
        assert leak() < 1e-4
    assert len(calls) == 4
    assert not any("inner" in keywords for keywords in calls)
    assert [module.forward for module in parents] == wrappers
