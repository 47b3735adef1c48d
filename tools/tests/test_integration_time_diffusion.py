import pytest
import time_diffusion


def test_each_block_runs_unpatched_and_patched(capsys):
    time_diffusion.main(["--tiny"])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1].strip() for row in rows[::2]] == list(time_diffusion.BLOCKS)
    assert [row[-2].strip() for row in rows] == ["", "reference"] * len(time_diffusion.BLOCKS)


def test_an_unknown_block_is_named(capsys):
    with pytest.raises(SystemExit):
        time_diffusion.main(["SD4"])
    assert "unknown block SD4" in capsys.readouterr().err
