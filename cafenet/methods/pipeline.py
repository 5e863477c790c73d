"""`run`: the phases of the paper's pipeline. Finished work is read back, not redone."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path, PurePath

from torch import nn

from cafenet.engine.latency import Profile, find_profile, read_profile
from cafenet.engine.writer import RunWriter
from cafenet.errors import InputError
from cafenet.hashing import digest
from cafenet.methods.budgets import cost_models, resolve_budget, timing_log
from cafenet.methods.context import Context, open_context
from cafenet.methods.further_search import FurtherSearch
from cafenet.methods.loop import Record, descend, narrowed
from cafenet.methods.request import Request
from cafenet.methods.retraining import Retrainer
from cafenet.methods.scoring import Scorer, finite_or_worst
from cafenet.methods.subnets import Subnet, chosen_subnets
from cafenet.methods.supernet_training import SupernetTraining, bin_costs
from cafenet.methods.trials import trial_score
from cafenet.methods.width_search import Search, WidthSearch
from cafenet.recipes.reading import Flat
from cafenet.recipes.schema import SearchSettings
from cafenet.runs.folder import PROFILE, WIDTHS, RunFolder
from cafenet.runs.result import ResultFile
from cafenet.seeding import derive_seed
from flops.budget import format_costs
from flops.constraints import Constraints
from search.stages import Stage
from supernet.dimensions import Widths
from supernet.network import Supernet


class Pipeline:
    """The context's supernet stays untrained. Each phase works on a copy."""

    def __init__(self, context: Context, writer: RunWriter) -> None:
        self.context, self.writer, self.plan = context, writer, SupernetTraining(context)
        self._retrainer = Retrainer(context, writer, self._inherited)
        self.method = self._method(context.recipe.search, context.constraints, context.profile)

    def run(self) -> ResultFile:
        first = (self.writer.read(RunFolder.result) or {}).get("name", "winner")
        if first != "winner":
            raise InputError(
                f"The first result of {self.writer.path} is {first}, and not this budget's winner. "
                "`cafenet search` and `cafenet retrain` add that as the network `winner`."
            )
        self.search_stages()
        return self.retrain(self.subnets("winner"))

    def first_supernet(self, method: WidthSearch | None = None) -> Supernet:
        """Trained, and measured by the `method`."""
        net, stage = copy.deepcopy(self.context.net), self.plan.stages[0]
        self.plan.train(net, stage)
        if method:
            method.measure(net, stage)
        return net

    def search_stages(self) -> Record:
        """The last stage's winner."""
        records = self.writer.read(RunFolder.stages)
        if len(records) < len(self.plan.stages):
            records = self._descended[1]
        if not self.writer.has(WIDTHS):
            self.writer.write_json(WIDTHS, records[-1]["widths"])
        return records[-1]

    def search_further(self, settings: Flat, is_front: bool) -> dict[str, Record]:
        """Search the first supernet again. A front reaches up to its budget, or to the widest."""
        context, given = self.context, self._read_profile(settings.get("latency.profile"))
        further = FurtherSearch(context.recipe, settings, is_front, given, self.writer)
        if further.networks:
            return further.finish(further.networks)
        recipe, net, progress = further.recipe, context.net, context.runtime.progress
        stored, budget = self.writer.path / further.home / PROFILE, recipe.budgets[0]
        profile = None if any(key.startswith("latency.") for key in settings) else context.profile
        profile = profile or context.runtime.ranks.from_leader(
            lambda: find_profile(stored, budget, recipe.latency, net, context.example, progress)
        )
        constraints = resolve_budget(net, budget, recipe, profile)
        if "budget" not in settings:
            widest = context.space.reach(constraints)[1]
            constraints = constraints.within({name: widest[name] for name in constraints.limits})
        further.begin(constraints.limits, profile)
        # The patterns keep the bins that they were trained with; only the grid of widths is finer.
        costs = bin_costs(constraints, recipe.search)
        space = context.space.binned(recipe.search.last_bin_size, costs)
        method = self._method(recipe.search, constraints, profile, further.home)
        search = Search(method, self.first_supernet(method), space, Stage(1, constraints.limits, 1))
        progress.say(f"This search has its own budget: {format_costs(constraints.limits)}.")
        title = f"Searching {further.name}"
        if not is_front:
            winner = search.winner(title, [net.uniform(1.0)], is_final=True)
            return further.finish({further.name: winner | {"budget": constraints.limits}})
        cost = next(each for each in ("latency", "flops", "params") if each in constraints.limits)
        return further.finish(
            {
                f"{further.name}-{number}": point | {"budget": {cost: point[cost]}}
                for number, point in enumerate(search.front(title, cost), start=1)
            }
        )

    def subnets(self, network: str | None, widths: Widths | Path | None = None) -> list[Subnet]:
        space = self.context.space
        return self.writer.read(lambda folder: chosen_subnets(folder, space, network, widths))

    def retrain(self, subnets: list[Subnet]) -> ResultFile:
        context = self.context
        for subnet in subnets:
            profile = self._read_profile(subnet.profile) if subnet.limits else context.profile
            limits = subnet.limits or context.constraints.limits
            constraints = Constraints(cost_models(context.net, profile), limits)
            result = self._retrainer.add(subnet, constraints, profile)
        return result

    def scorer(self, net: Supernet, settings: SearchSettings) -> Scorer:
        context, held_out = self.context, self.context.phases.held_out(settings.batch_size)
        min_ratio, may_mask = context.space.min_ratio, context.recipe.supernet.step != "sliced"
        return Scorer(net, self.plan.task, held_out, settings, context.runtime, min_ratio, may_mask)

    @cached_property
    def _descended(self) -> tuple[Supernet, list[Record]]:
        return descend(self.context.net, self.method, self.plan, self.writer)

    def _method(
        self,
        settings: SearchSettings,
        constraints: Constraints,
        profile: Profile | None,
        home: PurePath = PurePath(),  # noqa: B008
    ) -> WidthSearch:
        context, timing = self.context, None
        if "latency" in constraints.limits:
            ranks = context.runtime.ranks
            timing = timing_log(context.net, context.example, profile, ranks, self.writer, home)
        pruning = self.plan.pruning(constraints, timing) if context.recipe.supernet.whole else None
        trial = partial(self._trial, settings)
        return WidthSearch(
            context, settings, constraints, self.scorer, trial, timing, pruning, home
        )

    def _inherited(self, widths: Widths, is_winner: bool) -> nn.Module:
        """With the weights of the supernet that scored them, in their best pattern."""
        if is_winner:
            return self._descended[0].extract(widths)
        net, settings, pattern = self.first_supernet(self.method), self.method.settings, 0
        if settings.rank_by != "importance":
            scorer = self.scorer(net, settings)
            pattern = scorer.score(widths, scorer.batch_count, screening=False).pattern
        narrow, cut = narrowed(net, {"widths": widths, "pattern": pattern})
        self.method.repair(net, narrow, cut)
        return narrow.extract(widths)

    def _trial(self, settings: SearchSettings, widths: Widths) -> float:
        """All finalists get the same seed, and so the same batches."""
        context, seed = self.context, derive_seed(self.context.recipe.seed, "finalist")
        model, name = self._retrainer.fresh(widths, seed), f"search-{digest(dict(widths))[:8]}"
        recipe = context.recipe.model_copy(update={"search": settings})
        with context.net.resolution.fed(model, widths):
            score = trial_score(
                name,
                model,
                context.task,
                context.phases,
                recipe,
                seed,
                context.runtime,
                self.writer,
            )
        return finite_or_worst(score)

    def _read_profile(self, path: str | Path | None) -> Profile | None:
        if not path:
            return None
        read = partial(read_profile, Path(path), self.context.net, self.context.example)
        return self.context.runtime.ranks.from_leader(read)


@contextmanager
def open_pipeline(
    request: Request, folder: RunFolder, quiet: bool = False, must_exist: bool = False
) -> Iterator[Pipeline]:
    with open_context(request, folder, quiet, must_exist) as context:
        assert context.writer
        yield Pipeline(context, context.writer)
