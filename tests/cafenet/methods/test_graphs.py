"""On a device with graphs, the commands keep the host out of their steps, and their results."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import cafenet
from cafenet.engine.trainer import Trainer
from cafenet.methods.supernet_steps import can_be_masked
from cafenet.runs.folder import CANDIDATES, METRICS, RunFolder
from tests.graphs import is_read, taped_graphs
from tests.support import TINY, batches_of, chain, image_task

REFUSAL = "runs without a CUDA graph"


@contextmanager
def host_work():
    """Counts the training steps, and what they ask of the host."""
    counts, take_step, named_modules = Counter(), Trainer.take_step, nn.Module.named_modules

    class Dispatched(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            counts["reads"] += is_read(op, args)
            return op(*args, **kwargs or {})

    class Called(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            counts["reads"] += func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)
            return func(*args, **kwargs or {})

    def walk(module, memo=None, *arguments, **options):
        yield from named_modules(module, memo, *arguments, **options)
        counts["walks"] += memo is None

    def counted(trainer, *arguments):
        if not trainer.steps_done:
            return take_step(trainer, *arguments)  # It makes what is made lazily.
        with (
            patch.object(nn.Module, "named_modules", walk),
            patch("random.seed", side_effect=AssertionError("a seed")),
            Dispatched(),
            Called(),
        ):
            counts["steps"] += 1
            return take_step(trainer, *arguments)

    # Neither watched nor replayed, so that each step shows all that it does.
    with (
        patch.object(Trainer, "take_step", counted),
        patch("cafenet.engine.capture._MOST_GRAPHS", 0),
        taped_graphs(),
    ):
        yield counts


def convnet():
    return chain(3, 32, 32), batches_of(torch.randn(96, 3, 4, 4), torch.arange(96) % 3, 8)


def bert():
    sizes = {"dim": 32, "hidden_dim": 128, "n_layers": 1, "n_heads": 4, "vocab_size": 20}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    tokens = torch.randint(20, (12, 8, 6))
    return model, [{"input_ids": each, "labels": each[:, 0] % 2} for each in tokens]


@pytest.mark.parametrize("workload", [convnet, bert])
def test_a_default_step_of_shrink_needs_no_host(workload):
    model, train = workload()
    with host_work() as counts:
        cafenet.shrink(model, train[:3], train[:1], budget="70%", epochs=1, quiet=True)
    assert counts == Counter(steps=2)


@pytest.mark.parametrize(("step", "reads"), [("auto", False), ("sliced", True)])
def test_a_step_of_min_min_needs_no_host(stripes, step, reads):
    settings = {"search.stages": 1, "supernet.epochs": 1, "supernet.step": step}
    settings |= {"supernet.min_min_share": 1.0, "retrain.epochs": 1, "retrain.uniform": False}
    with host_work() as counts:
        cafenet.run(
            TINY,
            model=lambda: chain(3, 32, 32),
            data=stripes,
            out="run",
            settings=settings,
            quiet=True,
        )
    assert counts["steps"]
    assert not counts["walks"]
    assert bool(counts["reads"]) == reads


def padded_bert():
    """Unless it is being captured, transformers reads the mask to see if it is needed."""
    model, train = bert()
    masks = (torch.arange(6).expand(8, 6) < length for length in [6, 6, 4] * 4)
    return model, [each | {"attention_mask": next(masks).long()} for each in train]


@pytest.mark.parametrize("workload", [convnet, padded_bert])
def test_shrink_renews_its_graph_after_each_cut(workload, capsys):
    model, train = workload()
    settings = {"shrink.stages": 2, "shrink.cutting_share": 0.5, "shrink.distill_on": "all"}
    options = {"budget": "50%", "epochs": 2}
    with taped_graphs() as graphs:
        expected, actual = (
            cafenet.shrink(model, train, train, **options, settings=settings | each).model
            for each in ({"capture": False, "precision": "fp32"}, {"precision": "fp32"})
        )
    assert REFUSAL not in capsys.readouterr().err
    assert graphs.recordings >= 2
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("sandwich", [False, True])
def test_run_gives_with_masks_in_graphs_what_it_gives_with_slices(stripes, sandwich, capsys):
    settings = {"precision": "fp32", "search.stages": 1, "supernet.epochs": 3}
    settings |= {"retrain.epochs": 1, "retrain.uniform": False, "supernet.sandwich": sandwich}
    options = {"model": lambda: chain(3, 32, 32), "data": stripes, "settings": settings}
    cafenet.run(TINY, out="sliced", **options)
    with taped_graphs() as graphs:
        cafenet.run(TINY, out="masked", **options)
    assert REFUSAL not in capsys.readouterr().err
    assert graphs.recordings >= 3, "of the supernet, the scores and the retraining"
    for log, key in ((METRICS, "loss"), (CANDIDATES, "score")):
        masked, sliced = (
            [line[key] for line in RunFolder(Path(out)).lines(log)] for out in ("masked", "sliced")
        )
        assert masked == pytest.approx(sliced, rel=1e-3)


def test_masks_serve_only_where_they_give_what_slices_give(monkeypatch):
    images, labels = torch.randn(8, 3, 4, 4), torch.arange(8) % 3
    model, task = chain(3, 32, 32), image_task(images, labels)
    net = cafenet.Supernet(model, images)
    model[0][1] = nn.GroupNorm(1, 32)
    assert can_be_masked(net, task)
    assert not can_be_masked(cafenet.Supernet(model, images), task)
    monkeypatch.setattr("supernet.layout.Masker.masked", lambda *arguments: nullcontext())
    assert not can_be_masked(net, task)
