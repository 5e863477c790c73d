"""Search NASNet's cells by training a small child network of each."""

from cafenet.methods.replay import Record
from cafenet.methods.trials import Trials
from cafenet.runs.folder import CELLS, RunFolder
from cafenet.seeding import derive_seed
from cafenet.zoo.cells import DECISIONS, Cells
from search.space import Candidate, Space
from search.strategies import STRATEGIES, cost_weighted
from search.strategy import run_search

DEFAULTS = {
    "model": "nasnet@n=2,p=192",
    "search.strategy": "controller",
    "search.population": 20,
    "search.metric": "accuracy",
}


def cell_space() -> Space:
    return Space([range(count) for count in DECISIONS], limits={}, tolerance=0, ordered=False)


def search_cells(trials: Trials) -> Record:
    """The best child. With `search.flops_exponent`, the target is the FLOPs of the model given."""
    recipe, settings = trials.recipe, trials.recipe.search
    target = trials.writer.read(RunFolder.manifest)["base"]["flops"]
    strategy = STRATEGIES[settings.strategy](
        cell_space(), settings.population, derive_seed(recipe.seed, "cells")
    )

    def children(candidates: list[Candidate]) -> list[Record]:
        return trials.judge(
            [f"{recipe.model}@cells={Cells.of(each).code()}" for each in candidates], advance
        )

    def objectives(candidates: list[Candidate]) -> list[float]:
        return [
            cost_weighted(child["score"], child["flops"], target, settings.flops_exponent)
            for child in children(candidates)
        ]

    with trials.progress.task(
        "Training children", settings.population * settings.generations
    ) as advance:
        scores = run_search(strategy, objectives, settings.generations)
        best = max(scores, key=scores.__getitem__)
        (child,) = children([best])
    if trials.writer.has(CELLS):
        trials.progress.say(f"{CELLS} is kept as it is. Delete it to get the best child's again.")
    else:
        trials.writer.write_json(CELLS, Cells.of(best).as_json())
    return child
