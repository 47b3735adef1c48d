"""A cached CUDA call skips its checks once its signature is known, to no other effect."""

import copy

import pytest
import torch

from samebits.core import BackendError, QualificationError, strict, trace, use_backend
from samebits.core.testing import assert_same_bits
from samebits.linattn import StateCache, gdn, ops
from samebits.linattn.samples import TOKEN_INPUTS, cache_for, sample

pytestmark = pytest.mark.gpu


def token(inputs, at):
    return inputs | {n: x[:, at : at + 1].clone() for n, x in inputs.items() if n in TOKEN_INPUTS}


@pytest.fixture
def inputs(run):
    return run.moved(sample("gdn", (2, 4), heads=(2, 4), fused=True))


@pytest.fixture
def cache(inputs):
    """Empty, with the signature of a decode step known."""
    cache = cache_for("gdn", 2, inputs, backend="cuda")
    for _ in range(2):
        gdn(**token(inputs, 0), cache=cache)
    cache.reset()
    return cache


@pytest.mark.sanitize
@pytest.mark.parametrize("packed", [False, True])
def test_a_repeat_reads_its_own_tensors_and_cache(rule, packed, run, monkeypatch):
    first, second = (run.moved(sample(rule, (2, 3), fused=True, seed=seed)) for seed in (0, 1))

    def decode(inputs, slots, offsets):
        cache, slots = cache_for(rule, 3, inputs, backend="cuda"), torch.tensor(slots)
        steps = [token(inputs, at) for at in range(3)]
        if packed:
            steps = [
                {n: x[:, 0] if n in TOKEN_INPUTS else x for n, x in step.items()} for step in steps
            ]
        more = {"cu_seqlens": torch.tensor(offsets)} if packed else {}
        outputs = [run.forward(rule, x, cache=cache, slots=slots, **more).output for x in steps]
        return torch.stack(outputs, 1) if packed else torch.cat(outputs, 1), cache.lengths.tolist()

    expected = run.forward(rule, second, backend="cuda").output
    decode(first, [0, 1], [0, 0, 2])
    monkeypatch.delattr(ops, "checked_call")
    output, lengths = decode(second, [2, 0], [0, 1, 2])
    assert_same_bits(output, expected)
    assert lengths == [3, 0, 3]


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: {"scale": 2.0},
        lambda x: {"allow_neg_eigval": True},
        lambda x: {"A_log": None},
        lambda x: {"A_log": x["A_log"].repeat_interleave(2)[::2]},
        lambda x: {"g": x["g"].half()},
        lambda x: {"k": misaligned(x["k"])},
        lambda x: {"v": x["v"].repeat(1, 1, 1, 2)[..., :32]},
        lambda x: {"v": torch._neg_view(x["v"])},
        lambda x: {"output_final_state": True},
    ],
)
def test_another_signature_is_not_taken_for_a_known_one(change, inputs, cache):
    for at in range(3):
        step = token(inputs, at)
        step |= change(step)
        assert_same_bits(gdn(**step, cache=cache), gdn(**step, backend="cuda"))
        cache.reset()


def test_a_cache_with_other_strides_is_not_taken_for_a_known_one(inputs, cache):
    sizes = {
        name: getattr(cache, name)
        for name in ("key_heads", "value_heads", "key_dim", "value_dim", "dtype", "device")
    }
    buffers = {
        name: torch.zeros((2, 3, *shape), dtype=dtype, device=cache.device)[:, 0]
        for name, (shape, dtype) in StateCache.slot_layout("gdn", **sizes).items()
    }
    strided = StateCache("gdn", 2, **sizes, buffers=buffers)
    outputs = [gdn(**token(inputs, at), cache=strided).output for at in range(4)]
    assert_same_bits(torch.cat(outputs, 1), gdn(**inputs, backend="cuda").output)


def test_a_known_signature_excuses_no_bad_call(inputs, cache):
    step = token(inputs, 0)
    for changed, error in (
        ({"k": step["k"].cpu()}, ValueError),
        ({"k": step["k"].half()}, TypeError),
        ({"k": step["k"][:1]}, ValueError),
        ({"beta": step["beta"].to_sparse()}, TypeError),
        ({"beta": 1.0}, TypeError),
        ({"scale": [1.0]}, TypeError),
        ({"backend": "triton"}, BackendError),
        ({"cache": cache_for("gdn", 1, inputs)}, ValueError),
    ):
        with pytest.raises(error, match=next(iter(changed))):
            gdn(**step | {"cache": cache} | changed)
    with use_backend("triton"), pytest.raises(BackendError, match="made for backend cuda"):
        gdn(**step, cache=cache)
    assert not cache.lengths.any()
    for _ in range(3):
        gdn(**step, cache=cache, slots=torch.tensor([0, 1]).cuda(), validate=True)
    with pytest.raises(ValueError, match="slots must be distinct"):
        gdn(**step, cache=cache, slots=torch.tensor([1, 1]).cuda(), validate=True)


def test_a_known_signature_is_still_traced_qualified_and_without_gradient(
    inputs, cache, monkeypatch, tmp_path
):
    step = token(inputs, 0)
    with trace() as records:
        gdn(**step, cache=cache)
    assert [record.op for record in records] == ["cached_gdn"]
    monkeypatch.setenv("SAMEBITS_QUALIFICATION", str(tmp_path / "none.json"))
    with strict(), pytest.raises(QualificationError):
        gdn(**step, cache=cache)
    step["v"].requires_grad_()
    with pytest.raises(RuntimeError, match="cached_gdn has no gradient"):
        gdn(**step, cache=cache).output.sum().backward()


def test_a_copied_cache_goes_its_own_way(inputs, cache):
    gdn(**token(inputs, 0), cache=cache)
    twin = copy.deepcopy(cache)
    output = gdn(**token(inputs, 1), cache=twin).output
    assert_same_bits(output, gdn(**inputs, backend="cuda").output[:, 1:2])
    assert (cache.lengths.tolist(), twin.lengths.tolist()) == ([1, 1], [2, 2])
