"""A graph never changes a result: each training is compared with one that has no graphs."""

import itertools
import random
import weakref
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from cafenet.engine.capture import Captured, CudaGraphs
from cafenet.engine.distributed import Ranks
from cafenet.engine.optimizer import Optimizer
from cafenet.engine.recording import Operations
from cafenet.engine.steps import PlainStep
from cafenet.engine.writer import RunWriter
from cafenet.runs.folder import RunFolder
from tests.cafenet.engine.trainings import Batches, trained, trainer_of
from tests.graphs import TapedGraphs, taped_graphs
from tests.support import batches_of, blobs, chain, mlp

CPU = torch.device("cpu")
CAPTURING = {"captures": True}
REFUSAL = "runs without a CUDA graph"


def same_with_graphs(model, new_task, base=TapedGraphs, hardware=None, **options):
    expected = trained(model, new_task(), hardware=hardware, **options)
    with taped_graphs(base) as graphs:
        actual = trained(model, new_task(), hardware=CAPTURING | (hardware or {}), **options)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    return graphs


def images(count=64):
    return batches_of(torch.randn(count, 3, 4, 4), torch.arange(count) % 3, 8)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"optimizer": "sgd", "accumulate": 2}, {"decay_unused": False}),
        ({"optimizer": "muon"}, {}),
        ({"optimizer": "adamw", "clip_norm": 0.1}, {"kernel_lr": 0.03, "decay_unused": False}),
        ({}, {"factory": partial(torch.optim.Adam, lr=0.01)}),
    ],
)
def test_replays_follow_the_rate_the_statistics_and_the_dropout(settings, options, capsys):
    model, task = nn.Sequential(chain(3, 8, 8), nn.Dropout(0.2)), Batches(images())
    optimizer = partial(Optimizer, **options)
    graphs = same_with_graphs(model, lambda: task, settings=settings, new_optimizer=optimizer)
    assert graphs.replays >= 12 // settings.get("accumulate", 1)
    assert REFUSAL not in capsys.readouterr().err


def test_a_last_short_batch_and_the_start_of_dropout_get_graphs_of_their_own():
    model, task = nn.Sequential(mlp(8, 8, 3), nn.Dropout()), Batches(blobs(140))
    options = {"settings": {"epochs": 10}, "epochs_without_dropout": 5}
    assert same_with_graphs(model, lambda: task, **options).recordings == 4


def test_a_scaled_loss_is_replayed_at_its_current_scale():
    task = Batches(blobs(), lambda *both: 1e35 * F.cross_entropy(*both))
    options = {"settings": {"optimizer": "adamw", "clip_norm": 1.0}}
    graphs = same_with_graphs(mlp(8, 8, 3), lambda: task, hardware={"scales_loss": True}, **options)
    assert graphs.replays


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(8, 3)
        self.scale, self.calls, self.mean = scale, 0, torch.zeros(())
        self.own_random, self.own_generator = random.Random(0), torch.Generator().manual_seed(0)

    def forward(self, inputs):
        return super().forward(inputs) * self.scale(self, inputs)


def counting(model, inputs):
    model.calls += 1
    return 1 if model.calls < 9 else 2


def averaging(model, inputs):
    model.mean = 0.5 * model.mean + inputs.std()
    return model.mean


@pytest.mark.parametrize(
    ("scale", "reason"),
    [
        (lambda model, x: random.random() < 0.9, "draws from random"),
        (lambda model, x: float(np.random.rand() < 0.9), "draws from numpy.random"),
        (lambda model, x: model.own_random.random() < 0.9, "`own_random` changes"),
        (lambda model, x: torch.rand((), generator=model.own_generator), "draws from a generator"),
        (counting, "`calls` changes"),
        (averaging, "differs from one step to the next"),
        (lambda model, x: 2 if x.mean() > 0.05 else 1, "reads a value"),
        (lambda model, x: x[x > 0].mean(), "reads a value"),
        (lambda model, x: len(x.tolist()), "synchronizing"),
        (
            lambda model, x: torch.cond(x.mean() > 0, torch.sum, torch.mean, (x,)),
            "cannot be followed",
        ),
        (lambda model, x: (torch.eye(32).to_sparse() @ x).mean(), "sparse"),
    ],
)
def test_what_python_decides_is_not_captured(scale, reason, capsys):
    graphs = same_with_graphs(Scaled(scale), lambda: Batches(blobs()))
    (line,) = (each for each in capsys.readouterr().err.splitlines() if REFUSAL in each)
    assert reason in line
    assert not graphs.replays


def late_by_closure():
    calls = 0

    def loss(outputs, labels):
        nonlocal calls
        calls += 1
        return F.cross_entropy(outputs, labels) * (1 + (calls > 9))

    return loss


def late_by_count():
    calls = itertools.count()
    return lambda *both: F.cross_entropy(*both) * (1 + (next(calls) > 9))


def late_by_class():
    class Loss:
        seen = []  # noqa: RUF012

        def __call__(self, outputs, labels):
            Loss.seen.append(None)
            return F.cross_entropy(outputs, labels) * (1 + (len(Loss.seen) > 9))

    return Loss()


@pytest.mark.parametrize("new_loss", [late_by_closure, late_by_count, late_by_class])
def test_a_count_in_a_loss_is_found_before_it_has_any_effect(new_loss):
    assert not same_with_graphs(mlp(8, 3), lambda: Batches(blobs(), new_loss())).replays


def test_a_loss_that_follows_its_loaders_epoch_ends_the_replays(capsys):
    class Weighted(Batches):
        def training_batches(self, seed, epoch, shard):
            self.loss = lambda *both: F.cross_entropy(*both) * (1 + epoch)
            return iter(self.batches)

    assert same_with_graphs(mlp(8, 3), lambda: Weighted(blobs(256))).replays
    assert "has changed since" in capsys.readouterr().err


def test_a_read_for_a_shortcut_hides_no_change():
    factor, refusals = 1, []

    def scaled(inputs):
        is_empty = not torch.cuda.is_current_stream_capturing() and not inputs.any()
        return inputs.clone() if is_empty else inputs * factor

    with taped_graphs(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.is_current_stream_capturing", lambda: False)
        captured = Captured(scaled, CPU, refusals.append)
        for factor in (1, 2, 3):
            captured.audit()
            replays, values = captured.replays, [1.0, 0.0, 1.0, 1.0, 1.0, 1.0, 1.0]
            results = [captured(torch.tensor([each])).item() for each in values]
            assert results == [factor * each for each in values]
            assert captured.replays > replays
    assert not refusals


def test_each_graph_is_audited():
    factors = {1: 1, 2: 1}
    with taped_graphs():
        captured = Captured(lambda x: x * factors[len(x)], CPU, lambda reason: None)
        for size in [1, 2] * 5:
            captured(torch.ones(size))
        factors[2] = 5
        captured.audit()
        assert [captured(torch.ones(size))[0] for size in (1, 2)] == [1, 5]


def test_graphs_make_way_for_a_batch_that_needs_their_memory():
    backends, refusals = weakref.WeakSet(), []

    class Holding(TapedGraphs):
        def record(self, work):
            backends.add(self)
            return super().record(work)

    def doubled(inputs):
        if len(inputs) > 1 and backends:
            raise torch.OutOfMemoryError
        return 2 * inputs

    with taped_graphs(Holding):
        captured = Captured(doubled, CPU, refusals.append)
        assert [captured(torch.ones(size)).sum() for size in [1] * 5 + [3]] == [2] * 5 + [6]
    assert "too little memory" in refusals[0]


def test_what_a_loaders_threads_change_is_not_the_steps_doing(monkeypatch):
    task = Batches(blobs())
    task.loader = DataLoader([])
    task.loader.queue = []
    # As if by another thread: the step cannot reach this function.
    monkeypatch.setattr(torch, "relu", lambda x: task.loader.queue.append(0) or x.relu())
    assert same_with_graphs(mlp(8, 8, 3), lambda: task).replays
    assert task.loader.queue


def test_no_cuda_graph_is_freed_while_another_of_its_stream_lives(monkeypatch):
    class Graph:
        capture_begin = capture_end = replay = MagicMock()

        def __init__(self):
            made.append(weakref.ref(self))

    made, cuda = [], MagicMock(CUDAGraph=Graph, Stream=lambda device: MagicMock())
    monkeypatch.setattr(torch, "cuda", cuda)
    graphs, others = CudaGraphs(CPU), CudaGraphs(CPU)
    for each in (graphs, others):
        with each.warming():
            each.record(list)
    assert len({id(call.args[0]) for call in cuda.stream.call_args_list}) == 2
    with pytest.raises(ZeroDivisionError):
        graphs.record(lambda: 1 / 0)
    assert Graph.replay.call_count == 2 * len(made), "each capture begins and ends"
    assert all(each() for each in made)


@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_model_follows_the_progress_of_its_training(is_tensor):
    class Following(Scaled):
        def set_training_progress(self, share):
            self.mean = self.mean.fill_(share) if is_tensor else share

    model = Following(lambda model, x: 1 + (model.mean > 0.6))
    assert bool(same_with_graphs(model, lambda: Batches(blobs())).replays) == is_tensor


class Failing(TapedGraphs):
    def record(self, work):
        work()
        raise RuntimeError("out of memory")


class Forgetful(TapedGraphs):
    def replay(self, tape):
        tape.calls = [each for each in tape.calls if "sgd" not in str(each[0])]
        super().replay(tape)


@pytest.mark.parametrize(("base", "reason"), [(Failing, "out of memory"), (Forgetful, "another")])
def test_a_bad_capture_leaves_no_trace(base, reason, capsys):
    model, task = nn.Sequential(chain(3, 8), nn.Dropout()), Batches(images())
    same_with_graphs(model, lambda: task, base)
    assert reason in capsys.readouterr().err


def test_a_resumed_training_ends_as_an_undisturbed_one(tmp_path):
    task, start = Batches(images()), nn.Sequential(chain(3, 8), nn.Dropout()).state_dict()
    writer, settings = RunWriter(RunFolder(tmp_path), Ranks()), {"optimizer": "adamw"}

    def train(until=None, **options):
        model = nn.Sequential(chain(3, 8), nn.Dropout())
        model.load_state_dict(start)
        trainer_of(model, task, settings, **options).train(PlainStep(model, task), until)
        return model.state_dict()

    with taped_graphs() as graphs:
        train(until=11, hardware=CAPTURING, writer=writer)
        resumed = train(hardware=CAPTURING, writer=writer)
    torch.testing.assert_close(resumed, train())
    assert graphs.recordings == 2


@pytest.mark.parametrize(("factor", "is_taken"), [(2, True), (3, False), (None, False)])
def test_a_compiled_function_is_captured_only_if_it_agrees(factor, is_taken):
    refusals, error = [], 1e-3
    with taped_graphs():
        doubled = Captured(lambda x: 2 * x, CPU, refusals.append, lambda x: factor * x + error)
        results = [doubled(torch.tensor([float(each)])).item() for each in range(8)]
    assert results[-1] == pytest.approx(14 + error * is_taken, abs=1e-5)
    assert doubled.replays
    assert not refusals


def test_a_long_training_compiles_its_step(monkeypatch):
    compile, used = torch.compile, []

    def backend(graph, inputs, **options):
        used.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(compile, backend=backend))
    for steps, is_compiled in ((100, False), (10, True)):
        monkeypatch.setattr("cafenet.engine.schedule._LONG_STEPS", steps)
        assert same_with_graphs(mlp(8, 8, 3), lambda: Batches(blobs())).replays
        assert bool(used) == is_compiled


@pytest.mark.parametrize(
    ("work", "obstacle"),
    [
        (lambda x, count: x * torch.rand(()), "draws"),
        (lambda x, count: x * count.add_(1), "differs"),
        (lambda x, count: x + torch.ones(2).to(x.device), "not on the device"),
        (lambda x, count: x + count.to(x.device, non_blocking=True), "not on the device"),
        (lambda x, count: torch.rand_like(x) * torch.tensor(2.0), None),
    ],
)
def test_what_the_host_computes_is_an_obstacle(work, obstacle):
    inputs, count = torch.ones(2, device="meta"), torch.zeros(())
    first, second = (Operations(inputs.device, inputs) for _ in range(2))
    for operations in (first, second):
        with operations:
            work(inputs, count)
    found = first.obstacle or ("" if second.agrees_with(first) else "differs")
    assert obstacle in found if obstacle else not found


def test_steps_agree_though_a_storage_that_they_pass_holds_other_values():
    weights, watched = torch.zeros(4), []
    for _ in range(2):
        with Operations(weights.device, ()) as operations:
            torch.empty(0).set_(weights.untyped_storage())
        watched.append(operations)
        weights += 1
    assert watched[0].agrees_with(watched[1])
