import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from cafenet import InputError
from cafenet.runs.tensor_files import checksum, load_tensors, require_storable, save_tensors

GRAPH = torch.tensor([[0.0, 2], [3, 0]])


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_state_dict_comes_back_as_it_was():
    tensors = {
        "coo": GRAPH.to_sparse(),
        "csr": GRAPH.to_sparse_csr(),
        "blocks": GRAPH.to_sparse_bsr((1, 2)),
        "complex": torch.randn(3, dtype=torch.cdouble).conj(),
        "flags": GRAPH.bool(),
        "empty": torch.empty(0, 3),
        "nested": {1: [GRAPH.T, (np.arange(3), np.float32(2))]},
    }
    plain = {"extra": {"names": {"a", "b"}, "raw": b"\0", "kind": torch.half}, "none": None}
    save_tensors(Path("a"), tensors | plain, {"epochs": 1})
    loaded, facts = load_tensors(Path("a"))
    assert ({key: loaded.pop(key) for key in plain}, facts) == (plain, {"epochs": 1})
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)


def test_what_needs_a_pickle_is_refused_by_its_name():
    with pytest.raises(InputError, match=r"head\._extra_state holds an object of the class range"):
        require_storable({"weight": GRAPH, "head._extra_state": {"steps": range(3)}})


def test_a_checksum_is_of_the_values_alone():
    header = zlib.crc32(json.dumps([None, ["a"]]).encode())
    for tensor in (GRAPH, GRAPH.T, GRAPH[1:, 0], GRAPH[:, 1], GRAPH.bool(), GRAPH[0, 1]):
        assert checksum({"a": tensor}) == zlib.crc32(tensor.numpy().tobytes(), header)
    others = [GRAPH.to_sparse(), GRAPH.T.to_sparse(), {"mean": 1}, {"mean": 2}, range(3)]
    assert len({checksum({"a": each}) for each in others}) == len(others)
