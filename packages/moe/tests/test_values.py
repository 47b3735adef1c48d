"""Ties, special values, replay and ids out of range, on every backend."""

import math

import pytest
import torch

from samebits.core.testing import assert_same_bits, integers, normal
from samebits.moe import combine, dispatch, route

pytestmark = pytest.mark.sanitize
NAN, INF = math.nan, math.inf
each_weighting = pytest.mark.parametrize(
    "options",
    [{}, {"normalize": False}, {"scoring": "sigmoid"}, {"scoring": "sigmoid", "normalize": False}],
    ids=str,
)


@pytest.fixture
def tensor(backend, device):
    return lambda values, **options: torch.tensor(values, device=device, **options)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ties_go_to_the_lowest_ids(scoring, backend, device):
    logits = torch.zeros(3, 100, device=device)
    logits[1, ::2] = -0.0
    logits[2, [99, 70, 40, 8, 3]] = torch.tensor([2.0, 1, 1, 1, 1], device=device)
    weights, experts = route(logits, 4, scoring=scoring)
    assert experts.tolist() == [[0, 1, 2, 3], [0, 1, 2, 3], [99, 3, 8, 40]]
    assert weights[:2].unique().tolist() == [0.25]
    grouped = route(logits, 4, scoring=scoring, groups=10, top_groups=2).experts
    assert grouped[:2].tolist() == [[0, 1, 2, 3]] * 2


def test_logits_tell_experts_apart_where_their_scores_are_equal(tensor):
    assert route(tensor([0.0, -300, -200]), 2).experts.tolist() == [0, 2]
    assert route(tensor([40.0, 50, 60]), 2, scoring="sigmoid").experts.tolist() == [2, 1]


def test_the_bias_selects_and_does_not_weigh(tensor):
    bias = tensor([0.0, 0, 0.5, 0], requires_grad=True)
    weights, experts = route(
        tensor([1.0, 2, 0, -1]), 2, scoring="sigmoid", normalize=False, bias=bias
    )
    assert experts.tolist() == [2, 1]
    assert weights.tolist() == pytest.approx([0.5, 1 / (1 + math.exp(-2))])
    assert not weights.requires_grad


def test_groups_keep_their_experts_even_at_negative_keys(tensor):
    logits, bias = tensor([9.0, -9, -9, 1, 1, -9]), tensor([-5.0, -5, -5, -5, -5, -INF])
    options = {"scoring": "sigmoid", "bias": bias, "groups": 2, "top_groups": 1}
    assert route(logits, 3, **options).experts.tolist() == [3, 4, 5]
    assert route(logits, 3, **options, group_score="max").experts.tolist() == [0, 1, 2]


@each_weighting
def test_special_logits_stay_in_their_row_and_give_distinct_ids(options, tensor):
    logits = tensor([[0, NAN, 2, 1], [-INF] * 4, [-INF, 0, -INF, -INF], [1, 2, 4, 3]])
    weights, experts = route(logits, 2, **options)
    assert experts.tolist() == [[1, 2], [0, 1], [1, 0], [2, 3]]
    assert weights[0, 0].isnan()
    assert weights[1].eq(0).all() if "scoring" in options else weights[1].isnan().all()
    assert weights[2, 0] >= 0.5
    assert weights[2, 1] == 0
    assert_same_bits(weights[3], route(logits[3], 2, **options).weights)


@each_weighting
def test_replay_has_the_bits_of_the_selection(options, backend, device):
    logits = normal((4, 24), 0).to(device).requires_grad_()
    selected = route(logits, 5, **options, groups=3, top_groups=2)
    replayed = route(logits, 5, **options, experts=selected.experts.int())
    assert_same_bits(replayed, selected)
    upstream = normal((4, 5), 1).to(device)
    assert_same_bits(
        *(torch.autograd.grad(x.weights, logits, upstream) for x in (replayed, selected))
    )
    assert not torch.equal(route(logits, 5, **options).experts, selected.experts)


@each_weighting
def test_a_replayed_id_out_of_range_has_no_weight_and_no_gradient(options, tensor):
    logits = tensor([[1.0, 2, 3, 4], [NAN] * 4], requires_grad=True)
    ids = tensor([[3, 1, -1, 2**32], [-1, 4, -(2**40), 4]])
    weights, experts = route(logits, 4, **options, experts=ids)
    (grad,) = torch.autograd.grad(weights, logits, tensor([[1, 2, NAN, NAN], [NAN] * 4]))
    alone = route(logits[0], 2, **options, experts=ids[0, :2]).weights
    assert_same_bits(experts, ids)
    assert weights.tolist() == [[*alone.tolist(), 0, 0], [0] * 4]
    assert_same_bits(grad, torch.autograd.grad(alone, logits, tensor([1.0, 2]))[0])


def test_dispatch_sorts_by_expert_and_then_by_token(tensor):
    x, experts = tensor([[10.0], [20], [30]]), tensor([[3, 0], [-1, 3], [2**32, 0]])
    rows, offsets, order = dispatch(x, experts, 4)
    assert rows.flatten().tolist() == [10, 30, 10, 20, 0, 0]
    assert offsets.tolist() == [0, 2, 2, 2, 4]
    assert order.tolist() == [[2, 0], [~4, 3], [~5, 1]]
    assert dispatch(x[:0], experts[:0], 4).offsets.tolist() == [0] * 5


def test_nothing_of_a_dropped_choice_is_read(tensor):
    x = tensor([[1.0, 2], [NAN, NAN]], requires_grad=True)
    weights = tensor([[3, NAN], [NAN, NAN]], requires_grad=True)
    rows, _, order = dispatch(x, tensor([[1, 2], [-1, -1]]), 2)
    poison = tensor([[1.0], [NAN], [NAN], [NAN]])
    result = combine(dirty := rows * poison, weights, order)
    grads = torch.autograd.grad(result, [x, weights, dirty], tensor([[1.0, 1], [NAN, NAN]]))
    assert result.tolist() == [[3, 6], [0, 0]]
    assert [grad.tolist() for grad in grads[:2]] == [[[3, 3], [0, 0]], [[3, 0], [0, 0]]]
    assert grads[2].tolist() == [[3, 3], [0, 0], [0, 0], [0, 0]]


def test_combine_adds_in_float32_in_the_order_of_the_choices(tensor):
    rows = tensor([[2.0**24], [1], [-(2.0**24)], [256], [1], [1]], dtype=torch.bfloat16)
    ones = tensor([[1.0] * 3] * 2)
    for first, expected in (([0, 1, 2], 0), ([0, 2, 1], 1)):
        order = tensor([first, [3, 4, 5]], dtype=torch.int32)
        assert combine(rows, ones, order).flatten().tolist() == [expected, 258]


def test_each_gradient_alone_has_the_bits_of_both(backend, device):
    rows, weights = normal((6, 16), 0).to(device), normal((3, 2), 1).to(device)
    order = dispatch(rows[:3], integers((3, 2), 2, high=5).to(device), 4).order

    def gradients(*wanted):
        inputs = [
            x.detach().requires_grad_(y) for x, y in zip((rows, weights), wanted, strict=True)
        ]
        leaves = [x for x in inputs if x.requires_grad]
        return torch.autograd.grad(combine(*inputs, order), leaves, rows[:3])

    assert_same_bits(gradients(True, False) + gradients(False, True), gradients(True, True))


def test_out_takes_all_the_results(backend, device):
    logits, x = normal((3, 8), 0).to(device), normal((3, 16), 1).to(device)
    routing = route(logits, 2)
    for function, arguments in ((route, (logits, 2)), (dispatch, (x, routing.experts, 8))):
        expected = function(*arguments)
        for _ in range(3):  # to reach the fast path
            out = tuple(torch.full_like(result, -7) for result in expected)
            assert all(a is b for a, b in zip(function(*arguments, out=out), out, strict=True))
            assert_same_bits(out, tuple(expected))
