"""The last phase of `run`: train a subnet beside its baselines. Only here is the test set used."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import torch
from torch import nn

from cafenet.engine.hardware import to_contiguous
from cafenet.engine.latency import Profile
from cafenet.engine.trainer import Trainer
from cafenet.engine.writer import RunWriter
from cafenet.hashing import digest
from cafenet.methods.context import Context
from cafenet.methods.distillation import Teacher
from cafenet.methods.results import Network, add_result, compare, latencies, save_network
from cafenet.methods.safeguards import has_improved
from cafenet.methods.subnets import Subnet
from cafenet.runs.folder import network_name
from cafenet.runs.result import ResultFile, Scores, read_result
from cafenet.seeding import derive_seed, seeded
from cafenet.tasks.dry_run import working_copy
from cafenet.zoo.resetting import reset_parameters
from flops.budget import format_costs, format_count
from flops.constraints import Constraints
from supernet.dimensions import Widths
from supernet.tensors import copied


@dataclass
class Retrainer:
    """Gives all networks the same recipe, and the same batches for the same seed."""

    context: Context
    writer: RunWriter
    inherited: Callable[[Widths, bool], nn.Module]
    """From widths, and whether they are the stages' winner, to a network with trained weights."""
    _has_warned: bool = False

    def add(self, subnet: Subnet, constraints: Constraints, profile: Profile | None) -> ResultFile:
        context, say = self.context, self.context.runtime.progress.say
        result = self.writer.read(read_result)
        files = self._file_names(subnet.name if result and result.name != subnet.name else None)
        if result and subnet.name in (result.name, *result.others):
            say(f"The network {subnet.name} is already retrained.")
            if not all(map(self.writer.has_network, files.values())):
                self._networks(subnet, constraints, files)  # From the checkpoints.
            return result
        networks = self._networks(subnet, constraints, files)
        times = latencies(context, networks, profile)
        timed = {role: (network, times[role]) for role, network in networks.items()}
        comparison = compare(context, timed, constraints, profile)
        if result:
            say(f"The first result is kept. To pick this one, give --network {subnet.name}.")
        return add_result(context, comparison.changed(name=subnet.name, widths_from=subnet.origin))

    def fresh(self, widths: Widths, seed: int) -> nn.Module:
        """From the untrained supernet, so that what is not reset has learnt nothing."""
        network = self.context.net.extract(widths)
        with seeded(seed):
            missed = reset_parameters(network, self.context.sources.new_model())
        if missed and not self._has_warned:
            self._has_warned = True
            self.context.runtime.progress.say(
                f"No reset_parameters reaches {', '.join(missed)}, so these keep their values."
            )
        return network

    def _file_names(self, comparison: str | None) -> dict[str, str]:
        """Of each role that is trained."""
        settings = self.context.recipe.retrain
        is_trained = {"searched": True, "uniform": settings.uniform, "base": settings.base}
        return {role: network_name(role, comparison) for role in is_trained if is_trained[role]}

    def _networks(
        self, subnet: Subnet, constraints: Constraints, files: dict[str, str]
    ) -> dict[str, Network]:
        context, net, say = self.context, self.context.net, self.context.runtime.progress.say
        load = constraints.load(net.space().ordered(subnet.widths))
        if load > 1 and subnet.origin == "file":
            limits = format_costs(constraints.limits)
            warnings.warn(f"These widths take {load:.1%} of the budget of {limits}.", stacklevel=2)
        uniform = net.space().uniform_baseline(constraints, load)
        roles = {"searched": subnet.widths, "uniform": uniform, "base": net.uniform(1.0)}
        is_scored = context.recipe.weights and "base" not in files
        scores = [self._test_scores(self._original)] if is_scored else []
        networks = {"base": Network(context.sources.model, roles["base"], scores)}
        for role, file in files.items():
            widths = roles[role]
            say(f"Retraining the {role} network, {format_count(net.flops(widths))} FLOPs.")
            is_winner = subnet.origin == "stages" and widths == subnet.widths
            networks[role] = self._retrained(widths, is_winner)
            save_network(context, file, networks[role])
        return networks

    def _retrained(self, widths: dict[str, int], is_winner: bool) -> Network:
        recipe, models, scores = self.context.recipe, [], []
        for repeat in range(recipe.retrain.seeds):
            # Named by its widths, so that equal networks are trained once.
            phase = f"retrain-{digest(widths)[:8]}-{repeat + 1}"
            seed, inherits = derive_seed(recipe.seed, "retrain", repeat), recipe.retrain.inherit
            model = self.inherited(widths, is_winner) if inherits else self.fresh(widths, seed)
            model = self._trained(phase, model, widths, seed)
            with self.context.net.resolution.fed(model, widths):
                scores.append(self._test_scores(model).changed(phase=phase))
            models.append(to_contiguous(model))
        return Network(models[0], widths, scores)

    def _trained(self, name: str, model: nn.Module, widths: Widths, seed: int) -> nn.Module:
        """Inherited weights are kept as they were if the training has made them worse."""
        context, fed = self.context, self.context.net.resolution.fed
        start = copied(model) if context.recipe.retrain.inherit else None
        with fed(model, widths):
            self._train(name, model, seed)
        if start is None:
            return model
        start = context.runtime.hardware.place(start)
        with fed(model, widths), fed(start, widths):
            if context.runtime.ranks.from_leader(partial(has_improved, context.task, start, model)):
                return model
        warnings.warn(
            "Retraining made a network worse, so it keeps what it inherited.", stacklevel=2
        )
        return start

    def _train(self, name: str, model: nn.Module, seed: int) -> None:
        context, settings = self.context, self.context.recipe.retrain
        task = context.phases.for_training(context.task, settings, seed, holds_out=False)
        trainer = Trainer(name, model, task, settings, seed, context.runtime, self.writer)
        student = model
        if settings.compile:
            # Else each further network would count as a recompilation of the first.
            torch.compiler.reset()
            student = cast(nn.Module, torch.compile(model, dynamic=False))
        trainer.train(Teacher(self._original, task, settings).step(student))
        trainer.recalibrate_batch_norm(model)

    def _test_scores(self, model: nn.Module) -> Scores:
        """In fp32, as the user will run it."""
        task, own = self.context.task, self.context.sources.own
        scores = {"test_accuracy" if task.is_accuracy else "test_metric": task.evaluate(model)}
        if task.has_own_metric and (plain := task.with_default_metric()).is_accuracy:
            scores["test_accuracy"] = plain.evaluate(model)
        if own.loss or own.batch_loss:
            with seeded(0):
                scores["test_loss"] = task.loss_on(task.eval_mode(model), task.val)
        model.eval()
        return Scores.model_validate({key: _rounded(value) for key, value in scores.items()})

    @cached_property
    def _original(self) -> nn.Module:
        hardware = self.context.runtime.hardware
        return hardware.place(working_copy(self.context.sources.model, hardware.device))


def _rounded(score: float) -> float:
    """A small one, such as a squared error, keeps four digits."""
    return round(score, 4) if abs(score) >= 0.1 else float(f"{score:.4g}")
