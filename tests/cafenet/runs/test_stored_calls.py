"""What release 0.1 stored opens through the public interface, and what it began finishes."""

import shutil
from pathlib import Path

import pytest
import torch

import cafenet
from tests.stored_calls import CALLS, STORED, outputs_of
from tests.support import read_json

FINISHED = ["budget", "max-drop", "time-limit", "deberta", "quick"]
INTERRUPTED = [
    "budget/between-stages",
    "budget/in-the-baseline",
    "max-drop/interrupted",
    "time-limit/interrupted",
    "deberta/interrupted",
    "quick/before-the-cut",
    "quick/in-retraining",
    "new-classifier/interrupted",
]
EXPORTS = sorted(path.relative_to(STORED).as_posix() for path in STORED.glob("*/small.*"))


def copy_of(folder):
    return shutil.copytree(STORED / folder, Path("old"))


def assert_stored_outputs(model, name):
    expected = torch.tensor(read_json(STORED / name / "known.json")["outputs"])
    torch.testing.assert_close(outputs_of(model, name), expected, rtol=1e-3, atol=1e-4)


def stored_metric(name):
    return pytest.approx(read_json(STORED / name / "known.json")["metric"])


def costs_of_stages(folder):
    stages = read_json(path)["stages"] if (path := folder / "stages.json").exists() else []
    return [(stage["flops"], stage["params"]) for stage in stages]


def logged_epochs(folder):
    """Each holds its seconds, so one that was trained again differs."""
    return path.read_text().splitlines() if (path := folder / "metrics.jsonl").exists() else []


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_folder_loads_evaluates_exports_and_reports(name, cli):
    old, call = copy_of(f"{name}/finished"), CALLS[name]
    assert_stored_outputs(cafenet.load(old, call.model()), name)
    assert cafenet.evaluate(old, call.data(), model=call.model()) == stored_metric(name)
    cafenet.export(old, "small.safetensors", model=call.model())
    assert_stored_outputs(cafenet.load("small.safetensors", call.model()), name)
    assert cli("report", old).status == 0
    assert (old / "report.html").read_text(encoding="utf-8").rstrip().endswith("</html>")


def test_a_finished_folder_is_traced_on_its_stored_examples():
    cafenet.export(copy_of("budget/finished"), "small.pt2", model=CALLS["budget"].model())
    assert_stored_outputs(torch.export.load("small.pt2").module(), "budget")


@pytest.mark.parametrize("name", FINISHED)
def test_the_same_call_reads_a_finished_folder_back(name):
    old, call = copy_of(f"{name}/finished"), CALLS[name]
    before = logged_epochs(old)
    result = call(old)
    assert logged_epochs(old) == before
    assert_stored_outputs(cafenet.load(old) if name == "quick" else result.model, name)


@pytest.mark.parametrize("file", EXPORTS)
def test_an_export_gives_the_stored_metric(file):
    name = Path(file).parent.name
    call, path = CALLS[name], STORED / file
    model = call.model() if path.suffix == ".safetensors" else None
    assert cafenet.evaluate(path, call.data(), model=model) == stored_metric(name)
    if path.suffix == ".safetensors":
        assert_stored_outputs(cafenet.load(path, model), name)


@pytest.mark.filterwarnings("ignore:The classifier")
@pytest.mark.parametrize("folder", INTERRUPTED)
def test_an_interrupted_call_keeps_its_work_and_finishes_within_its_budget(folder):
    old, call = copy_of(folder), CALLS[Path(folder).parent.name]
    stages, epochs = costs_of_stages(old), logged_epochs(old)
    begun = read_json(old / "run.json")
    call(old)
    assert costs_of_stages(old)[: len(stages)] == stages
    assert logged_epochs(old)[: len(epochs)] == epochs

    result, small = read_json(old / "result.json"), cafenet.load(old, call.model())
    limits = [*(flops for flops, _ in stages), *begun["budget"].values()]
    assert result["searched"]["flops"] <= min(limits)
    assert result["searched"]["params"] == sum(each.numel() for each in small.parameters())
    if folder.startswith(("budget", "quick", "new-classifier")):
        assert result["uniform"]["flops"] <= begun["budget"]["flops"]
    if call.model() is not None:
        # Each original is right on all examples, and `max_drop` is 5.
        assert cafenet.evaluate(old, call.data(), model=call.model()) >= 95
