"""What the experiments share: their options, their data and their result files."""

import argparse
import io
import json
import platform
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cafenet.cli.process import tune_process
from cafenet.engine.hardware import Hardware
from cafenet.errors import InputError
from cafenet.files import write_bytes, write_json
from cafenet.methods.request import Request
from cafenet.methods.trials import Trials
from cafenet.methods.widths.opening import open_pipeline
from cafenet.methods.widths.pipeline import Pipeline
from cafenet.methods.widths.retraining import Retrained
from cafenet.methods.widths.searching import Search
from cafenet.progress import Progress
from cafenet.recipes.reading import Flat
from cafenet.recipes.schema import Recipe, SearchSettings
from cafenet.runs.folder import RunFolder
from cafenet.runs.manifest import versions
from cafenet.tasks.batch import Batch, Model
from cafenet.tasks.images.loading import load_data
from cafenet.tasks.images.sets import Split
from supernet.dimensions import Widths
from supernet.network import Supernet

DOCS = Path(__file__).parent.parent / "docs"
RESULTS = Path(__file__).parent / "results"
_ELSEWHERE = "from other machines"


def study_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", default="cifar10", help="a CIFAR-10 folder; by default, download it"
    )
    parser.add_argument(
        "--work", type=Path, default=Path("runs"), help="where runs are kept, to resume"
    )
    return parser


def parallel_study_parser(description: str | None) -> argparse.ArgumentParser:
    parser = study_parser(description)
    parser.add_argument("--processes", type=int, default=1, help="that share the device")
    parser.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="a setting for all of its runs"
    )
    return parser


def cifar_subset(source: str, work: Path, train: int, test: int = 10_000) -> Path:
    """A .npz of a seeded, stratified part of the training images, and the first test images."""
    path = work / f"cifar10-{train}-{test}.npz"
    if not path.exists():
        data = load_data(source, Recipe(), Progress())
        _save_npz(path, data.train.split(train, seed=0)[1], data.test.take(torch.arange(test)))
    return path


def _save_npz(path: Path, train: Split, test: Split) -> None:
    (x_train, y_train), (x_test, y_test) = train.sample(len(train)), test.sample(len(test))
    content = io.BytesIO()
    np.savez(content, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    write_bytes(path, content.getvalue())


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """Computed once and kept as JSON, so that a study resumes after it."""
    if not path.exists():
        write_json(path, compute())
    return json.loads(path.read_text())


@dataclass(frozen=True)
class Task:
    compute: Callable[[Flat], Any]
    settings: Flat


def task_result(path: Path, task: Task) -> Any:
    """Refuses work that was begun with other settings, which would pass for these."""
    begun = remembered(path.with_suffix(".settings.json"), lambda: task.settings)
    keys = sorted(begun | task.settings)
    if differing := [key for key in keys if begun.get(key) != task.settings.get(key)]:
        raise InputError(f"{path} was begun with another {differing[0]}. Give another --work.")
    return remembered(path, partial(task.compute, task.settings))


def remembered_in_parallel(
    folder: Path, tasks: Mapping[str, Task], processes: int
) -> dict[str, Any]:
    """Small networks leave a GPU idle between launches, so several processes can share it."""
    paths = [folder / f"{name}.json" for name in tasks]
    with ProcessPoolExecutor(processes, get_context("spawn"), tune_process) as pool:
        return dict(zip(tasks, pool.map(task_result, paths, tasks.values()), strict=True))


@contextmanager
def scratch_pipeline(request: Request) -> Iterator[Pipeline]:
    with (
        tempfile.TemporaryDirectory() as out,
        open_pipeline(request, RunFolder(out), quiet=True) as pipeline,
    ):
        yield pipeline


def search_of(
    pipeline: Pipeline, net: Supernet, settings: SearchSettings, home: PurePath
) -> Search:
    """Over the bins that `net` has, at the run's whole budget."""
    space = net.space(pipeline.space.min_ratio)
    return pipeline.search(net, space, pipeline.constraints, settings, home)


def retrain_alone(pipeline: Pipeline, widths: Widths) -> Retrained:
    """Without the baselines that `Pipeline.retrain` trains beside it."""
    inherited = partial(pipeline.inherited, widths) if pipeline.recipe.retrain.inherit else None
    return pipeline.retrainer.retrain(pipeline.space.checked(widths), inherited)


def trial_accuracies(trials: Trials, model: str, seeds: int) -> list[float]:
    """On the test images, after a trial's training on all training images."""
    tasks = trials.tasks_for(model)
    task = tasks.for_test(tasks.recipe.trial)
    return [trials.accuracy(model, task, seed) for seed in range(seeds)]


def cross_entropy(model: Model, batch: Batch) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def summary_of(network: dict[str, Any]) -> dict[str, Any]:
    accuracies = [seed["test_accuracy"] for seed in network.get("seeds", [])]
    sizes = {"flops": network["flops"], "params": network["params"]}
    return {
        "test_accuracy": accuracies,
        **sizes,
        "widths": " ".join(map(str, network["widths"].values())),
    }


def save_result(name: str, content: dict[str, Any]) -> None:
    """Keys that an earlier call wrote stay, so that a study can be run in parts."""
    path = RESULTS / f"{name}.json"
    before = json.loads(path.read_text()) if path.exists() else {}
    stamp = {"machine": machine(), "versions": versions()}
    elsewhere = before.pop(_ELSEWHERE, {})
    origins = {key: elsewhere.get(key, before["machine"]) for key in before}
    elsewhere = {
        key: origin
        for key, origin in origins.items()
        if key not in content | stamp and origin != stamp["machine"]
    }
    write_json(path, before | content | stamp | ({_ELSEWHERE: elsewhere} if elsewhere else {}))
    print(json.dumps(content, indent=1))


def generated_page(page: Path, module: str, content: str) -> str:
    """The page's own introduction, and `content` in place of all that follows it."""
    mark = f"<!-- Below this line, `python -m {module}` writes the page. -->"
    return f"{page.read_text().partition(mark)[0]}{mark}\n\n{content}\n"


def machine() -> str:
    hardware, cpu_info = Hardware.choose(), Path("/proc/cpuinfo")
    if hardware.device.type == "cuda":
        return f"{torch.cuda.get_device_name()}; {hardware}"
    named = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
    processor = named[1] if named else platform.processor()
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{processor}, {capability}, threads: {torch.get_num_threads()}; {hardware}"
