"""Reading a run folder."""

import json
import os
from pathlib import Path, PurePath
from typing import Any

from cafenet.errors import InputError, as_input_error, did_you_mean
from cafenet.files import read_text, user_path
from cafenet.recipes.reading import flatten, is_users_data
from cafenet.recipes.schema import IMAGE_KEYS
from cafenet.runs import FORMAT
from cafenet.runs.migration import migrated_manifest

MANIFEST = "run.json"
STAGES = "stages.json"
RESULT = "result.json"
WIDTHS = "widths.json"
METRICS = "metrics.jsonl"
CANDIDATES = "candidates.jsonl"
TIMINGS = "timings.jsonl"
PROFILE = "latency.json"
SEARCH = "search.json"
FRONT = "front.csv"
SCALING = "scaling.json"
CELLS = "cells.json"
EXAMPLES = "examples.safetensors"
REPORT = "report.html"
LOCK = ".lock"

CLASSIFIER = "classifier"
"""The checkpoint of a new last layer. Another machine would fit it to other bits."""

WORST = -1e30
"""The stored score of a candidate whose outputs are not finite. JSON has no infinity."""


def search_home(name: str) -> PurePath:
    """The folder, within a run, of a search besides the run's own."""
    return PurePath("searches", name)


def network_name(role: str, comparison: str | None) -> str:
    """Of its file. Those of a run's first comparison, which is None here, go by their roles."""
    if comparison is None or role == "base":
        return role
    return comparison if role == "searched" else f"{comparison}-{role}"


def check_format(content: Any, path: Path) -> None:
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is damaged or not CafeNet's: it states no format number.")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, from a newer CafeNet. This one reads up to "
            f"format {FORMAT}. Upgrade it."
        )


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)

    def exists(self) -> bool:
        return (self.path / MANIFEST).is_file()

    def manifest(self) -> dict[str, Any]:
        if not self.exists():
            cause = f"it has no {MANIFEST}" if self.path.exists() else "it does not exist"
            raise InputError(f"{self.path} is no run folder: {cause}.")
        self.result()
        return migrated_manifest(self.document(MANIFEST), self.checkpoint_path(CLASSIFIER).exists())

    def width_run(self) -> dict[str, Any]:
        """The manifest, for commands that need a supernet or a retrained network."""
        manifest = self.manifest()
        if (command := manifest["identity"]["command"]) == "shrink":
            raise InputError(
                f"{self.path} is from `cafenet.shrink`, which keeps neither a supernet nor its "
                "data. `export`, `evaluate` and `cafenet.load` take its model."
            )
        if command != "run":
            raise InputError(
                f"{self.path} is from `cafenet {command}`, and holds no weights. Give what it "
                "found to `cafenet run --model`."
            )
        return manifest

    def result(self) -> dict[str, Any] | None:
        return self.document(RESULT) if (self.path / RESULT).exists() else None

    def images(self) -> dict[str, Any]:
        """The `data` that CafeNet read and the settings of its images, or nothing."""
        recipe = flatten(self.manifest()["recipe"])
        if is_users_data(recipe["data"]):
            return {}
        return {key: recipe[key] for key in recipe if key.startswith(("data", *IMAGE_KEYS))}

    def stages(self) -> list[dict[str, Any]]:
        return self.document(STAGES)["stages"] if (self.path / STAGES).exists() else []

    def searches(self) -> dict[str, dict[str, Any]]:
        names = sorted(path.parent.name for path in self.path.glob(str(search_home("*") / SEARCH)))
        return {name: self.document(search_home(name) / SEARCH) for name in names}

    def lines(self, name: str | PurePath) -> list[dict[str, Any]]:
        """A last line without its newline is one that a kill cut short, and is left out."""
        path = self.path / name
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        records = []
        for number, line in enumerate(lines, start=1):
            with as_input_error(f"Line {number} of {path} is damaged"):
                records.append(json.loads(line))
        return records

    def checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.safetensors"

    def network_path(self, name: str) -> Path:
        return self.path / "networks" / f"{name}.safetensors"

    def finished_network(self, name: str) -> Path:
        if self.manifest()["identity"]["command"] != "shrink":
            self.width_run()
        result = self.result()
        if not result:
            raise InputError(f"{self.path} has no retrained network yet. Continue the run first.")
        name = "searched" if name in (result["name"], result.get("size")) else name
        known = sorted(path.stem for path in self.network_path(name).parent.glob("[!.]*"))
        if name == "uniform" and not result["uniform"]:
            raise InputError(f"{self.path} has no uniform network: it was run without a baseline.")
        if name in (*known, "searched", "uniform"):
            return self.network_path(name)
        if any(name in search["networks"] for search in self.searches().values()):
            raise InputError(f"First retrain it: cafenet retrain {self.path} --network {name}")
        raise InputError(f"{self.path} has no network {name!r}. {did_you_mean(name, known)}")

    def document(self, name: str | PurePath) -> dict[str, Any]:
        with as_input_error(f"{self.path / name} is damaged"):
            content = json.loads(read_text(self.path / name, most_bytes=None))
        check_format(content, self.path / name)
        return content


def default_out(recipe: str | os.PathLike[str] | None, data: object) -> Path:
    named = recipe or (data if isinstance(data, str | os.PathLike) else "own" if data else "digits")
    return Path("runs") / Path(named).absolute().stem
