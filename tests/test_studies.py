import pytest

from cafenet.files import write_json
from experiments import harness, width_search
from experiments.accelerator import timings
from experiments.accelerator.checks import failures, within


def test_a_command_replaces_its_own_table_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "DOCS", tmp_path / "docs")
    page, mark = tmp_path / "README.md", "<!-- `python -m {}` writes this table. -->\n\n"
    before, after = f"## A\n\nText.\n\n{mark.format('a')}", f"More.\n\n{mark.format('b')}| kept |\n"
    page.write_text(before + after)
    for seconds in ("1.5", "2.5"):
        harness.publish("a", ["model", "seconds"], [["tiny", seconds]])
    text = page.read_text()
    assert text.startswith(f"{before}| model | seconds |\n| --- | ---: |\n| tiny | 2.5 |\n\n")
    assert text.endswith(f".\n\n{after}")
    assert "| 1.5 |" not in text


def test_a_study_stops_at_its_deadline_and_tabulates_finished_runs_without_a_new_one(
    tmp_path, monkeypatch, capsys
):
    command = ["study", "two-cores", "--only", "vgg16", "--seeds", "0", "1", f"--out={tmp_path}"]
    monkeypatch.setattr("sys.argv", [*command, "--minutes", "0.001", "--data", "absent"])
    with pytest.raises(SystemExit, match="same command continues"):
        width_search.main()
    for seed, accuracy in enumerate((91, 93)):
        networks = {"searched": accuracy, "uniform": 90}
        result = {role: {"test_accuracy": each, "flops": 1e7} for role, each in networks.items()}
        write_json(tmp_path / f"vgg16-{seed}" / "result.json", result)
    width_search.main()
    assert "| 10.0M | 92.00 ± 1.41 | 90.00 ± 0.00 | +2.00 ± 1.41 |" in capsys.readouterr().out


def test_a_check_of_the_device_fails_on_an_error_a_large_difference_and_nan():
    parts = {"good": within(1, 1), "far": within(2, 1), "nan": within(float("nan"), 1)}
    found = failures({"run": parts, "graph": {"error": "over 90 s"}, "steps": {"ratio": 2.0}})
    assert [line.partition(" failed")[0] for line in found] == ["run: far:", "run: nan:", "graph:"]


def test_the_table_of_steps_says_which_ran_without_a_graph(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(harness, "DOCS", tmp_path / "docs")
    (tmp_path / "README.md").touch()
    step = {"batch": [2, 8], "ms": {"median": 4.5}, "over the bare step": {"median": 1.2}}
    steps = {"A": step | {"is captured": False}, "seconds": 9}
    timings.publish_steps({"steps": steps, "minmin": {"B": step | {"is captured": True}}})
    rows = "| A, without a graph | 2 x 8 | 4.5 ms | 1.20 |\n| B's supernet | 2 x 8 | 4.5 ms |"
    assert rows in capsys.readouterr().out
