"""The manual's code samples run, in order within each page."""

import re
from pathlib import Path

import pytest
from manual import PAGES, ROOT

SAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SAMPLES = {
    path.relative_to(ROOT).as_posix(): samples
    for pattern in PAGES
    for path in sorted(ROOT.glob(pattern))
    if (samples := SAMPLE.findall(path.read_text("utf-8")))
}


def test_the_start_page_and_every_operator_have_a_sample():
    operators = {f"packages/{path.name}/README.md" for path in Path(ROOT, "packages").iterdir()}
    assert SAMPLES.keys() >= {"README.md", *operators}


@pytest.mark.parametrize("page", SAMPLES)
def test_samples(page, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_QUALIFICATION", str(tmp_path / "qualification.json"))
    names = {}
    for sample in SAMPLES[page]:
        exec(compile(sample, page, "exec"), names)
