"""The last phase: retrain a subnet beside its baselines, and add it to the run's result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from cafenet.engine.latency import Profile
from cafenet.methods.budgets import summary_of
from cafenet.methods.results import timed_comparison, with_shapes, write_result
from cafenet.methods.widths.retraining import Retrainer
from cafenet.methods.widths.subnets import Subnet
from cafenet.recipes.schema import Target
from cafenet.runs.card import ModelCard
from cafenet.runs.folder import RunFolder
from cafenet.seeding import seeded
from cafenet.zoo.network_files import narrowed_card
from flops.budget import format_costs, format_count
from flops.constraints import Constraints
from supernet.dimensions import Widths
from supernet.tensors import Inputs, copied


@dataclass(frozen=True)
class Comparison:
    retrainer: Retrainer
    inherited: Callable[[Widths, bool], nn.Module] | None
    """From widths, and whether they are the stages' winner, to a network with trained weights."""
    example: Inputs
    target: Target
    card: dict[str, Any]

    def add(
        self, subnet: Subnet, constraints: Constraints, profile: Profile | None
    ) -> dict[str, Any]:
        """A run's first result stays its own. What is retrained after it goes under `others`."""
        writer, say = self.retrainer.writer, self.retrainer.runtime.progress.say
        result = writer.read(RunFolder.result) or {}
        files = self._file_names(
            subnet.name, is_first=result.get("name", subnet.name) == subnet.name
        )
        if result and subnet.name in (result["name"], *result["others"]):
            say(f"The network {subnet.name} is already retrained.")
            if not all(map(writer.has_network, files.values())):
                self._compared(subnet, constraints, profile, files)  # From the checkpoints.
            return result
        compared = self._compared(subnet, constraints, profile, files)
        if result:
            result["others"][subnet.name] = compared
            say(f"The first result is kept. To pick this one, give --network {subnet.name}.")
        else:
            facts = {key: self.card[key] for key in ("format", "input", "classes", "model")}
            result = facts | compared | {"others": {}}
        return write_result(writer, result)

    def _file_names(self, name: str, is_first: bool) -> dict[str, str]:
        """Of each role that is trained."""
        names = {"searched": name, "uniform": f"{name}-uniform"}
        names = {role: role for role in names} if is_first else names
        if not self.retrainer.settings.uniform:
            del names["uniform"]
        return names | ({"base": "base"} if self.retrainer.settings.base else {})

    def _compared(
        self,
        subnet: Subnet,
        constraints: Constraints,
        profile: Profile | None,
        files: dict[str, str],
    ) -> dict[str, Any]:
        retrainer, net, say = (
            self.retrainer,
            self.retrainer.net,
            self.retrainer.runtime.progress.say,
        )
        candidate, limits = net.space().ordered(subnet.widths), constraints.limits
        if (load := constraints.load(candidate)) > 1 and subnet.origin == "file":
            say(f"Warning: these widths take {load:.1%} of the budget of {format_costs(limits)}.")
        uniform = net.space().uniform_baseline(constraints, load)
        roles = {"searched": subnet.widths, "uniform": uniform, "base": net.uniform(1.0)}
        networks, summaries = {"base": retrainer.original}, {"base": summary_of(net, roles["base"])}
        summaries["base"] |= {} if "base" in files else self._scores_as_given()
        for role, file in files.items():
            widths = roles[role]
            say(f"Retraining the {role} network, {format_count(net.flops(widths))} FLOPs.")
            is_winner = subnet.origin == "stages" and widths == subnet.widths
            start = partial(self.inherited, widths, is_winner) if self.inherited else None
            trained = retrainer.retrain(widths, start)
            networks[role], summaries[role] = trained.network, trained.summary
            card = narrowed_card(ModelCard(**self.card), net, widths, self.example)
            retrainer.writer.save_network(file, trained.network, card, [self.example])
        examples = {role: net.resolution.inputs(self.example, roles[role]) for role in networks}
        timing = partial(timed_comparison, networks, examples, self.target, profile)
        timed = retrainer.runtime.ranks.from_leader(
            lambda: timing(constraints.costs(candidate), limits)
        )
        described = {"name": subnet.name, "widths_from": subnet.origin, "uniform": None}
        return described | with_shapes(summaries, net, self.example) | timed

    def _scores_as_given(self) -> dict[str, float]:
        """Of the original, if all its layers come trained."""
        retrainer = self.retrainer
        if not retrainer.tasks.recipe.weights or retrainer.has_new_classifier:
            return {}
        original = retrainer.runtime.hardware.place(copied(retrainer.original))
        with seeded(retrainer.seed):
            return retrainer.tasks.test_scores(original.eval())
