from itertools import count

import pytest

from cafenet import InputError
from experiments import harness
from experiments.accelerator.checks import failures, within
from experiments.harness import Task, save_result, task_result
from experiments.speed.__main__ import measure
from experiments.speed.shrinking import timed_shrink
from tests.support import blobs, mlp, read_json


def test_a_task_is_computed_once(tmp_path):
    asked = []
    task = Task(lambda settings: asked.append(settings) or 7, {"seed": 1})
    assert [task_result(tmp_path / "a.json", task) for _ in range(2)] == [7, 7]
    assert asked == [{"seed": 1}]


@pytest.mark.parametrize("settings", [{"seed": 2}, {}])
def test_even_unfinished_work_does_not_pass_for_other_settings(tmp_path, settings):
    with pytest.raises(ZeroDivisionError):
        task_result(tmp_path / "a.json", Task(lambda _: 1 / 0, {"seed": 1}))
    with pytest.raises(InputError, match="another seed"):
        task_result(tmp_path / "a.json", Task(len, settings))


def test_each_part_of_a_result_keeps_its_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    for machine, content in (("x", {"a": 1, "b": 1}), ("y", {"b": 2}), ("z", {"c": 3})):
        monkeypatch.setattr(harness, "machine", lambda machine=machine: machine)
        save_result("study", content)
    saved = read_json(tmp_path / "study.json")
    assert [saved[key] for key in ("a", "b", "c", "machine")] == [1, 2, 3, "z"]
    assert saved["from other machines"] == {"a": "x", "b": "y"}


def test_a_check_of_the_device_fails_on_an_error_a_large_difference_and_nan():
    parts = {"good": within(1, 1), "far": within(2, 1), "nan": within(float("nan"), 1)}
    found = failures({"run": parts, "graph": {"error": "over 90 s"}, "steps": {"ratio": 2.0}})
    assert [line.partition(" failed")[0] for line in found] == ["run: far:", "run: nan:", "graph:"]


def test_the_speed_study_resumes_and_once_finished_measures_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    parts = {"first": count().__next__, "second": lambda: 1 / 0}
    with pytest.raises(ZeroDivisionError):
        measure(parts, tmp_path / "work")
    for expected in (0, 1):
        measure(parts | {"second": dict}, tmp_path / "work")
        assert read_json(tmp_path / "speed.json")["first"] == expected


def test_the_speed_study_finds_the_phases_of_shrink(monkeypatch):
    monkeypatch.setattr("time.perf_counter", count().__next__)
    options = {"budget": "50%", "epochs": 2, "quiet": True, "settings": {"shrink.distill": 0.5}}
    seconds = timed_shrink(mlp(8, 64, 3), blobs(), blobs(), **options)[1]["seconds"]
    assert 0 < seconds["teacher"] < seconds["steps"] < seconds["Training"] < seconds["all"]
    # One tick of the clock for each of the 8 steps.
    assert seconds["plain steps"] == 8
