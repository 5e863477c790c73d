"""How well profiles predict, and what a latency budget gives. It needs an idle machine."""

import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

import torch

import cafenet
from cafenet.cli.process import tune_process
from cafenet.engine.latency import Stopwatch, measure_profile
from cafenet.methods.request import Request
from cafenet.methods.widths.opening import open_pipeline
from cafenet.progress import Progress
from cafenet.recipes.schema import LatencySettings
from cafenet.runs.folder import RunFolder
from experiments.harness import save_result, study_parser
from supernet.tensors import Inputs

HELD_OUT = 20
MOBILENET = (
    "model=mobilenet_v2_cifar@resolution=16 budget=latency=60% latency.runtime=onnxruntime "
    "latency.threads=1 images.validation_share=0.02 supernet.epochs=1 supernet.batch_size=64 "
    "supernet.optimizer=muon supernet.lr=0.02 supernet.decay=linear "
    "space.min_ratio=0.3 search.stages=1 "
    "search.population=10 search.generations=3 search.screen_batches=2 search.finalists=3"
)


def predictions() -> dict[str, Any]:
    """The median error on uniformly drawn widths, which the profile has never seen."""
    images = torch.zeros(1, 3, 32, 32)
    example, errors = Inputs.of(images), {}
    for model in ("resnet20", "mobilenet_v2_cifar"):
        net = cafenet.Supernet(cafenet.create_model(model), images)
        for runtime in ("pytorch", "onnxruntime"):
            settings = LatencySettings(runtime=runtime, threads=1)
            profile = measure_profile(net, example, settings, Progress())
            stopwatch, predict = Stopwatch(net, example, profile.target), profile.predictor()
            misses = [
                abs(
                    predict(list(widths.values()))
                    / (stopwatch.share(widths, 0.3) * profile.base_ms)
                    - 1
                )
                for widths in map(net.sample, range(1000, 1000 + HELD_OUT))
            ]
            errors[f"{model}, {runtime}"] = {
                "median": round(median(misses), 3),
                "most": round(max(misses), 3),
            }
    return errors


def search(data: str, out: Path) -> dict[str, Any]:
    """The latency winner beside a FLOPs winner and the uniform network, on one supernet."""
    settings = [f"--set={each}" for each in MOBILENET.split()]
    subprocess.run(
        [sys.executable, "-m", "cafenet", "train", "--data", data, "--out", out, *settings],
        check=True,
    )
    with open_pipeline(Request({}), RunFolder(out), must_exist=True) as pipeline:
        net, recipe, constraints = pipeline.net, pipeline.recipe, pipeline.constraints
        winner = pipeline.search_stages()[0]["widths"]
        load = constraints.load(pipeline.space.ordered(winner))
        uniform = pipeline.space.uniform_baseline(constraints, load)
        # The FLOPs budget that someone would set for this latency: the uniform network's.
        (by_flops,) = pipeline.search_further(
            {"budget": net.flops(uniform)}, is_front=False
        ).values()
        stopwatch = Stopwatch(net, pipeline.example, recipe.latency)
        # The one that `search_stages` returns is narrowed to the winner, and lacks the others.
        trained = pipeline.first_supernet()
        by_accuracy = recipe.search.model_copy(update={"metric": "accuracy"})
        scorers = {
            "minus loss": pipeline.scorer(trained, recipe.search),
            "accuracy": pipeline.scorer(trained, by_accuracy),
        }
        return {
            name: {
                "share of the latency": round(stopwatch.share(widths, seconds=3), 3),
                "flops": net.flops(widths),
                **{
                    key: round(scorer.score(widths, scorer.batch_count, screening=False).value, 3)
                    for key, scorer in scorers.items()
                },
            }
            for name, widths in (
                ("latency", winner),
                ("flops", by_flops["widths"]),
                ("uniform", uniform),
            )
        }


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--only", choices=("predictions", "search"))
    options = parser.parse_args()
    tune_process()
    if options.only != "search":
        save_result("latency", {"predictions": predictions()})
    if options.only != "predictions":
        save_result("latency", {"search": search(options.data, options.work / "mobilenet-latency")})


if __name__ == "__main__":
    main()
