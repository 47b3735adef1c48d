"""Programs, hashes and files from the 0.1.0 packages, which every later release must honour.

data/release-0.1.0.zip never changes. It has that release's manual samples, examples, public names
and golden hashes, and what its code printed and stored. `python -m zipfile -e` unpacks it.
"""

import ast
import json
import pickle
import re
import runpy
import sys
import zipfile
from importlib.resources import files
from pathlib import Path

import pytest
import release
import torch
from public_api import public_api

from samebits.core import trace
from samebits.core.cli import main
from samebits.core.testing import assert_same_bits
from samebits.logprob import partial_stats, token_stats
from samebits.sigma_h3 import sde_step

ARCHIVE = Path(__file__).with_name("data") / "release-0.1.0.zip"


def listed(folder):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return [Path(name).stem for name in archive.namelist() if name.startswith(f"{folder}/")]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(autouse=True)
def own_record(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_QUALIFICATION", str(tmp_path / "qualification.json"))


def parameters(line):
    """(The positional ones in order, and the keyword-only ones), as "name" or "name=default"."""
    text = line.partition("(")[2] or ")"
    text = re.sub(r"<[^>]*>", "...", text)
    signature = ast.parse(f"def f({text}: ...").body[0].args
    defaults = [None] * (len(signature.args) - len(signature.defaults)) + signature.defaults

    def spelled(names, values):
        pairs = zip(names, values, strict=True)
        return [name.arg + (f"={ast.unparse(value)}" if value else "") for name, value in pairs]

    return spelled(signature.args, defaults), spelled(signature.kwonlyargs, signature.kw_defaults)


def accepts_the_calls_of(line, earlier):
    (positional, named), (old_positional, old_named) = parameters(line), parameters(earlier)
    added = {*positional, *named} - {*old_positional, *old_named}
    return (
        positional[: len(old_positional)] == old_positional
        and set(old_named) <= {*positional, *named}
        and all("=" in parameter for parameter in added)
    )


@pytest.mark.parametrize(
    ("line", "accepted"),
    [
        ("f(x, y=1, w=2, *, z=0, out=None)", True),
        ("f(x, w=2, y=1, *, z=0)", False),
        ("f(x, y=1, *, z=1)", False),
        ("f(x, y=1, *, z=0, out)", False),
        ("f(x, y=1)", False),
    ],
)
def test_only_an_optional_argument_may_be_added(line, accepted):
    assert accepts_the_calls_of(line, "f(x, y=1, *, z=0)") == accepted


def test_every_name_flag_and_signature_remains(old):
    present = {line.partition("(")[0]: line for line in public_api()}
    for line in (old / "public_api.txt").read_text().splitlines():
        assert accepts_the_calls_of(present[line.partition("(")[0]], line), line


@pytest.mark.parametrize("package", listed("golden"))
def test_hashes_hold_under_the_same_contract(old, package):
    """Each package's own tests compare its results with today's file."""
    earlier = json.loads((old / f"golden/{package}.json").read_text())
    present = json.loads((files(f"samebits.{package}") / "golden.json").read_text())
    assert release.changed_cases(earlier, present) == []


@pytest.mark.parametrize("page", listed("samples"))
def test_the_manuals_samples(old, page):
    runpy.run_path(str(old / f"samples/{page}.py"))  # they assert what they claim


@pytest.mark.parametrize(
    ("example", "printed"),
    [
        ("block", "rollout and training agree on reference"),
        ("decode_equals_training", "decode equals training in all 25600 outputs"),
        ("rollout_and_training", ": 0 of 64000 values differ"),
        ("score_text", "returns the CPU's bits"),
        ("sharded_vocabulary", "all 16 log-probs have the sampler's bits"),
    ],
)
def test_the_examples(old, example, printed, capsys, monkeypatch):
    one_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in (one_rank | loopback).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(sys, "argv", [example])
    runpy.run_path(str(old / f"examples/{example}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


def test_the_grpo_example(old, capsys):
    runpy.run_path(str(old / "examples/toy_grpo.py"))["train"]("cpu", rounds=2)
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["0.0"] * 2


def test_the_drift_example(old):
    with trace() as records:
        reports = runpy.run_path(str(old / "examples/rollout_drift.py"))["compare"](2)
    assert {record.op for record in records} == {"swiglu", "selected_logprob"}
    assert [report.tokens for report in reports.values()] == [4] * 3
    assert reports["patched, the rest in float64"].differing == 0


def fields(value, path=""):
    """Each path in a JSON document, alone and with its type. The items of a list share a path."""
    yield path
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif value is not None and not path.endswith(".not_installed"):  # null once it is installed
        yield f"{path}: {type(value).__name__}"


@pytest.mark.parametrize(
    "command",
    [
        "info swiglu",
        "check swiglu --backend reference --qualify",
        "bench swiglu --case separate --rounds 1 --peer eager",
    ],
)
def test_the_commands_json_keeps_its_fields(old, command, capsys):
    assert main([*command.split(), "--device", "cpu", "--json"]) == 0
    earlier = json.loads((old / f"json/{command.split()[0]}.json").read_text())
    assert set(fields(earlier)) - set(fields(json.loads(capsys.readouterr().out))) == set()


@pytest.fixture
def results(old):
    return torch.load(old / "stored/results.pt", weights_only=False)


def test_a_stored_rollout_replays(results):
    schedule, sample, velocity = (results[x] for x in ("schedule", "sample", "velocity"))
    options = {"kind": "flow_grpo", "noise_level": 0.7}
    taken = results["rollout"].next_sample
    replay = sde_step(schedule, 1, sample, velocity, next_sample=taken, **options)
    assert_same_bits(replay.logprob, results["rollout"].logprob)


def test_stored_statistics_and_a_shards_message(results):
    logits, targets = results["logits"], results["targets"]
    first = partial_stats(logits[:, :15], targets, vocab_offset=0)
    for stats in (token_stats(logits, targets), first.merge([first.message, results["message"]])):
        for name in ("logprob", "entropy"):
            assert_same_bits(getattr(stats, name), getattr(results["stats"], name))


@pytest.mark.parametrize("kind", ["patched", "drop-in", "config"])
def test_a_stored_scheduler_takes_its_next_step(old, results, kind):
    from samebits.sigma_h3.integrations.diffusers import MiniMaxH3Scheduler

    sample, velocity = results["sample"], results["velocity"]
    if kind == "config":
        scheduler = MiniMaxH3Scheduler.from_pretrained(old / "stored")
        scheduler.set_timesteps(5)
    else:
        scheduler = pickle.loads((old / f"stored/scheduler-{kind}.pickle").read_bytes())
    with trace() as records:
        step = scheduler.step(velocity, scheduler.timesteps[1], sample)
    assert len(records) == 1
    assert_same_bits(step.prev_sample, results["second_step"])


@pytest.mark.parametrize("family", ["flux", "minimax_h3", "qwen_image", "wan"])
def test_a_pickled_diffusion_model_stays_patched(old, family):
    """The file has what the patch added to each module, and refers to the modules by path."""
    import diffusers

    from samebits.adaln.integrations.diffusers import patch

    build = runpy.run_path(str(old / "stored/diffusers_models.py"))[family]
    (model, inputs), (fresh, _) = build(diffusers), build(diffusers)
    fresh.load_state_dict(model.state_dict())
    patch(fresh)
    with (old / f"stored/adaln-{family}.pickle").open("rb") as file:
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": model.get_submodule})
        for path, added in unpickler(file).load().items():
            vars(model.get_submodule(path)).update(added)
    with trace() as records:
        output = model(**inputs)[0]
    assert records
    assert_same_bits(output, fresh(**inputs)[0])
