"""Train one set of widths as an ordinary model. Only here is the test set used."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import nn

from cafenet.engine.hardware import Runtime, to_contiguous
from cafenet.engine.steps import DistillingStep, PlainStep, Step
from cafenet.engine.trainer import Trainer
from cafenet.engine.writer import RunWriter
from cafenet.hashing import digest
from cafenet.methods.budgets import summary_of
from cafenet.recipes.schema import RetrainSettings
from cafenet.seeding import derive_seed, seeded
from cafenet.tasks.images.task import ImageTasks
from cafenet.tasks.task import Task
from cafenet.zoo.resetting import reset_parameters
from supernet.network import Supernet
from supernet.tensors import copied


@dataclass(frozen=True)
class Retrained:
    network: nn.Module
    """Of the first seed: on the CPU, in eval mode."""
    summary: dict[str, Any]


@dataclass
class Retrainer:
    """Gives all networks the same recipe, and the same batches for the same seed."""

    net: Supernet
    """Untrained, so that a parameter which is not reset has learnt nothing."""
    original: nn.Module
    has_new_classifier: bool
    new_model: Callable[[], nn.Module | None]
    tasks: ImageTasks
    settings: RetrainSettings
    seed: int
    runtime: Runtime
    writer: RunWriter
    _has_warned: bool = False

    def retrain(
        self, widths: dict[str, int], inherited: Callable[[], nn.Module] | None = None
    ) -> Retrained:
        """`widths` are in the groups' order. Without `inherited`, the weights are new."""
        networks, results = [], []
        for repeat in range(self.settings.seeds):
            # Named by its widths, so that equal networks are trained once.
            phase = f"retrain-{digest(widths)[:8]}-{repeat + 1}"
            seed = derive_seed(self.seed, "retrain", repeat)
            network = inherited() if inherited else self._fresh(widths, seed)
            with self.net.resolution.fed(network, widths):
                self._train(phase, network, seed, self._step)
                results.append((phase, self.tasks.test_scores(network)))
            networks.append(to_contiguous(network))
        seeds = [{"phase": phase, **scores} for phase, scores in results]
        return Retrained(
            networks[0], summary_of(self.net, widths) | results[0][1] | {"seeds": seeds}
        )

    def _train(self, name: str, network: nn.Module, seed: int, step: Callable[..., Step]) -> None:
        task = self.tasks.for_test(self.settings)
        trainer = Trainer(name, network, task, self.settings, seed, self.runtime, self.writer)
        trainer.train(step(network, task))
        trainer.recalibrate_batch_norm(network)
        network.eval()

    def _fresh(self, widths: dict[str, int], seed: int) -> nn.Module:
        network = self.net.extract(widths)
        with seeded(seed):
            missed = reset_parameters(network, self.new_model())
        if missed and not self._has_warned:
            self._has_warned = True
            self.runtime.progress.say(
                f"No reset_parameters reaches {', '.join(missed)}, so these keep their values."
            )
        return network

    @cached_property
    def _teacher(self) -> nn.Module:
        """The original; or, where its classifier is new, the original fine-tuned by the recipe."""
        teacher = self.runtime.hardware.place(copied(self.original))
        if self.has_new_classifier:
            self._train("retrain-teacher", teacher, derive_seed(self.seed, "teacher"), PlainStep)
        teacher.eval()
        return teacher

    def _step(self, network: nn.Module, task: Task) -> Step:
        settings = self.settings
        if settings.compile:
            # Else each further network would count as a recompilation of the first.
            torch.compiler.reset()
            network = cast(nn.Module, torch.compile(network, dynamic=False))
        if settings.distill:
            return DistillingStep(
                network, task, self._teacher, settings.distill, settings.temperature
            )
        return PlainStep(network, task)
