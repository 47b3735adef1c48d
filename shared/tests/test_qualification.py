import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from samebits.core import QualificationError, qualification, strict
from samebits.core.cli import main

CPU = torch.device("cpu")
RENEW = r"Run `samebits check --qualify` here to renew .*record\.json"


def strictly(toy, **options):
    with strict():
        return toy.square(torch.tensor([3.0]), **options).item()


def qualify(*options):
    return main(["check", "toy", "--qualify", "--backend", "reference", *options])


def test_strict_admits_only_what_was_proved(toy):
    with pytest.raises(QualificationError, match="not qualified on this machine. " + RENEW):
        strictly(toy)
    assert qualify() == 0
    assert strictly(toy) == 9
    with pytest.raises(QualificationError, match=r"toy on triton .* not qualified"):
        strictly(toy, backend="triton")


def test_a_check_alone_qualifies_nothing(toy):
    assert main(["check", "toy"]) == 0
    assert not qualification.record_path().exists()


@pytest.mark.parametrize("key", ["contract", "package", "core", "torch", "triton", "build"])
def test_any_change_makes_a_proof_stale(toy, key):
    setup = qualification.describe(toy.TOY, "reference", CPU)
    qualification.update({replace(setup, **{key: "0"}): "bits"})
    with pytest.raises(QualificationError, match=rf"stale \({key} was 0, is .*{RENEW}"):
        strictly(toy)
    assert qualify() == 0
    assert list(qualification.read()) == [setup]


@pytest.mark.parametrize("key", ["machine", "device"])
def test_a_proof_from_elsewhere_does_not_count_and_is_kept(toy, key):
    elsewhere = replace(qualification.describe(toy.TOY, "reference", CPU), **{key: "other"})
    qualification.update({elsewhere: "bits"})
    with pytest.raises(QualificationError, match="not qualified"):
        strictly(toy)
    assert qualify() == 0
    assert elsewhere in qualification.read()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: b"",
        lambda text: b"[]",
        lambda text: b"\xff\xfe\x00",
        lambda text: text.replace(b'"reference"', b'"cuda"'),
        lambda text: text.replace(b'"format": 1', b'"format": 0'),
    ],
)
def test_a_damaged_record_says_how_to_renew_it(toy, damage):
    qualify()
    path = qualification.record_path()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(QualificationError, match=RENEW):
        strictly(toy)
    assert main(["info", "toy"]) == 1
    assert qualify() == 0
    assert strictly(toy) == 9


def test_a_failed_check_withdraws_the_proof(toy, monkeypatch):
    qualify()
    monkeypatch.setattr("samebits.toy.reference.multiply", lambda call, out: out.y.zero_())
    assert qualify() == 1
    with pytest.raises(QualificationError, match="not qualified"):
        strictly(toy)


def test_an_interrupted_write_leaves_the_old_record(toy, monkeypatch, capsys):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    qualify()
    before = qualification.record_path().read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    assert qualify("--backend", "triton") == 1
    assert "No space left" in capsys.readouterr().err
    assert qualification.record_path().read_bytes() == before


def test_writers_at_the_same_time_lose_nothing(toy):
    setup = qualification.describe(toy.TOY, "reference", CPU)
    proofs = [{replace(setup, machine=f"node{rank}"): "bits"} for rank in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(qualification.update, proofs))
    assert len(qualification.read()) == 8


def test_a_stored_record_of_format_1_opens_whole(toy):
    stored = Path(__file__).parent / "data" / "qualification-format-1.json"
    qualification.record_path().parent.mkdir()
    shutil.copy(stored, qualification.record_path())
    qualify()
    entries = json.loads(qualification.record_path().read_text())["entries"]
    assert entries[:-1] == json.loads(stored.read_text())["entries"]


def test_a_link_stays_a_link_and_its_target_loses_a_withdrawn_proof(toy, tmp_path, monkeypatch):
    qualify()
    target, link = qualification.record_path(), tmp_path / "link.json"
    link.symlink_to(target)
    monkeypatch.setenv("SAMEBITS_QUALIFICATION", str(link))
    qualification.update({}, failed=qualification.read())
    assert link.is_symlink()
    assert json.loads(target.read_text())["entries"] == []


def test_a_newer_record_is_left_as_it_is(toy, capsys):
    qualify()
    path = qualification.record_path()
    path.write_text(newer := path.read_text().replace('"format": 1', '"format": 2'))
    assert qualify() == 1
    assert "from a newer samebits" in capsys.readouterr().err
    assert path.read_text() == newer
    with pytest.raises(QualificationError, match="upgrade, or set SAMEBITS_QUALIFICATION"):
        strictly(toy)


def test_a_record_that_cannot_be_read_is_not_taken_for_a_damaged_one(toy):
    qualify()
    before = qualification.read()
    with (
        mock.patch.object(Path, "read_bytes", side_effect=PermissionError),
        pytest.raises(PermissionError),
    ):
        qualification.update({})
    assert qualification.read() == before
