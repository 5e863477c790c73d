"""Two more ways to score widths. Neither trains a layer's first channels more than its last."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean

import numpy as np
import torch

from cafenet.engine.steps import PlainStep, Step
from cafenet.engine.trainer import Trainer
from cafenet.methods.widths.pipeline import Pipeline
from cafenet.methods.widths.supernet_training import width_sampler
from cafenet.tasks.batch import Batch
from cafenet.tasks.images.task import ImageTask
from cafenet.tasks.probing import probes_of
from supernet.dimensions import Widths
from supernet.network import Supernet
from supernet.pruning.saliency import estimate_saliency

Score = Callable[[Widths], float]

# With fewer than 8 for each pooled channel, the last layer seems to have no redundancy.
_IMPORTANCE_IMAGES = 8192


def from_both_ends(pipeline: Pipeline) -> Score:
    """Bilateral sharing with complementary widths (Su et al., BCNet, CVPR 2021).

    Each step trains drawn widths on the first channels, and the rest of each layer as a second
    network. A score is the mean of the first channels' and the last channels'.
    """
    net, search = copy.deepcopy(pipeline.net), pipeline.recipe.search
    task = pipeline.tasks.for_search(pipeline.recipe.supernet, search)
    draw = width_sampler(pipeline.space, pipeline.constraints, budget_share=0)

    def step(batch: Batch, rng: np.random.Generator) -> torch.Tensor:
        widths = draw(rng)
        first = task.forward(partial(net, widths=widths), batch).loss
        with from_the_end(net):
            last = task.forward(partial(net, widths=complement(net, widths)), batch).loss
        return (first + last) / 2

    _train(pipeline, net, task, step)
    scorer = pipeline.scorer(net, search)
    batches = min(search.screen_batches, scorer.batch_count)

    def score(widths: Widths) -> float:
        with from_the_end(net):
            last = scorer.score(widths, batches, screening=True)
        return fmean([scorer.score(widths, batches, screening=True).value, last.value])

    return score


def complement(net: Supernet, widths: Widths) -> Widths:
    """A whole layer leaves nothing, so it is its own complement."""
    return {name: whole - widths[name] or whole for name, whole in net.widest.items()}


@contextmanager
def from_the_end(net: Supernet) -> Iterator[None]:
    orders = net.width.layout.orders
    net.width.reorder([order[::-1].copy() for order in orders])
    try:
        yield
    finally:
        net.width.reorder(orders)


def by_importance(pipeline: Pipeline) -> Score:
    """Train only the widest network. Widths lose the importance that `shrink` would measure."""
    net = copy.deepcopy(pipeline.net)
    task = pipeline.tasks.for_search(pipeline.recipe.supernet, pipeline.recipe.search)
    _train(pipeline, net, task, PlainStep(net.model, task)).recalibrate_batch_norm(net.model)
    drawn = task.train.drawn(_IMPORTANCE_IMAGES)
    batches = list(task.batcher.plain(drawn, task.validation_batch_size))
    sizes = [len(labels) for _, labels in batches]
    probes = probes_of(task.forward, batches, sizes, of_outputs=False)
    with pipeline.runtime.hardware.bf16_matmul():
        losses = estimate_saliency(net.eval(), probes).losses(net.space(), {})
    lost = {
        group.name: dict(zip(group.legal_widths(), own, strict=True))
        for group, own in zip(net.groups, losses, strict=True)
    }
    return lambda widths: -sum(lost[name][width] for name, width in widths.items())


def _train(pipeline: Pipeline, net: Supernet, task: ImageTask, step: Step) -> Trainer:
    recipe = pipeline.recipe
    trainer = Trainer(
        "supernet-1", net, task, recipe.supernet, recipe.seed, pipeline.runtime, pipeline.writer
    )
    trainer.train(step)
    return trainer
