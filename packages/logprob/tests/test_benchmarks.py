"""The head's benchmarks, made small: a fault in them would cost a run on a GPU."""

import pytest
import torch

from samebits.core.bench.contenders import Workload, checked_contenders
from samebits.logprob.linear import benchmarks
from samebits.logprob.linear.cases import SUITE


@pytest.mark.peers
@pytest.mark.parametrize("kind", ["selected", "with entropy"])
def test_trl_s_chunked_head_passes_the_check(kind, monkeypatch):
    monkeypatch.setattr(benchmarks, "QWEN_VOCABULARY", 300)
    monkeypatch.setattr(benchmarks, "DEPTH", 32)
    benchmark = benchmarks._benchmark(kind, 6, with_backward=True)
    workload, peers = Workload(benchmark, torch.device("cpu")), {"TRL": benchmark.peers["TRL"]}
    contenders = checked_contenders(SUITE, workload, ["reference"], peers)
    assert [(each.problem, each.with_backward) for each in contenders] == [("", True)] * 2
