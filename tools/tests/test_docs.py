"""The manual's samples run, its quotations are true, and its API reference is whole."""

import importlib
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from manual import BETWEEN_PACKAGES, PAGES, ROOT
from public_api import public_modules

TEXTS = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for pattern in PAGES
    for path in sorted(ROOT.glob(pattern))
}
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SAMPLES = {page: samples for page, text in TEXTS.items() if (samples := SAMPLE.findall(text))}
QUOTATION = re.compile(r'^```py title="(.*?)"\n(.*?)^```', re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"python (packages/\S+\.py)(.*)")
# Each scheduler overrides these, which diffusers or RLScheduler documents.
INHERITED = ("extract_init_dict", "scale_noise", "set_timesteps", "step", "velocity_toward")


def test_the_start_page_and_every_operator_have_a_sample():
    operators = {f"packages/{path.name}/README.md" for path in Path(ROOT, "packages").iterdir()}
    assert SAMPLES.keys() >= {"README.md", *operators}


@pytest.mark.parametrize("page", SAMPLES)
def test_samples(page, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_QUALIFICATION", str(tmp_path / "qualification.json"))
    names = {}
    for sample in SAMPLES[page]:  # in order, since a later one uses an earlier one's names
        exec(compile(sample, page, "exec"), names)


@pytest.mark.parametrize("page", ["docs/trl.md", "docs/verl.md", "docs/diffusion-rl.md"])
def test_a_walkthrough_shows_the_examples_that_are_tested(page):
    quotations, commands = QUOTATION.findall(TEXTS[page]), COMMAND.findall(TEXTS[page])
    assert commands
    assert len(quotations) == TEXTS[page].count("```py") > 0
    for path, code in quotations:
        source = (ROOT / path).read_text("utf-8")
        assert any(f"\n{textwrap.indent(code, '    ' * n)}" in source for n in range(5)), code
    for path, arguments in commands:
        source = (ROOT / path).read_text("utf-8")
        assert all(f'"{flag}"' in source for flag in re.findall(r"--[\w-]+", arguments))


def public_objects():
    for name in {*public_modules(), "samebits.vllm"} - {*BETWEEN_PACKAGES}:
        module = importlib.import_module(name)
        for member in module.__all__:
            value = getattr(module, member)
            yield f"{name}.{member}", value
            for inner, x in vars(value).items() if inspect.isclass(value) else ():
                is_code = inspect.isfunction(x) or isinstance(
                    x, property | classmethod | staticmethod
                )
                if (
                    is_code
                    and inner[0] != "_"
                    and not ("Scheduler" in member and inner in INHERITED)
                ):
                    yield f"{name}.{member}.{inner}", getattr(value, inner)


def test_every_public_name_has_a_docstring():
    def is_documented(name, value):
        written = inspect.getdoc(value) or ""
        return written and not written.startswith(f"{name.rpartition('.')[2]}(")  # a NamedTuple's

    assert sorted(name for name, x in public_objects() if not is_documented(name, x)) == []


def test_the_built_reference_has_every_public_name(tmp_path):
    build = ["mkdocs", "build", "--quiet", "-f", ROOT / "docs/mkdocs.yml", "-d", tmp_path]
    subprocess.run([sys.executable, "-m", *build], check=True)
    pages = "".join(path.read_text("utf-8") for path in tmp_path.glob("docs/api/*.html"))
    headings = set(re.findall(r'<h\d id="([\w.]+)"', pages))
    assert sorted(name for name, _ in public_objects() if name not in headings) == []
