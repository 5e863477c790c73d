"""FastNAS, of NVIDIA Model Optimizer: each layer is cut until it alone loses a common amount."""

import warnings
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from io import StringIO
from itertools import islice
from statistics import fmean
from types import ModuleType

import torch
from torch import nn

from cafenet.engine.hardware import to_contiguous
from cafenet.errors import InputError
from experiments.benchmark.peer_models import last_layer
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.training import Training


def model_optimizer() -> ModuleType:
    with warnings.catch_warnings(action="ignore"):
        return import_module("modelopt.torch")


class FastNas:
    """With the interface of Torch-Pruning's `Pruner`, for one cut."""

    def __init__(self, model: nn.Module, training: Training, settings: PeerSettings) -> None:
        self._model, self._training, self._settings = model, training, settings
        self._batches = list(islice(training.batches, settings.scored_batches))
        self._features = self._columns()
        self.kept_hidden = torch.arange(0)

    @property
    def kept_features(self) -> torch.Tensor:
        """It sorts the channels and does not say how, so they are known by their weights."""
        return (self._columns()[:, None] == self._features).all(dim=2).int().argmax(dim=1)

    def prune_to(self, flops: int) -> None:
        count, divisor = self._settings.width_choices, self._settings.round_to
        ratios = [(step + 1) / count for step in range(count)]
        kernels = {"*": {"channels_ratio": ratios, "channel_divisor": divisor, "kernel_size": ()}}
        features = {"*": {"features_ratio": ratios, "feature_divisor": divisor}}
        space = dict.fromkeys(("nn.Conv2d", "nn.ConvTranspose2d"), kernels)
        space |= dict.fromkeys(("nn.BatchNorm2d", "nn.Linear"), features)
        workload = self._training.workload
        example = (workload.example(),)
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
            redirect_stderr(StringIO()),
        ):
            # It counts a multiply-add as two, and leaves out the products of attention.
            counted = model_optimizer().nas.utils.inference_flops(self._model, example, unit=1)
            uncounted = max(0, 2 * workload.flops(self._model) - counted)
            try:
                model_optimizer().prune.prune(
                    to_contiguous(self._model),
                    [("fastnas", space)],
                    {"flops": 2 * flops - uncounted},
                    example,
                    {"score_func": self._score, "verbose": False},
                )
            except ValueError as error:
                raise InputError(f"FastNAS: {str(error).splitlines()[-1]}") from error

    @torch.no_grad()
    def _score(self, model: nn.Module) -> float:
        """With each batch's own statistics, which spares it a recalibration for each width."""
        hardware, workload = self._training.hardware, self._training.workload
        for module in model.modules():
            module.training = isinstance(module, nn.BatchNorm2d)
        with hardware.autocast():
            losses = [workload.forward(model, batch)[0].item() for batch in self._batches]
        for module in model.modules():
            module.training = False
        return -fmean(losses)

    def _columns(self) -> torch.Tensor:
        return last_layer(self._model)[1].weight.detach().transpose(0, 1).flatten(1).clone()
