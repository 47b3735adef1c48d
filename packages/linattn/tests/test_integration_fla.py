import importlib
import sys

import pytest
import torch

from samebits.core import trace, use_backend
from samebits.core.testing import assert_same_bits
from samebits.linattn import kda
from samebits.linattn.integrations.fla import patch
from samebits.linattn.samples import sample


@pytest.mark.filterwarnings("ignore:Triton is not supported on current platform")
@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_flas_functions_agree_with_its_own_oracle(run, rule, form):
    name = "gated_delta_rule" if rule == "gdn" else rule
    ops = importlib.import_module(f"fla.ops.{name}")
    original = getattr(ops, f"{form}_{name}")
    inputs = sample(rule, (2, 20), dtype=torch.float32)
    expected = run.both(getattr(ops, f"naive_recurrent_{name}"), inputs, output_final_state=True)
    with patch() as handle, use_backend("reference"), trace() as records:
        with patch() as again:
            assert len(again.replaced) == 6
        function = getattr(ops, f"{form}_{name}")
        assert getattr(sys.modules[f"fla.ops.{name}.{form}"], f"{form}_{name}") is function
        run.assert_close(run.both(function, inputs, output_final_state=True), expected, 1e-5)
    assert [(record.op, record.direction) for record in records] == [
        (rule, "forward"),
        (rule, "backward"),
    ]
    assert handle.calls[f"fla.ops.{name}.{form}_{name}"] == 1
    assert getattr(ops, f"{form}_{name}") is original


class Layer(torch.nn.Module):
    """It keeps FLA's function as Megatron's layers do."""

    def __init__(self):
        super().__init__()
        self.gated_delta_rule = importlib.import_module("fla.ops.kda").chunk_kda


@pytest.mark.filterwarnings("ignore:Triton is not supported on current platform")
def test_a_layer_from_before_the_patch_follows_it(run):
    layer, inputs = Layer(), run.moved(sample("kda", (1, 3)))
    original = layer.gated_delta_rule
    for _ in range(2):
        with patch() as handle, use_backend("reference"):
            assert_same_bits(layer.gated_delta_rule(**inputs)[0], kda(**inputs).output)
        assert handle.calls["fla.ops.kda.chunk_kda"] == 1
    assert layer.gated_delta_rule.__wrapped__ is original
    with trace() as records, pytest.raises(ValueError, match="either 32 or 64 for KDA"):
        layer.gated_delta_rule(**inputs, chunk_size=16)  # FLA's own refusal
    assert records == []
