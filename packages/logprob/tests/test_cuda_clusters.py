"""With a handful of rows, CUDA spreads each over the largest cluster that the GPU has room for."""

import math

import pytest
import torch

from samebits.core.testing import assert_same_bits, normal
from samebits.logprob import logprob_and_entropy, selected_logprob, token_stats

pytestmark = pytest.mark.gpu

STEP = 1024  # columns that a warp sums at once; the blocks take the steps in turn


@pytest.mark.parametrize("run", [selected_logprob, logprob_and_entropy, token_stats])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("steps", "softcap"),
    [pytest.param(43, None, marks=pytest.mark.sanitize), (170, None), (200, 60.0)],
)
def test_blocks_whose_maxima_lie_in_different_bins(run, dtype, steps, softcap, device):
    heights = normal((5, steps), 0) * torch.tensor([0.0, 5.0, 20.0, 5.0, 5.0])[:, None]
    heights[3, :-1], heights[4, 9] = -math.inf, math.nan
    logits = heights.repeat_interleave(STEP, 1)[:, :-5]
    logits = (logits + normal(logits.shape, 1)).to(device, dtype)
    targets = torch.full((5,), logits.shape[1] - 1, device=device)
    assert_same_bits(
        run(logits, targets, softcap=softcap, backend="cuda"),
        run(logits, targets, softcap=softcap, backend="reference"),
    )


def test_a_stream_s_first_large_cluster_may_be_captured(device):
    logits = normal((2, 70 * STEP), 0).to(device)
    targets = torch.tensor([0, 1], device=device)
    expected = selected_logprob(logits, targets, backend="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        actual = selected_logprob(logits, targets, backend="cuda")
    graph.replay()
    assert_same_bits(actual, expected)
