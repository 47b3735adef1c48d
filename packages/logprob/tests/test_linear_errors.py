"""Bad input to the head gets an error that names the argument and the cause."""

import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from samebits.core.availability import why_unavailable
from samebits.logprob import linear_logprob, linear_token_stats, project
from samebits.logprob.linear.contract import LINEAR

HIDDEN, WEIGHT = torch.zeros(2, 3, 8), torch.zeros(5, 8)
TARGETS = torch.zeros(2, 3, dtype=torch.int64)
ALLOWED = TARGETS[..., None]

OF_THE_PRODUCT = [
    ({"hidden": None}, TypeError, "hidden must be a tensor, got NoneType"),
    ({"hidden": torch.tensor(1.0)}, ValueError, r"hidden must be \[..., D\].* got \[\]"),
    ({"hidden": HIDDEN[..., :0]}, ValueError, r"hidden .* D above 0, got \[2, 3, 0\]"),
    ({"weight": WEIGHT.half()}, TypeError, "weight must have the dtype of hidden, torch.float32"),
    ({"weight": WEIGHT.T}, ValueError, r"weight must be \[V, 8\].* got \[8, 5\]"),
    ({"weight": WEIGHT[0]}, ValueError, r"weight must be \[V, 8\].* got \[8\]"),
    ({"weight": WEIGHT[:1].expand(2**23 + 1, 8)}, ValueError, "to 8388608"),
    ({"bias": torch.zeros(4)}, ValueError, r"bias must have shape \[5\], got \[4\]"),
    ({"bias": torch.zeros(5).long()}, TypeError, "bias must have dtype"),
    ({"logit_scale": 0.0}, ValueError, "logit_scale must be between"),
]
OF_THE_SCORES = [
    ({"weight": WEIGHT[:0]}, ValueError, "V from 1"),
    ({"targets": TARGETS[0]}, ValueError, r"targets must be \[2, 3\].* got \[3\]"),
    ({"targets": TARGETS + 5}, ValueError, r"targets must be in \[0, 5\).* got 5"),
    ({"allowed": ALLOWED.bool()}, TypeError, "allowed must have dtype"),
    ({"allowed": TARGETS}, ValueError, r"allowed must be \[2, 3\] with one more size"),
    ({"allowed": ALLOWED[..., :0]}, ValueError, r"allowed .* got \[2, 3, 0\]"),
    ({"allowed": ALLOWED + 4, "vocab_size": 4}, ValueError, "allowed must hold ids below 4"),
    ({"vocab_size": 6}, ValueError, "vocab_size must be between 1 and 5"),
    ({"temperature": torch.zeros(2, 1)}, ValueError, "temperature must be between"),
    ({"vocab_offset": 0}, ValueError, "vocab_offset needs a group"),
    ({"group": 0}, TypeError, "group must be a ProcessGroup"),
]


@pytest.mark.parametrize("run", [linear_logprob, linear_token_stats])
@pytest.mark.parametrize(("change", "kind", "message"), OF_THE_PRODUCT + OF_THE_SCORES)
def test_bad_argument(run, change, kind, message):
    with pytest.raises(kind, match=message):
        run(**{"hidden": HIDDEN, "weight": WEIGHT, "targets": TARGETS} | change)


@pytest.mark.parametrize(("change", "kind", "message"), OF_THE_PRODUCT)
def test_bad_argument_to_project(change, kind, message):
    with pytest.raises(kind, match=message):
        project(**{"hidden": HIDDEN, "weight": WEIGHT} | change)


def test_a_skipped_row_may_allow_anything():
    logprob = linear_logprob(HIDDEN, WEIGHT, TARGETS - 100, allowed=ALLOWED + 99)
    assert not logprob.any()


def test_the_head_is_qualified_with_its_distribution():
    assert (LINEAR.package, LINEAR.distribution) == ("samebits.logprob.linear", "samebits-logprob")


@pytest.mark.parametrize("refusing", [None, "samebits.logprob", LINEAR.package])
def test_cuda_needs_both_extensions_to_serve_the_gpu(refusing, monkeypatch):
    for package in ("samebits.logprob", LINEAR.package):
        error = "no kernel image" if package == refusing else ""
        extension = SimpleNamespace(probe=lambda index, error=error: error)
        monkeypatch.setitem(sys.modules, f"{package}._C", extension)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", lambda device: ExitStack())
    why = why_unavailable(LINEAR.package, "cuda", torch.device("cuda:0"))
    assert why is None if refusing is None else "no kernel image" in why
