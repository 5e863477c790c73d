"""The pipeline and its product, from Python. The command line calls the same functions."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from cafenet.data.loading import DataSource
from cafenet.errors import InputError
from cafenet.pipeline.further_searches import OWN_KEYS, search_further
from cafenet.pipeline.job import open_job, reopen_job
from cafenet.pipeline.results import draw_report, retrain_subject
from cafenet.pipeline.setup import Request
from cafenet.pipeline.stages import search_widths
from cafenet.pipeline.subjects import chosen_subjects, searched_subjects
from cafenet.recipes.reading import flatten, layered_settings
from cafenet.runs.folder import RunFolder, default_out
from cafenet.runs.network_files import load_network
from cafenet.training.objective import Measure, Objective
from cafenet.zoo.sources import ModelSource

PathLike = str | os.PathLike[str]


def run(
    recipe: PathLike | None = None,
    *,
    model: ModelSource | None = None,
    data: DataSource | None = None,
    budget: str | float | None = None,
    out: PathLike | None = None,
    seed: int | None = None,
    weights: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    loss: Measure | None = None,
    metric: Measure | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train a supernet, search its widths, and retrain the winner beside a uniform network.

    The same call continues an interrupted run. Returns the contents of `result.json`.

    Args:
        recipe: A bundled name or a TOML file. The other arguments override it.
        model: A module, a factory or a name. A module is left unchanged.
        data: A name, a path, or a pair of torch data sets: (train, test).
        budget: Multiply-adds per example ("30M"), a share of the model's ("50%"), or limits by
            name ("flops=50%,params=200k,latency=2ms").
        out: The run folder. By default, one under `runs/`.
        seed: Decides all splits, weights and draws.
        weights: A state dict file, or "pretrained" for the hub's weights or the module's own.
        settings: Recipe keys, dotted or nested, such as {"retrain.epochs": 20}.
        loss: `loss(outputs, labels)`, a mean over the batch, in place of the cross-entropy.
        metric: `metric(outputs, labels)`, a mean over the batch. Higher is better.
        quiet: Show no progress.

    Raises:
        InputError: Before any training, for anything wrong with the arguments or the folder.
        TrainingDiverged: When the loss stops being finite.
    """
    options = {"budget": budget, "seed": seed, "weights": weights}
    overrides = {"search.metric": "accuracy"} if metric else {}
    overrides |= flatten(
        {**(settings or {}), **{k: v for k, v in options.items() if v is not None}}
    )
    request = Request(
        layered_settings(recipe, data, overrides), model, data, Objective(loss, metric)
    )
    return run_request(request, RunFolder(out or default_out(recipe, data)), quiet)


def run_request(request: Request, folder: RunFolder, quiet: bool = False) -> dict[str, Any]:
    with open_job(request, folder, quiet) as job:
        first = (job.writer.read(RunFolder.result) or {}).get("name", "winner")
        if first != "winner":
            raise InputError(
                f"The first result of {folder.path} is {first}, and not this budget's winner. "
                "`cafenet search` and `cafenet retrain` add that as the network `winner`."
            )
        if len(job.writer.read(RunFolder.stages)) < job.setup.recipe.search.stages:
            search_widths(job)
        return retrain_subject(job, searched_subjects(job)[0])


def search(
    run: PathLike,
    *,
    budget: str | float | None = None,
    front: bool = False,
    settings: Mapping[str, Any] | None = None,
    model: ModelSource | None = None,
    data: DataSource | None = None,
    loss: Measure | None = None,
    metric: Measure | None = None,
    quiet: bool = False,
) -> dict[str, dict[str, Any]]:
    """Search a run's stages; or its first supernet again, for another `budget` or the `front`.

    Returns the networks found, by name: their widths, costs and score. `model`, `data`, `loss`
    and `metric` are needed again where the run was given objects of your own.
    """
    given = flatten(settings or {}) | ({} if budget is None else {"budget": budget})
    is_further = front or "budget" in given
    own = {key: given.pop(key) for key in list(given) if is_further and key.startswith(OWN_KEYS)}
    with reopen_job(run, Request(given, model, data, Objective(loss, metric)), quiet) as job:
        if not is_further:
            return {"winner": search_widths(job).winners[-1]}
        networks = search_further(job, own, front)
        draw_report(job.writer)
        return networks


def retrain(
    run: PathLike,
    *,
    network: str | None = None,
    widths: Mapping[str, int] | PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    model: ModelSource | None = None,
    data: DataSource | None = None,
    loss: Measure | None = None,
    metric: Measure | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Retrain one `network` of a search, or your own `widths`; by default, each budget's winner.

    `widths` is a dict or a widths file. Returns the contents of `result.json`. The other
    arguments are as for `search`.
    """
    request = Request(flatten(settings or {}), model, data, Objective(loss, metric))
    with reopen_job(run, request, quiet) as job:
        given = Path(widths) if isinstance(widths, str | os.PathLike) else widths
        subjects = chosen_subjects(job, network, given)
        return [retrain_subject(job, subject) for subject in subjects][-1]


def load(
    run: PathLike, model: ModelSource | None = None, *, network: str = "searched"
) -> nn.Module:
    """A retrained network, on the CPU and in eval mode.

    Args:
        run: A run folder, or a safetensors export.
        model: The original module or its factory, where the class is your own. Left unchanged.
        network: "searched" (the first result), "uniform", or a name such as "front-3".
    """
    path = Path(run).expanduser()
    return load_network(
        path if path.is_file() else RunFolder(path).finished_network(network), model
    )[0]
