import importlib
import sys

import pytest
import torch

from samebits.core import trace, use_backend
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
