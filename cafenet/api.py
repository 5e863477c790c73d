"""`run` and `load`: the pipeline and its product, from Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from cafenet.data.loading import DataSource
from cafenet.pipeline.job import open_job
from cafenet.pipeline.results import retrain_subject
from cafenet.pipeline.setup import Request
from cafenet.pipeline.stages import search_widths
from cafenet.pipeline.subjects import searched_subjects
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
        if len(job.writer.read(RunFolder.stages)) < job.setup.recipe.search.stages:
            search_widths(job)
        return retrain_subject(job, searched_subjects(job)[0])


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
