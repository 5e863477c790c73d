"""The phases of the paper's pipeline. Finished work is read back, not redone."""

import copy
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from torch import nn

from cafenet.engine.latency import Profile, Stopwatch, find_profile, read_profile
from cafenet.errors import InputError
from cafenet.hashing import digest
from cafenet.methods.budgets import cost_models, resolve_budget
from cafenet.methods.plans import run_plan
from cafenet.methods.stage_loop import Choice, descend
from cafenet.methods.trials import trial_score
from cafenet.methods.widths.comparison import Comparison
from cafenet.methods.widths.further_searches import FurtherSearch
from cafenet.methods.widths.logs import ScoreLog, timing_log
from cafenet.methods.widths.retraining import Retrainer
from cafenet.methods.widths.scoring import Scorer, finite_or_worst
from cafenet.methods.widths.searching import Search, SearchResult, Timing
from cafenet.methods.widths.subnets import chosen_subnets
from cafenet.methods.widths.supernet_training import SupernetTraining, bin_costs, plan_stages
from cafenet.recipes.reading import Flat
from cafenet.recipes.schema import SearchSettings
from cafenet.runs import FORMAT
from cafenet.runs.folder import PROFILE, STAGES, WIDTHS, RunFolder
from cafenet.seeding import derive_seed, seeded
from cafenet.zoo.resetting import reset_parameters
from flops.budget import format_costs
from flops.constraints import Constraints
from search.stages import Stage
from supernet.dimensions import Widths
from supernet.network import Supernet
from supernet.space import SearchSpace
from supernet.tensors import Inputs


class Pipeline:
    """`net` stays untrained. Each phase works on a copy."""

    def __init__(
        self,
        net: Supernet,
        example: Inputs,
        profile: Profile | None,
        training: SupernetTraining,
        retrainer: Retrainer,
    ) -> None:
        self.net, self.example, self.profile = net, example, profile
        self.training, self.retrainer = training, retrainer
        self.recipe = training.recipe
        self.tasks = training.tasks
        self.constraints = training.constraints
        self.runtime, self.writer = training.runtime, training.writer
        self.stages = plan_stages(self.space, self.constraints, self.recipe.search)

    @property
    def space(self) -> SearchSpace:
        return self.net.space(self.recipe.space.min_ratio)

    def run(self) -> dict[str, Any]:
        first = (self.writer.read(RunFolder.result) or {}).get("name", "winner")
        if first != "winner":
            raise InputError(
                f"The first result of {self.writer.path} is {first}, and not this budget's winner. "
                "`cafenet search` and `cafenet retrain` add that as the network `winner`."
            )
        done, images = len(self.writer.read(RunFolder.stages)), len(self.tasks.data.train)
        plan = run_plan(self.recipe, images, len(self.tasks.search_splits[1]), done)
        self.runtime.progress.expect(plan)
        if done < len(self.stages):
            self.search_stages()
        return self.retrain("winner")

    def first_supernet(self) -> Supernet:
        net = copy.deepcopy(self.net)
        self.training.train(net, self.stages[0])
        return net

    def search_stages(self) -> tuple[SearchResult, Supernet]:
        """The last stage's winner, and a supernet in which that is pattern 0."""
        winners: list[SearchResult] = self.writer.read(RunFolder.stages)
        judge = self.training.judge

        def search(net: Supernet, stage: Stage) -> Choice:
            if stage.number > len(winners):
                winners.append(self._stage_winner(net, stage, winners[-1:]))
                if stage is self.stages[-1]:
                    self.writer.write_json(WIDTHS, winners[-1]["widths"])
                self.writer.write_json(STAGES, {"format": FORMAT, "stages": winners})
            winner = winners[stage.number - 1]
            # A uniform finalist may be wider than what earlier stages left. It inherits nothing.
            widths = {name: min(each, net.widest[name]) for name, each in winner["widths"].items()}
            # What is cut by importance is refitted, and so is not taken back.
            return Choice(widths, winner["pattern"], 0 if judge else net.offset + 1)

        refit = judge.refit if judge else None
        net = descend(copy.deepcopy(self.net), self.stages, self.training, search, refit)
        return winners[-1], net

    def search_further(self, settings: Flat, is_front: bool) -> dict[str, SearchResult]:
        """Search the first supernet again. A front reaches up to its budget, or to the widest."""
        given = self._read_profile(settings.get("latency.profile"))
        further = FurtherSearch(self.recipe, settings, is_front, given, self.writer)
        if further.networks:
            return further.finish(further.networks)
        recipe = further.recipe
        say = self.runtime.progress.say
        stored = self.writer.path / further.home / PROFILE
        profile = None if any(key.startswith("latency.") for key in settings) else self.profile
        profile = profile or self.runtime.ranks.from_leader(
            lambda: find_profile(
                stored, recipe.budget, recipe.latency, self.net, self.example, self.runtime.progress
            )
        )
        constraints = resolve_budget(
            self.net, recipe.budget, self.space.min_ratio, profile, recipe.model
        )
        if "budget" not in settings:
            widest = self.space.reach(constraints)[1]
            constraints = constraints.within({name: widest[name] for name in constraints.limits})
        further.begin(constraints.limits, profile)
        # The patterns keep the bins that they were trained with; only the grid of widths is finer.
        space = self.space.binned(
            recipe.search.last_bin_size, bin_costs(constraints, recipe.search)
        )
        search = self.search(self.first_supernet(), space, constraints, recipe.search, further.home)
        say(f"This search has its own budget: {format_costs(constraints.limits)}.")
        if is_front:
            quantity = next(
                each for each in ("latency", "flops", "params") if each in constraints.limits
            )
            points = enumerate(search.front(f"Searching {further.name}", quantity), start=1)
            return further.finish(
                {
                    f"{further.name}-{number}": each | {"budget": {quantity: each[quantity]}}
                    for number, each in points
                }
            )
        timing = self._timing(constraints, profile, further.home)
        trial = partial(self._trial, recipe.search)
        winner = search.winner(
            f"Searching {further.name}", self.net.uniform(1.0), timing=timing, trial=trial
        )
        return further.finish({further.name: winner | {"budget": constraints.limits}})

    def retrain(
        self, network: str | None = None, widths: Widths | Path | None = None
    ) -> dict[str, Any]:
        """The network or the widths that are given; by default, each budget's winner."""
        card = {"format": FORMAT, "model": self.recipe.model, **self.tasks.card()}
        inherited = self.inherited if self.recipe.retrain.inherit else None
        comparison = Comparison(self.retrainer, inherited, self.example, self.recipe.latency, card)
        choose = partial(chosen_subnets, space=self.space, network=network, widths=widths)
        for subnet in self.writer.read(choose):
            profile = self._read_profile(subnet.profile) if subnet.limits else self.profile
            limits = subnet.limits or self.constraints.limits
            result = comparison.add(
                subnet, Constraints(cost_models(self.net, profile), limits), profile
            )
        return result

    def inherited(self, widths: Widths, is_winner: bool = False) -> nn.Module:
        """With the weights of the supernet that scored them, in their best pattern."""
        if is_winner:
            return self.search_stages()[1].extract(widths)
        net = self.first_supernet()
        pattern = 0
        if self.recipe.search.rank_by != "importance":
            scorer = self.scorer(net, self.recipe.search)
            pattern = scorer.score(widths, scorer.batch_count, screening=False).pattern
        if not (judge := self.training.judge):
            return net.extract(widths, pattern)
        narrow, cut = net.narrowed(net.width.atoms(widths, pattern), widths)
        judge.refit(net, narrow, cut)
        return narrow.extract(widths)

    def scorer(self, net: Supernet, settings: SearchSettings) -> Scorer:
        task = self.tasks.for_search(self.recipe.supernet, settings)
        return Scorer(net, task, settings, self.runtime.hardware, self.space.min_ratio)

    def search(
        self,
        net: Supernet,
        space: SearchSpace,
        constraints: Constraints,
        settings: SearchSettings,
        home: PurePath,
        stage: int = 1,
    ) -> Search:
        """Over the bins of `space`. It logs to `home`, a folder within the run."""
        seed, progress = self.recipe.seed, self.runtime.progress
        log = ScoreLog(self.scorer(net, settings), constraints, stage, seed, self.writer, home)
        judge = self.training.judge
        return Search(
            space,
            self.space,
            constraints,
            settings,
            derive_seed(seed, "search", stage),
            log,
            progress,
            self.runtime.ranks.from_leader(partial(judge.losses, space, {})) if judge else None,
        )

    def _stage_winner(self, net: Supernet, stage: Stage, last: list[SearchResult]) -> SearchResult:
        settings, constraints = self.recipe.search, self.constraints.within(stage.budget)
        search = self.search(
            net, net.space(self.space.min_ratio), constraints, settings, PurePath(), stage.number
        )
        starts = [self.net.uniform(1.0), *(each["widths"] for each in last)]
        is_final = stage is self.stages[-1]
        winner = search.winner(
            f"Searching stage {stage.number}",
            *starts,
            timing=self._timing(constraints, self.profile, PurePath()) if is_final else None,
            trial=partial(self._trial, settings) if is_final else None,
        )
        bins = {group.name: group.bin for group in net.groups}
        return {"budget": stage.budget, "bin_size": stage.bin_size, "bins": bins, **winner}

    def _timing(
        self, constraints: Constraints, profile: Profile | None, home: PurePath
    ) -> Timing | None:
        if not ("latency" in constraints.limits and profile and profile.is_of_this_machine()):
            return None
        stopwatch = partial(Stopwatch, self.net, self.example, profile.target)
        return timing_log(self.space, stopwatch, profile.base_ms, self.writer, home)

    def _trial(self, settings: SearchSettings, widths: Widths) -> float:
        """All finalists get the same seed, and so the same batches."""
        network, seed = self.net.extract(widths), derive_seed(self.recipe.seed, "finalist")
        with seeded(seed):
            reset_parameters(network, self.retrainer.new_model())
        name = f"search-{digest(dict(widths))[:8]}"
        task = self.tasks.for_search(self.recipe.trial, settings)
        with self.net.resolution.fed(network, widths):
            score = trial_score(name, network, task, seed, self.runtime, self.writer)
        return finite_or_worst(score)

    def _read_profile(self, path: str | Path | None) -> Profile | None:
        if not path:
            return None
        return self.runtime.ranks.from_leader(
            partial(read_profile, Path(path), self.net, self.example)
        )
