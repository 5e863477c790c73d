from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cafenet.engine.latency import least_timing_seconds, prepare, time_in_turn
from cafenet.recipes.schema import Target
from supernet.tensors import Inputs


@pytest.fixture
def cache(monkeypatch):
    """A pass takes 5 ms more if another network has run since its last."""
    state = SimpleNamespace(now=0.0, last=None)

    def pass_of(seconds):
        def one_pass():
            state.now += seconds + 0.005 * (state.last is not one_pass)
            state.last = one_pass

        return one_pass

    monkeypatch.setattr("time.perf_counter", lambda: state.now)
    state.pass_of = pass_of
    return state


def test_short_passes_are_timed_with_their_weights_in_the_cache(cache):
    passes = [cache.pass_of(0.001), cache.pass_of(0.002)]
    assert time_in_turn(passes, Target(), 0.1) == pytest.approx([1, 2])


@pytest.mark.parametrize(("seconds", "passes"), [(0.04, 15), (1, 5)])
def test_long_passes_are_repeated_less_and_their_time_is_foreseen(cache, seconds, passes):
    assert time_in_turn([cache.pass_of(seconds)], Target(), 0) == pytest.approx([1000 * seconds])
    assert cache.now == pytest.approx(passes * seconds, abs=0.01)
    assert least_timing_seconds(seconds) == pytest.approx(cache.now, abs=0.01)


class Transcriber(nn.Module):
    """No exporter takes its loss, and the older one does not take its norm."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(8, 4), nn.RMSNorm(4)

    def forward(self, inputs, labels=None):
        scores = self.norm(self.layer(inputs))
        if labels is None:
            return scores
        lengths = [[each.shape[1]] * len(each) for each in (inputs, labels)]
        return F.ctc_loss(scores.float().transpose(0, 1), labels, *lengths), scores


def test_onnx_runtime_times_the_graph_that_an_export_would_hold():
    model, inputs = Transcriber().bfloat16(), torch.randn(1, 5, 8).bfloat16()
    example = Inputs((inputs,), {"labels": torch.tensor([[1, 2]])})
    (scores,) = prepare(model, example, Target(runtime="onnxruntime"))()
    torch.testing.assert_close(torch.from_numpy(scores), model.float()(inputs.float()))
