"""Train one set of widths as an ordinary model. Only here is the test set used."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import nn

from cafenet.data.sources import digest
from cafenet.pipeline.job import Job
from cafenet.pipeline.searching import scorer_of
from cafenet.pipeline.spaces import in_order, named
from cafenet.pipeline.stages import first_supernet, search_widths
from cafenet.seeding import derive_seed, seeded
from cafenet.training.hardware import Hardware
from cafenet.training.objective import Measure, accuracy, guarded, mean_over
from cafenet.training.steps import DistillingStep, PlainStep, Step
from cafenet.zoo.resetting import reset_parameters
from supernet.network import Supernet, Widths


@dataclass(frozen=True)
class Retrained:
    network: nn.Module
    """Of the first seed: on the CPU, in eval mode."""
    summary: dict[str, Any]


class Retrainer:
    """Gives all networks the same recipe, and the same batches for the same seed."""

    def __init__(self, job: Job) -> None:
        self._job, self._settings = job, job.setup.recipe.retrain
        self._warned = False

    def retrain(self, widths: Widths, is_winner: bool = False) -> Retrained:
        setup, trainer = self._job.setup, self._job.trainer
        widths = named(setup.net, in_order(setup.net, widths))
        networks, phases, results = [], [], []
        for repeat in range(self._settings.seeds):
            # Named by its widths, so that equal networks are trained once.
            phases.append(f"retrain-{digest(widths)[:8]}-{repeat + 1}")
            seed = derive_seed(setup.recipe.seed, "retrain", repeat)
            network = (
                self._inherited(widths, is_winner)
                if self._settings.inherit
                else self._fresh(widths, seed)
            )
            step = self._step(trainer.hardware.place(network))
            trainer.train(phases[-1], network, step, setup.data.train, self._settings, seed)
            trainer.settle_statistics(network, setup.data.train, self._settings)
            results.append(self.test(network))
            networks.append(
                Hardware(torch.device("cpu"), False, torch.contiguous_format).place(network)
            )
        summary = {
            "widths": widths,
            "flops": setup.net.flops(widths),
            "params": setup.net.params(widths),
            **results[0],
            "seeds": [
                {"phase": phase, **result} for phase, result in zip(phases, results, strict=True)
            ],
        }
        return Retrained(networks[0], summary)

    def _fresh(self, widths: Widths, seed: int) -> nn.Module:
        # From the untrained supernet, so that a parameter which is not reset has learnt nothing.
        network = self._job.setup.net.extract(widths)
        with seeded(seed):
            missed = reset_parameters(network)
        if missed and not self._warned:
            self._warned = True
            self._job.trainer.progress.say(
                f"No reset_parameters reaches {', '.join(missed)}, so these keep their values."
            )
        return network

    def _inherited(self, widths: Widths, is_winner: bool) -> nn.Module:
        job = self._job
        if is_winner:
            searched = search_widths(job)
            return searched.net.extract(widths, searched.winners[-1]["pattern"])
        scorer = scorer_of(job, self._first_supernet, job.setup.recipe.search)
        best = scorer.score(widths, scorer.batch_count, screening=False)
        return self._first_supernet.extract(widths, best.pattern)

    @cached_property
    def _first_supernet(self) -> Supernet:
        return first_supernet(self._job)

    @cached_property
    def _teacher(self) -> nn.Module:
        """The original; or, where its classifier is new, the original fine-tuned by the recipe."""
        setup, trainer = self._job.setup, self._job.trainer
        teacher = trainer.hardware.place(copy.deepcopy(setup.model))
        if setup.has_new_classifier:
            step = PlainStep(teacher, setup.objective.loss(self._settings.label_smoothing))
            seed = derive_seed(setup.recipe.seed, "teacher")
            trainer.train("retrain-teacher", teacher, step, setup.data.train, self._settings, seed)
            trainer.settle_statistics(teacher, setup.data.train, self._settings)
        teacher.eval()
        return teacher

    def _step(self, network: nn.Module) -> Step:
        settings = self._settings
        loss = self._job.setup.objective.loss(settings.label_smoothing)
        if settings.compile:
            # Else each further network would count as a recompilation of the first.
            torch.compiler.reset()
            network = cast(nn.Module, torch.compile(network, dynamic=False))
        if settings.distill:
            return DistillingStep(
                network, loss, self._teacher, settings.distill, settings.temperature
            )
        return PlainStep(network, loss)

    def test(self, network: nn.Module) -> dict[str, float]:
        """In fp32, as the user will run it."""
        setup, batcher = self._job.setup, self._job.trainer.batcher
        measures: dict[str, Measure | None] = {
            "test_accuracy": accuracy if setup.classifies else None,
            "test_metric": setup.objective.own_metric,
            "test_loss": setup.objective.own_loss,
        }
        network.eval()
        size = setup.recipe.search.batch_size
        return {
            key: round(
                mean_over(network, batcher.plain(setup.data.test, size), guarded(measure)), 4
            )
            for key, measure in measures.items()
            if measure
        }
