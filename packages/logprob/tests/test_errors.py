"""Bad input gets an error that names the argument and the cause."""

import math

import pytest
import torch

from samebits.logprob import log_softmax, selected_logprob, token_stats

LOGITS = torch.zeros(2, 2, 5)
TARGETS = torch.zeros(2, 2, dtype=torch.int64)


@pytest.mark.parametrize("run", [selected_logprob, token_stats])
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"logits": LOGITS.double()}, TypeError, "logits .*torch.float16, got torch.float64"),
        ({"logits": torch.tensor(1.0)}, ValueError, r"logits must be \[..., V\].*got \[\]"),
        ({"logits": LOGITS[..., :0]}, ValueError, r"logits .* got \[2, 2, 0\]"),
        ({"logits": LOGITS[..., :1].expand(2, 2, 2**23 + 1)}, ValueError, "V from 1 to 8388608"),
        ({"targets": None}, TypeError, "targets must be a tensor, got NoneType"),
        ({"targets": TARGETS.float()}, TypeError, "targets .*torch.int64.* got torch.float32"),
        ({"targets": TARGETS.bool()}, TypeError, "targets .* got torch.bool"),
        ({"targets": TARGETS[0]}, ValueError, r"targets must be \[2, 2\].* got \[2\]"),
        ({"targets": TARGETS[..., None, None]}, ValueError, r"targets .* got \[2, 2, 1, 1\]"),
        ({"targets": TARGETS + 5}, ValueError, r"targets must be in \[0, 5\).* got 5"),
        ({"targets": TARGETS - 1}, ValueError, r"ignore_index \(-100\), got -1"),
        ({"targets": (TARGETS + 156).byte()}, ValueError, "got 156"),  # -100 modulo 256
        ({"targets": TARGETS + 4, "vocab_size": 4}, ValueError, r"\[0, 4\)"),
        ({"temperature": 0}, ValueError, "temperature must be between .* got 0"),
        ({"temperature": math.nan}, ValueError, "temperature .* got nan"),
        ({"temperature": "hot"}, TypeError, "temperature must be a number, got str"),
        ({"temperature": torch.ones(2)}, ValueError, r"temperature must have one value a row"),
        ({"temperature": -torch.ones(2, 1)}, ValueError, "temperature .* got -1"),
        ({"temperature": torch.ones((), requires_grad=True)}, ValueError, "temperature requires"),
        ({"softcap": -1.0}, ValueError, "softcap must be between"),
        ({"mask": torch.ones(2, 2)}, TypeError, "mask .* got torch.float32"),
        ({"mask": torch.ones(2, 3).bool()}, ValueError, r"mask .* got \[2, 3\]"),
        ({"vocab_size": 6}, ValueError, "vocab_size must be between 1 and 5, got 6"),
        ({"vocab_size": 2.0}, TypeError, "vocab_size must be an integer, got float"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"backend": "gpu"}, ValueError, "backend must be .* got 'gpu'"),
    ],
)
def test_bad_argument(run, change, kind, message):
    with pytest.raises(kind, match=message):
        run(**{"logits": LOGITS, "targets": TARGETS} | change)


def test_validate_raises_on_any_device(backend, device):
    logits = LOGITS.to(device)
    with pytest.raises(ValueError, match=r"targets .* got 7"):
        selected_logprob(logits, TARGETS.to(device) + 7, validate=True)
    with pytest.raises(ValueError, match=r"temperature .* got 0"):
        log_softmax(logits, temperature=torch.zeros(2, 2, device=device), validate=True)


def test_a_compiled_call_checks_values_too():
    compiled = torch.compile(selected_logprob, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"targets .* got 7"):
        compiled(LOGITS, TARGETS + 7)
