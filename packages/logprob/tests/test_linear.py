"""The fused head: its promises, and its bits against the logits that a sampler would compute."""

import math
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.core import BackendError, trace, use_backend
from samebits.core.check import check_suite, error_against
from samebits.core.suite import Case, tensors_of, upstream_gradients
from samebits.core.testing import assert_same_bits, integers, normal, promises
from samebits.logprob import linear_logprob, linear_token_stats, project, token_stats
from samebits.logprob.linear import chunks, oracle
from samebits.logprob.linear.cases import GRADIENT, SUITE, head_inputs, through_logits
from samebits.logprob.shards import exchange

BF16 = torch.bfloat16
ONE_SMALL_CALL = Case(
    "small",
    linear_token_stats,
    lambda: head_inputs((2, 1), 16, 40, BF16, 1) | {"bias": normal((40,), 2)},
    differentiable=("hidden", "weight", "bias"),
    batched=("hidden", "targets"),
)
SAMPLES = [ONE_SMALL_CALL, SUITE.case("project bf16")]
TOO_SLOW_TO_INTERPRET = ("many rows bf16",)


def named(value):
    return getattr(value, "name", None) or value.__name__


def case_of(inputs):
    leaves = tuple(name for name in ("hidden", "weight", "bias") if inputs.get(name) is not None)
    return Case("call", linear_token_stats, lambda: inputs, leaves)


def results_of(inputs, device, run=None):
    case = case_of(inputs)
    return case.evaluate(case.inputs_on(device), run)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.gpu] * (case.name in TOO_SLOW_TO_INTERPRET))
        for case in SUITE.cases
    ],
    ids=named,
)
def test_case_is_accurate_invariant_and_unfused(case, backend, device):
    report = check_suite(SUITE, backend, device, [case])
    assert [finding for finding in report.findings if not finding.passed] == []
    assert report.ran == [backend]


@pytest.mark.parametrize("case", SAMPLES, ids=named)
@pytest.mark.parametrize("promise", promises.ON_ANY_DEVICE, ids=named)
def test_promise(promise, case, backend, device):
    promise(case, device)


@pytest.mark.parametrize("case", SAMPLES, ids=named)
@pytest.mark.parametrize("promise", promises.UNDER_COMPILERS, ids=named)
def test_promise_under_compilers(promise, case, device):
    promise(case, device)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [SUITE.case("every option bf16"), SAMPLES[1]], ids=named)
@pytest.mark.parametrize("promise", promises.ON_A_GPU, ids=named)
def test_promise_on_a_gpu(promise, case, kernels, device):
    promise(case, device)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("case", [SUITE.case("logprob bf16"), SAMPLES[1]], ids=named)
def test_the_fast_path(case, device):
    promises.a_third_call_skips_the_checks(case, device)


def test_float_options_compile_at_most_twice(device):
    options = {"logit_scale": 1.5, "temperature": 0.9, "softcap": 8.0}
    promises.a_dozen_values_compile_at_most_twice(ONE_SMALL_CALL, device, **options)


@st.composite
def exact_calls(draw, most_rows):
    """Small multiples of 1/8, whose sums no order or tensor core can round."""
    rows, seed = draw(st.integers(1, most_rows)), draw(st.integers(0, 2**20))
    depth, width = draw(st.integers(1, 330)), draw(st.integers(1, 40) | st.integers(1, 1100))
    inputs = {
        "hidden": ((integers((rows, depth), seed, high=17) - 8) / 8).to(BF16),
        "weight": ((integers((width, depth), seed + 1, high=17) - 8) / 8).to(BF16),
        "vocab_size": draw(st.just(width) | st.integers(1, width)),
        "temperature": normal((rows,), seed).abs() + 0.1,
        "mask": integers((rows,), seed, high=5) > 0,
        "ignore_index": -1,
    }
    ids = partial(integers, high=inputs["vocab_size"] + 1)
    inputs["targets"] = ids((rows, draw(st.sampled_from([1, 3]))), seed + 2) - 1
    if draw(st.booleans()):
        inputs["bias"] = normal((width,), seed).masked_fill(ids((width,), seed) == 1, -math.inf)
    if draw(st.booleans()):
        inputs["allowed"] = torch.cat([inputs["targets"][:, :2], ids((rows, 50), seed + 3) - 1], 1)
    inputs["softcap"] = draw(st.sampled_from([None, None, 5.0]))
    return inputs


def test_any_call_has_the_bits_of_its_logits(kernels, device):
    @settings(max_examples=40 if kernels == "cuda" else 5)  # Triton compiles for each new option
    @given(inputs=exact_calls(most_rows=2 if device.type == "cpu" else 400))
    def check(inputs):
        results = results_of(inputs, device)
        assert_same_bits(results, results_of(inputs, device, partial(through_logits, token_stats)))
        with use_backend("reference"):
            expected = results_of(inputs, device)
        assert_same_bits(results.outputs, expected.outputs)
        for grad, wanted in zip(results.grads, expected.grads, strict=True):
            assert error_against(grad, wanted, "relative") <= 2**-7

    check()


def test_no_bit_depends_on_the_workspace(backend, device, monkeypatch):
    inputs = head_inputs((3,), 16, 555, BF16, 1) | {"bias": normal((555,), 2)}
    inputs["allowed"] = torch.cat([inputs["targets"][:, None], integers((3, 200), 3, high=555)], 1)
    expected = results_of(inputs, device)
    monkeypatch.setattr(chunks, "WORKSPACE_BYTES", 1)
    assert_same_bits(results_of(inputs, device), expected)


def test_a_skipped_row_of_nan_leaves_no_trace(backend, device):
    inputs = ONE_SMALL_CALL.inputs() | {"mask": torch.tensor([[True], [False]])}
    expected = results_of(inputs, device)
    inputs["hidden"].data[1] = math.nan
    results = results_of(inputs, device)
    assert_same_bits(results, expected)
    assert not any(values[1].any() for values in (*results.outputs, results.grads[0]))


def test_no_gradient_is_filtered_away(backend, device):
    hidden = torch.ones(1, 8, dtype=BF16, device=device)
    weight = torch.tensor([[0.0] * 8, [-8.0] * 8], dtype=BF16, device=device).requires_grad_()
    linear_logprob(hidden, weight, torch.tensor([0], device=device)).backward()
    assert weight.grad[1].tolist() == pytest.approx([-math.exp(-64)] * 8, rel=2**-7, abs=0)


@pytest.mark.parametrize("leaf", ["hidden", "weight", "bias"])
def test_frozen_inputs_cost_no_product(leaf, backend, device, monkeypatch):
    inputs = ONE_SMALL_CALL.inputs_on(device)
    expected = dict(
        zip(ONE_SMALL_CALL.differentiable, ONE_SMALL_CALL.evaluate(inputs).grads, strict=True)
    )
    gradients, products = chunks._gradients, []

    def counting(multiply, *arguments):
        def counted(*operands, **options):
            products.append(operands)
            multiply(*operands, **options)

        gradients(counted, *arguments)

    monkeypatch.setattr(chunks, "_gradients", counting)
    alone = Case("alone", linear_token_stats, ONE_SMALL_CALL.inputs, (leaf,))
    assert_same_bits(alone.evaluate(alone.inputs_on(device)).grads, [expected[leaf]])
    assert len(products) == 1


def test_float32_inputs_take_triton(device):
    inputs = head_inputs((3,), 40, 100, torch.float32, 1)
    with use_backend("triton"):
        results = results_of(inputs, device)
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    exact = results_of(wide, device, oracle.linear_token_stats)
    for ours, theirs in zip(tensors_of(results), tensors_of(exact), strict=True):
        assert error_against(ours, theirs, "relative") < 1e-5


@pytest.mark.gpu
def test_cuda_refuses_float32(device):
    inputs = case_of(head_inputs((3,), 40, 100, torch.float32, 1)).inputs_on(device)
    with trace() as records:
        linear_logprob(**inputs).sum().backward()
    assert {record.backend for record in records} == {"triton"}
    with pytest.raises(BackendError, match="hidden is float32"):
        linear_logprob(**inputs, backend="cuda")


class SentError(Exception):
    """Ends a rank's call at its all-gather, with its message."""


def play_ranks(inputs, cuts, monkeypatch):
    """Each rank's outputs and gradients, where the hidden gradient is still that rank's share."""
    spans = list(pairwise([0, *cuts, len(inputs["weight"])]))
    group = SimpleNamespace(group_name="played", size=lambda: len(spans))
    shards = [
        inputs
        | {name: inputs[name][start:stop] for name in ("weight", "bias") if name in inputs}
        | {"group": group, "vocab_offset": start}
        for start, stop in spans
    ]

    def send(message, _):
        raise SentError(message)

    monkeypatch.setattr(exchange, "check_group", lambda _: None)
    monkeypatch.setattr(exchange, "sum_in_rank_order", lambda share, *_: share)
    monkeypatch.setattr(exchange, "gathered", send)
    messages = []
    for shard in shards:
        with pytest.raises(SentError) as sent:
            linear_token_stats(**shard)
        messages.append(sent.value.args[0])
    monkeypatch.setattr(exchange, "gathered", lambda *_: torch.cat(messages))
    return [case_of(shard).evaluate(shard) for shard in shards]


def assert_ranks_match_the_whole(inputs, cuts, monkeypatch):
    whole, ranks = case_of(inputs).evaluate(inputs), play_ranks(inputs, cuts, monkeypatch)
    for rank in ranks:
        assert_same_bits(rank.outputs, whole.outputs)
    shares, *sliced = zip(*(rank.grads for rank in ranks), strict=True)
    assert_same_bits([torch.cat(slices) for slices in sliced], whole.grads[1:])
    assert error_against(sum(x.float() for x in shares), whole.grads[0], "relative") < 2**-6


@pytest.mark.sanitize
def test_shards_of_the_weight(backend, device, monkeypatch):
    inputs = SUITE.case("every option bf16").inputs_on(device)
    assert_ranks_match_the_whole(inputs, [5, 17, 17, 295], monkeypatch)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_a_cluster_gives_each_row_its_own_bits(kernels, device):
    """Two blocks with a part-filled tile each way, and more steps of k than there are stages."""
    inputs = head_inputs((140,), 328, 300, BF16, 1)
    last = {name: x if name == "weight" else x[-1:].clone() for name, x in inputs.items()}
    whole, alone = (results_of(each, device, linear_logprob) for each in (inputs, last))
    assert_same_bits(whole.outputs[0][-1:], alone.outputs[0])


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["targets", "allowed"])
def test_an_unvalidated_bad_id_makes_its_row_nan(name, backend, device):
    inputs = ONE_SMALL_CALL.inputs_on(device)
    inputs["allowed"] = torch.stack([inputs["targets"], inputs["targets"] // 2], -1)
    expected = linear_logprob(**inputs)
    inputs[name][0] = 2**40
    logprob = linear_logprob(**inputs)
    torch.autograd.grad(logprob.sum(), inputs["weight"])
    assert logprob[0].isnan().all()
    assert_same_bits(logprob[1], expected[1])
    with pytest.raises(ValueError, match=f"{name} must"):
        linear_logprob(**inputs, validate=True)


def real_inputs(rows, device, depth=4096, width=151936):
    torch.manual_seed(rows)
    weight = torch.randn(width, depth, dtype=BF16, device=device).mul_(3 * depth**-0.5)
    return {
        "hidden": torch.randn(rows, depth, dtype=BF16, device=device).requires_grad_(),
        "weight": weight.requires_grad_(),
        "targets": torch.randint(width, (rows,), device=device),
    }


@pytest.mark.gpu
def test_a_row_is_the_same_alone_and_among_8192(kernels, device):
    inputs = real_inputs(8192, device)
    upstream = torch.randn(8192, device=device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    logprob = linear_logprob(**inputs)
    leaves = (inputs["hidden"], inputs["weight"])
    grads = torch.autograd.grad(logprob, leaves, upstream, retain_graph=True)
    extra = torch.cuda.max_memory_allocated(device) - before - sum(grad.nbytes for grad in grads)
    assert extra < 2**30
    assert all(map(torch.equal, grads, torch.autograd.grad(logprob, leaves, upstream)))

    for rows in (slice(0, 1), slice(4321, 4329), slice(7990, 8192)):
        hidden = inputs["hidden"][rows]
        alone = linear_logprob(hidden, inputs["weight"].detach(), inputs["targets"][rows])
        (grad,) = torch.autograd.grad(alone, hidden, upstream[rows])
        assert_same_bits((alone, grad), (logprob[rows], grads[0][rows]))
        sampled = token_stats(project(hidden, inputs["weight"]), inputs["targets"][rows])
        assert_same_bits(sampled.logprob, alone)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "depth", "width"), [(300, 4096, 20011), (4500, 200, 9000), (200, 256, 151936)]
)
def test_real_sizes_against_float64(rows, depth, width, kernels, device, monkeypatch):
    monkeypatch.setattr(chunks, "WORKSPACE_BYTES", 2**23)
    inputs = real_inputs(rows, device, depth, width)
    case = case_of(inputs)
    results = case.evaluate(inputs)
    wide = inputs | {name: inputs[name].double() for name in case.differentiable}
    outputs = oracle.linear_token_stats(**wide)
    exact = case.gradients(wide, outputs, upstream_gradients(outputs))
    for ours, theirs in zip(results.outputs, outputs, strict=True):
        assert error_against(ours, theirs, "absolute") < 2e-4
    for ours, theirs in zip(results.grads, exact, strict=True):
        assert error_against(ours, theirs, "relative") < GRADIENT[BF16].limit


@pytest.mark.gpu
def test_eight_shards_of_a_real_vocabulary(kernels, device, monkeypatch):
    inputs = real_inputs(300, device, depth=256)
    assert_ranks_match_the_whole(inputs, range(18992, 151936, 18992), monkeypatch)


@pytest.mark.gpu
def test_more_than_two_to_the_31_logits(kernels, device):
    hidden, weight, _ = real_inputs(14_200, device, depth=64).values()
    assert_same_bits(project(hidden, weight)[-3:], project(hidden[-3:], weight))
    torch.cuda.empty_cache()
