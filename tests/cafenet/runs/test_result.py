import json
import shutil
from pathlib import Path

import pytest

from cafenet.errors import InputError
from cafenet.runs.folder import RunFolder
from cafenet.runs.result import read_result
from tests.support import read_json

STORED = Path(__file__).parents[2] / "format_1"
FINISHED = sorted(str(path.parent.relative_to(STORED)) for path in STORED.rglob("result.json"))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    return whole == part


def rewritten(name, contents):
    folder = Path("a")
    folder.mkdir()
    shutil.copy(STORED / name / "run.json", folder)
    (folder / "result.json").write_text(json.dumps(contents))
    return RunFolder(folder)


@pytest.mark.parametrize("name", FINISHED)
def test_a_released_result_is_read_and_written_again_without_loss(name):
    stored, result = read_json(STORED / name / "result.json"), read_result(RunFolder(STORED / name))
    assert result.contents() == stored
    written = result.changed(preset="convnet").contents()
    assert holds(written, stored)
    assert written["preset"] == "convnet"
    assert read_result(rewritten(name, written)).model_dump() == written


def test_a_released_run_gets_its_metric_and_its_number_of_test_images():
    result = read_result(RunFolder(STORED / "run"))
    assert (result.judged_by, result.test_examples) == ("test_accuracy", 30)
    assert "test_accuracy" not in result.changed().contents()["base"]


def test_a_released_run_with_only_a_loss_is_better_where_that_is_lower():
    stored = read_json(STORED / "own-data-run" / "result.json")
    for role in ("searched", "uniform"):
        del stored[role]["test_accuracy"], stored[role]["seeds"][0]["test_accuracy"]
    first = {key: stored.pop(key) for key in ("format", "input", "classes", "model", "others")}
    first |= {key: stored.pop(key) for key in ("stages", "seconds")}
    result = read_result(rewritten("own-data-run", stored | first | {"others": {"later": stored}}))
    for each in (result, result.others["later"]):
        assert (each.judged_by, each.higher_is_better) == ("test_loss", False)


@pytest.mark.parametrize("damage", [{"searched": None}, {"latency_ms": "fast"}, {"others": 3}])
def test_a_damaged_result_is_refused_by_its_path(damage):
    folder = rewritten("run", read_json(STORED / "run" / "result.json") | damage)
    with pytest.raises(InputError, match=r"result\.json is damaged"):
        read_result(folder)
