import json
import pickle
from functools import partial
from pathlib import Path

import pytest

import cafenet
from cafenet.exporting.export import Exportable
from cafenet.result import Result
from cafenet.runs.folder import RunFolder
from cafenet.runs.result import read_result
from tests.support import read_json

STORED = Path(__file__).parents[1] / "format_1"


def result_in(name):
    folder = RunFolder(STORED / name)
    return Result(read_result(folder), partial(Exportable.read, folder, model=None))


def parameters(model):
    return sum(each.numel() for each in model.parameters())


def test_a_result_is_also_the_contents_of_its_file():
    result, stored = result_in("latency-run"), read_json(STORED / "latency-run" / "result.json")
    assert result == stored == json.loads(json.dumps(result))
    assert result.small.metric == stored["searched"]["test_accuracy"]
    assert result.uniform.latency_ms == stored["latency_ms"]["uniform"]
    assert (result.original.metric, result.original.input_shape) == (None, (3, 8, 8))
    again = pickle.loads(pickle.dumps(result))
    assert (again, again.small, repr(again)) == (result, result.small, repr(result))


def test_networks_are_loaded_on_first_use_and_once():
    folder, asked = RunFolder(STORED / "run"), []

    def load(name):
        asked.append(name)
        return Exportable.read(folder, name, None)

    result = Result(read_result(folder), load)
    assert "100.00%" in repr(result)
    assert not asked
    assert result.model is result.small.model
    assert parameters(result.model) == result.small.params
    assert asked == ["searched"]


def test_export_writes_the_network_that_is_named():
    result = result_in("run")
    result.export("uniform.safetensors", network="uniform")
    assert parameters(cafenet.load("uniform.safetensors")) == result.uniform.params
    with pytest.raises(cafenet.InputError, match="needs baseline=True"):
        result_in("shrink/finished").export("uniform.safetensors", network="uniform")
