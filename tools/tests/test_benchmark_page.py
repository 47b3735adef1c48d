import json

import pytest
import tables
from benchmark_chart import PANELS, shares
from benchmark_page import MARK, main, ratios_to_best_peer

ENVIRONMENT = {"device": "card", "torch": "2", "triton": "3"}


def report(path, passed=True, ours=60, name="report.json"):
    def entry(name, *times, problem=""):
        timings = {
            direction: {"gpu_us": us, "wall_us": us + 1, "peak_bytes": 2**21, "share_of_limit": 0.5}
            for direction, us in zip(("forward", "with backward"), times, strict=False)
        }
        return {"contender": name, "timings": timings, "problem": problem}

    large = [
        entry("memory limit", 50, 100),
        entry("cuda", ours, 1200),
        entry("peer", 70, problem="backward: OSError: /a/local/path"),
        entry("no", problem="not installed (No module named 'no')"),
    ]
    small = [entry("memory limit", 4), entry("cuda", 5)]
    cases = [("large", large), ("small", small)]
    benchmarks = [{"operator": "op", "case": name, "entries": each} for name, each in cases]
    document = {"environment": ENVIRONMENT, "passed": passed, "benchmarks": benchmarks}
    (path / name).write_text(json.dumps(document))
    return [path / name]


def test_the_tables_replace_the_old_ones_below_the_prose(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text(f"prose\n{MARK}\nold figures\n")
    with pytest.raises(SystemExit, match="must have passed"):
        main(report(tmp_path, passed=False), tmp_path)
    main(report(tmp_path), tmp_path)
    lines = page.read_text("utf-8").splitlines()
    assert lines[:2] == ["prose", MARK]
    assert "old figures" not in lines
    assert "| large | 50.0 / 100 | 60.0 / 1,200 | 70.0 |" in lines
    assert lines[lines.index("| Wall µs | CUDA |") + 2] == "| small | 6.0 |"
    assert ">op<" in (tmp_path / "benchmarks.svg").read_text("utf-8")
    assert "Not timed: peer's backward raised an error; no wasn't installed." in lines


def test_a_case_measured_again_stands_once_with_its_later_figure(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text(MARK)
    main(report(tmp_path) + report(tmp_path, ours=55, name="again.json"), tmp_path)
    rows = [line for line in page.read_text("utf-8").splitlines() if "1,200" in line]
    assert rows == ["| large | 50.0 / 100 | 55.0 / 1,200 | 70.0 |"]


def test_a_tools_table_replaces_the_one_under_its_name(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tables, "environment", lambda _: ENVIRONMENT)
    table = tables.Table("models", tmp_path / "models.json")
    for run, time in (("unpatched", 1234.5), ("samebits", 617.0)):
        table.add({"Model": "M", "Run": run, "Training, ms": time, "A generated token, ms": 8.0})
    printed = capsys.readouterr().out
    assert printed.splitlines()[1:3] == ["|---|---|--:|--:|", "| M | unpatched | 1,234 | 8.00 |"]

    page = tmp_path / "benchmarks.md"
    around = "<!-- table: models -->\n\n{}\nprose\n\n| kept |\n" + MARK
    page.write_text(around.format("| old |\n|---|\n"))
    main([table.output, *report(tmp_path)], tmp_path)
    assert page.read_text("utf-8").startswith(around.format(printed))
    assert ">0.50<" in (tmp_path / "benchmarks.svg").read_text("utf-8")

    table.output.write_text(table.output.read_text().replace("card", "another card"))
    with pytest.raises(SystemExit, match="one device"):
        main([table.output, *report(tmp_path)], tmp_path)


def test_the_chart_divides_by_the_framework_and_by_the_fastest_peer(tmp_path):
    (column,) = columns = PANELS["vllm"][1]
    runs = {"normal": [1.0, 2.0, 4.0], "invariant": "failed", "samebits": [2.0, 2.0, 2.0]}
    rows = [{"Model": "M", "Run": run, column: times} for run, times in runs.items()]
    assert [share for _, share in shares(rows, columns, "samebits")] == [2, 1, 0.5]
    assert not list(shares(rows, columns, "invariant"))
    benchmarks = json.loads(report(tmp_path, ours=35)[0].read_text())["benchmarks"]
    assert ratios_to_best_peer(benchmarks) == {"op": {"forward": [0.5]}}
