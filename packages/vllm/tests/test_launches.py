"""A decode step's time goes on its launches, so those that were joined must stay so."""

from collections import Counter

import pytest

from samebits.core import trace

from .checkpoints import build, serve


@pytest.mark.parametrize(
    ("family", "products", "fused_norms"),
    [("qwen3", 8, 4), ("gpt_oss", 6, 4), ("gemma3_text", 8, 4), ("olmo", 8, 0)],
)
def test_two_layers(family, products, fused_norms):
    served = serve(build(family))
    with trace() as calls:
        served.fingerprint()
    counts = Counter(call.op for call in calls)
    assert counts["linear"] == products + 1  # and the head
    assert counts["add_rms_norm"] == fused_norms
