"""How well a latency profile predicts widths that it has not seen. It needs an idle machine."""

from statistics import median
from typing import Any

import torch

import cafenet
from cafenet.cli.process import tune_process
from cafenet.engine.latency import Stopwatch, measure_profile
from cafenet.progress import Progress
from cafenet.recipes.schema import LatencySettings
from experiments.harness import publish
from supernet.tensors import Inputs

MODELS = {"ResNet-20": "resnet20", "MobileNetV2": "mobilenet_v2_cifar"}
RUNTIMES = {"PyTorch": "pytorch", "ONNX Runtime": "onnxruntime"}
UNSEEN_SEEDS = range(1000, 1020)


def errors_of(model: str, runtime: Any) -> str:
    images = torch.zeros(1, 3, 32, 32)
    net, example = cafenet.Supernet(cafenet.create_model(model), images), Inputs.of(images)
    profile = measure_profile(net, example, LatencySettings(runtime=runtime, threads=1), Progress())
    stopwatch, predict = Stopwatch(net, example, profile.target), profile.predictor()
    errors = []
    for widths in map(net.sample, UNSEEN_SEEDS):
        measured = stopwatch.share(widths, 0.3) * profile.base_ms
        errors.append(abs(predict(list(widths.values())) / measured - 1))
    return f"{median(errors):.1%} ({max(errors):.0%})"


def main() -> None:
    tune_process()
    rows = [
        [name, *(errors_of(model, runtime) for runtime in RUNTIMES.values())]
        for name, model in MODELS.items()
    ]
    publish("experiments.latency", ["model", *RUNTIMES], rows)


if __name__ == "__main__":
    main()
