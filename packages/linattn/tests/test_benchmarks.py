"""The benchmark's kinds of case, made small: a fault in them would cost a run on a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

from samebits.core.bench.contenders import Workload, checked_contenders
from samebits.linattn import benchmarks, gdn, kda
from samebits.linattn.cases import SUITE

CPU = torch.device("cpu")


def problems(benchmark, *peers):
    chosen = {name: benchmark.peers[name] for name in peers}
    contenders = checked_contenders(SUITE, Workload(benchmark, CPU), ["reference"], chosen)
    return [contender.problem for contender in contenders]


@pytest.mark.parametrize(("lengths", "fused"), [((2, 66), False), ([65, 1, 3], True)], ids=str)
def test_the_eager_check_accepts_the_operator(rule, lengths, fused):
    assert problems(benchmarks._training(rule, lengths, (1, 2), 8, fused)) == [""]


@pytest.mark.parametrize("lengths", [(2, 5), [4, 1, 3]], ids=str)
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_cudnn_gets_packed_tokens(rule, lengths, monkeypatch):
    """It needs a GPU, so the reference stands in for it, behind its layout."""

    def packed(function):
        def run(q, k, v, g, beta, cu_seqlens):
            assert (q.ndim, beta.dtype) == (3, torch.float32)
            return function(q, k, v, g, beta, cu_seqlens=cu_seqlens)[:2]

        return run

    ops = SimpleNamespace(gated_delta_net=packed(gdn), kimi_delta_attention=packed(kda))
    monkeypatch.setitem(sys.modules, "cudnn.linear_attention.ops", ops)
    assert problems(benchmarks._training(rule, lengths, (2, 2), 8), "cuDNN") == ["", ""]


@pytest.mark.parametrize("lengths", [(2, 5), [4, 1, 3]], ids=str)
def test_flashinfer_gets_packed_tokens_and_decay_factors(lengths, monkeypatch):
    def prefill(q, k, v, g, beta, *, cu_seqlens):
        assert (q.ndim, g.dtype, beta.dtype) == (3, torch.float32, torch.float32)
        return gdn(q, k, v, g.log(), beta, cu_seqlens=cu_seqlens).output

    module = SimpleNamespace(chunk_gated_delta_rule=prefill)
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", module)
    assert problems(benchmarks._training("gdn", lengths, (2, 2), 8), "FlashInfer") == ["", ""]
