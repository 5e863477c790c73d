from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cafenet
from cafenet.engine.latency import least_timing_seconds, prepare, time_in_turn
from cafenet.recipes.schema import Target
from supernet.tensors import Inputs
from tests.graphs import taped_graphs
from tests.support import blobs, chain, mlp, read_json, shrink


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


@pytest.mark.parametrize("reads", [False, True])
def test_a_device_with_graphs_is_timed_without_python_unless_a_pass_reads_from_it(reads):
    model, calls = mlp(8, 8, 3), []
    model.register_forward_hook(lambda _, __, out: calls.append(reads and out.sum().item()))
    one_pass = prepare(model, Inputs.of(torch.randn(2, 8)), Target())
    calls.clear()
    with taped_graphs() as graphs:
        time_in_turn([one_pass], Target(), 0)
    assert (graphs.replays >= 5, len(calls) >= 5) == (not reads, reads)


@pytest.mark.parametrize(
    ("settings", "name", "dtype"),
    [({}, "bf16", torch.bfloat16), ({"latency.precision": "fp32"}, "fp32", torch.float32)],
)
def test_a_model_is_timed_in_its_own_precision_unless_another_is_set(
    monkeypatch, settings, name, dtype
):
    def timed(passes, *_):
        assert {each().dtype for each in passes} == {dtype}
        return [2, 1]

    monkeypatch.setattr("cafenet.methods.results.time_in_turn", timed)
    batches = [(inputs.bfloat16(), labels) for inputs, labels in blobs(32)]
    result = shrink(mlp(8, 32, 3).bfloat16(), batches, epochs=0, settings=settings)
    assert f"2.00 times as fast, in PyTorch in {name} at batch size 1, on the CPU" in str(result)


def test_int8_is_timed_as_a_quantised_graph():
    model, images = chain(3, 16).eval(), torch.randn(1, 3, 8, 8)
    (scores,) = prepare(model, Inputs.of(images), Target(runtime="onnxruntime", precision="int8"))()
    assert 1e-5 < (torch.from_numpy(scores) - model(images)).abs().max() < 0.02


@pytest.mark.parametrize(("runtime", "precision"), [("pytorch", "int8"), ("onnxruntime", "bf16")])
def test_a_precision_that_the_runtime_lacks_is_refused(runtime, precision):
    settings = {"latency": {"runtime": runtime, "precision": precision}}
    with pytest.raises(cafenet.InputError, match=f"not timed in {precision}"):
        shrink(mlp(8, 32, 3), blobs(), settings=settings)


def test_widths_for_cuda_stay_multiples_of_eight_and_a_begun_run_keeps_its_own(monkeypatch):
    def widths(out, **settings):
        result = shrink(model, blobs(), epochs=0, budget="80%", out=out, settings=settings)
        return list(result.small.widths.values())

    model = mlp(8, 16, 3)
    assert widths("cpu") == [12]
    for module, name, value in (
        ("context", "_tried_timing", 0),
        ("results", "prepare", None),
        ("results", "time_in_turn", [2, 1]),
    ):
        monkeypatch.setattr(f"cafenet.methods.{module}.{name}", lambda *_, value=value: value)
    on_cuda = {"latency.device": "cuda"}
    assert (widths("cuda", **on_cuda), widths("cpu", **on_cuda)) == ([8], [12])
    assert read_json("cuda/result.json")["timed_in"].endswith("at batch size 32, on cuda")
