"""More searches on a run's first supernet: for another budget, or for the whole front."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from cafenet.data.sources import digest
from cafenet.errors import InputError
from cafenet.latency.profile import find_profile, read_profile
from cafenet.pipeline.goal import Goal, resolve_goal
from cafenet.pipeline.job import Job
from cafenet.pipeline.searching import Found, Search
from cafenet.pipeline.setup import Request, named_settings
from cafenet.pipeline.stages import first_supernet
from cafenet.recipes.reading import Flat, completed, stored_settings, validate
from cafenet.recipes.schema import Recipe
from cafenet.runs import FORMAT
from cafenet.runs.folder import FRONT, PROFILE, SEARCH, RunFolder, search_home
from flops.budget import format_costs, format_count, parse_budget

OWN_KEYS = ("budget", "search.", "latency.")
"""Settings that a further search takes for itself, and that leave the run's as they are."""

_KEYS_OF_STAGES = ("search.stages", "search.first_bin_size", "search.bin_schedule")


def search_further(job: Job, settings: Flat, is_front: bool) -> dict[str, Found]:
    """The networks found, by name. A front reaches up to its budget, or to the widest network."""
    settings = named_settings(Request(settings))
    if unused := [key for key in _KEYS_OF_STAGES if key in settings]:
        raise InputError(f"A further search has a single stage, so it takes no {unused[0]}.")
    # A new profile brings its own target, whatever the run's was.
    replaced = {"latency"} if "latency.profile" in settings else None
    recipe = validate(stored_settings(job.setup.recipe.model_dump(exclude=replaced)) | settings)
    if is_front and recipe.search.strategy == "greedy":
        raise InputError("Greedy slimming finds no front. Set another search.strategy.")
    identity = {
        "front": is_front,
        "budget": list(map(str, parse_budget(recipe.budget).values()))
        if "budget" in settings
        else None,
        "search": recipe.search.model_dump(),
        "latency": recipe.latency.model_dump(exclude={"profile"}),
        "profile": _given_profile(job, settings),
    }
    searches, wanted = job.writer.read(RunFolder.searches), completed(identity)
    same = (name for name, each in searches.items() if completed(each["identity"]) == wanted)
    name = next(same, None)
    name = name or _new_name("front" if is_front else _label(recipe), list(searches))
    networks: dict[str, Found] = searches.get(name, {}).get("networks", {})
    if not networks:
        goal = _goal(job, recipe, name, settings)
        record = {"format": FORMAT, "identity": identity, "budget": goal.limits, "networks": {}}
        job.writer.write_json(search_home(name) / SEARCH, record)
        if goal.profile:
            job.writer.write_json(search_home(name) / PROFILE, goal.profile.model_dump())
        networks = _search(job, recipe, goal, name, is_front)
        for network, found in networks.items():
            job.writer.write_json(search_home(name) / f"{network}.json", found["widths"])
        job.writer.write_json(search_home(name) / SEARCH, record | {"networks": networks})
    for path in (search_home(name) / FRONT, FRONT) if is_front else ():
        job.writer.write_bytes(path, _as_csv(networks))
    return networks


def _search(job: Job, recipe: Recipe, goal: Goal, name: str, is_front: bool) -> dict[str, Found]:
    net = first_supernet(job)
    job.trainer.progress.say(f"This search has its own budget: {format_costs(goal.limits)}.")
    # The patterns keep the bins that they were trained with; only the grid of widths is finer.
    groups = net._binned(recipe.search.last_bin_size, goal.bin_prices(recipe.search.bins))
    search = Search(job, net, groups, goal, recipe.search, search_home(name))
    if not is_front:
        return {
            name: search.winner(f"Searching {name}", [job.setup.net.uniform(1.0)])
            | {"budget": goal.limits}
        }
    quantity = next(each for each in ("latency", "flops", "params") if each in goal.limits)
    points = enumerate(search.front(f"Searching {name}", quantity), start=1)
    return {
        f"{name}-{number}": found | {"budget": {quantity: found[quantity]}}
        for number, found in points
    }


def _goal(job: Job, recipe: Recipe, name: str, settings: Flat) -> Goal:
    setup, stored = job.setup, job.writer.path / search_home(name) / PROFILE
    profile = (
        setup.goal.profile if not any(key.startswith("latency.") for key in settings) else None
    )
    if profile is None:
        profile = job.trainer.ranks.from_leader(
            lambda: find_profile(stored, recipe, setup.net, setup.example, job.trainer.progress)
        )
    goal = resolve_goal(setup.net, recipe, profile)
    widest = goal.reach(setup.net.groups, recipe.space.min_ratio)[1]
    return (
        goal
        if "budget" in settings
        else goal.within({quantity: widest[quantity] for quantity in goal.limits})
    )


def _given_profile(job: Job, settings: Flat) -> str | None:
    """By its contents, so that a file which is measured anew makes a new search."""
    path, setup = settings.get("latency.profile"), job.setup
    if not path:
        return None
    profile = job.trainer.ranks.from_leader(
        lambda: read_profile(Path(path), setup.net, setup.example)
    )
    return digest(profile.model_dump(exclude_defaults=True))


def _label(recipe: Recipe) -> str:
    """`flops=30%,params=200k` -> flops-30pct_params-200k."""
    labels = []
    for quantity, budget in parse_budget(recipe.budget).items():
        amount = str(budget).partition("=")[2].replace("%", "pct")
        if not budget.relative and quantity != "latency":
            amount = re.sub(r"\.?0+(?=[kMGT])", "", format_count(budget.limit(1)))
        labels.append(f"{quantity}-{amount}")
    return "_".join(labels)


def _new_name(label: str, taken: list[str]) -> str:
    names = (label, *(f"{label}_{number}" for number in range(2, len(taken) + 2)))
    return next(name for name in names if name not in taken)


def _as_csv(points: dict[str, Found]) -> bytes:
    columns = ["flops", "params", "score", "latency", "network"]
    rows: list[dict[str, Any]] = [{**found, "network": name} for name, found in points.items()]
    text = io.StringIO()
    writer = csv.DictWriter(
        text,
        [column for column in columns if column in rows[0]],
        extrasaction="ignore",
        lineterminator="\n",
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()
