import runpy
from pathlib import Path

import pytest

from samebits.core.check import error_against
from samebits.logprob import oracle

EXAMPLE = Path(__file__).parents[1] / "examples" / "score_text.py"


@pytest.mark.peers
def test_a_real_model_is_scored_accurately_and_in_any_batch(capsys):
    example = runpy.run_path(str(EXAMPLE))
    saved = example["score_with_model"]()
    example["score_again"](saved)

    exact = oracle.selected_logprob(saved["logits"][:, :-1].double(), saved["targets"])
    assert error_against(saved["logprob"], exact, "absolute") <= 4e-6
    sentence, *_, nonsense = saved["logprob"].sum(1) / (saved["targets"] >= 0).sum(1)
    assert sentence > -3 > -6 > nonsense
    assert "returns the CPU's bits" in capsys.readouterr().out
