"""More searches on a run's first supernet: for another budget, or for the whole front."""

import csv
import io
import re
from typing import Any

from cafenet.engine.latency import Profile
from cafenet.engine.writer import RunWriter
from cafenet.errors import InputError
from cafenet.hashing import digest
from cafenet.methods.loop import Record
from cafenet.recipes.reading import Flat, refuse_unused, stored_settings, validate
from cafenet.recipes.schema import Recipe, keys_of
from cafenet.runs import FORMAT
from cafenet.runs.folder import FRONT, PROFILE, REPORT, SEARCH, RunFolder, search_home
from cafenet.runs.migration import completed
from flops.budget import format_count, parse_budget

OWN_KEYS = ("budget", "search.", "latency.")
"""Settings that a further search takes for itself, and that leave the run's as they are."""

_KEYS_OF_STAGES = ("search.stages", "search.first_bin_size", "search.bin_schedule")


class FurtherSearch:
    """Its settings, and its place in the run. Equal settings find the same place again."""

    def __init__(
        self,
        run: Recipe,
        settings: Flat,
        is_front: bool,
        profile: Profile | None,
        writer: RunWriter,
    ) -> None:
        if unused := [key for key in _KEYS_OF_STAGES if key in settings]:
            raise InputError(f"A further search has a single stage, so it takes no {unused[0]}.")
        # A new profile brings its own target, whatever the run's was.
        replaced = {"latency"} if "latency.profile" in settings else None
        stored = stored_settings(run.model_dump(exclude=replaced))
        merged = {key: stored[key] for key in keys_of("run") if key in stored} | settings
        recipe = validate(merged)
        if not is_front:
            refuse_unused(merged, settings)
        if is_front and recipe.search.strategy == "greedy":
            raise InputError("Greedy slimming finds no front. Set another search.strategy.")
        identity = {
            "front": is_front,
            "budget": list(map(str, parse_budget(recipe.budgets[0]).values()))
            if "budget" in settings
            else None,
            "search": recipe.search.model_dump(),
            "latency": recipe.latency.model_dump(exclude={"profile"}),
            # By its contents, so that a file which is measured anew makes a new search.
            "profile": profile and digest(profile.model_dump(exclude_defaults=True)),
        }
        searches, wanted = writer.read(RunFolder.searches), completed(identity)
        same = (name for name, each in searches.items() if completed(each["identity"]) == wanted)
        self.name = next(same, None) or _new_name(
            "front" if is_front else _label(recipe), list(searches)
        )
        self.recipe, self.home, self._writer = recipe, search_home(self.name), writer
        self._record = searches.get(
            self.name, {"format": FORMAT, "identity": identity, "networks": {}}
        )
        self.networks: dict[str, Record] = self._record["networks"]

    def begin(self, limits: dict[str, float], profile: Profile | None) -> None:
        self._record["budget"] = limits
        self._writer.write_json(self.home / SEARCH, self._record)
        if profile:
            self._writer.write_json(self.home / PROFILE, profile.model_dump())

    def finish(self, networks: dict[str, Record]) -> dict[str, Record]:
        if not self.networks:
            for network, result in networks.items():
                self._writer.write_json(self.home / f"{network}.json", result["widths"])
            self._writer.remove(REPORT)
            self._writer.write_json(self.home / SEARCH, self._record | {"networks": networks})
        for path in (self.home / FRONT, FRONT) if self._record["identity"]["front"] else ():
            self._writer.write_bytes(path, _as_csv(networks))
        return networks


def _label(recipe: Recipe) -> str:
    """`flops=30%,params=200k` -> flops-30pct_params-200k."""
    labels = []
    for quantity, budget in parse_budget(recipe.budgets[0]).items():
        amount = str(budget).partition("=")[2].replace("%", "pct")
        if not budget.relative and quantity != "latency":
            amount = re.sub(r"\.?0+(?=[kMGT])", "", format_count(budget.limit(1)))
        labels.append(f"{quantity}-{amount}")
    return "_".join(labels)


def _new_name(label: str, taken: list[str]) -> str:
    names = (label, *(f"{label}_{number}" for number in range(2, len(taken) + 2)))
    return next(name for name in names if name not in taken)


def _as_csv(points: dict[str, Record]) -> bytes:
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
