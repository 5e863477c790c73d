"""The distillation of `shrink`, for a model that a peer has cut."""

import copy
from itertools import islice
from statistics import fmean
from typing import Any, cast

import torch
from torch import nn

from cafenet.engine.hardware import Hardware
from cafenet.methods.distillation import DistillingStep, HiddenState, loss_when_behind
from cafenet.recipes.schema import ShrinkSettings
from cafenet.tasks.batch import Forward
from cafenet.tasks.outputs import Outputs
from cafenet.tasks.task import Task
from experiments.benchmark.peer_models import last_layer, transformer_blocks
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.workload import Workload

_OURS = ShrinkSettings()
_BATCHES_FOR_ITS_LOSS = 4


class PeerTeacher:
    """It also stands in for the task, of which a step needs only `forward` and `outputs`."""

    def __init__(self, workload: Workload, hardware: Hardware, settings: PeerSettings) -> None:
        self._workload, self._settings = workload, settings
        self._model = hardware.place(copy.deepcopy(workload.original)).eval()
        is_causal = hasattr(self._model, "lm_head")
        self.outputs = Outputs("classes", class_dim=2 if is_causal else 1, shift=int(is_causal))
        with torch.no_grad():
            batches = islice(workload.train, _BATCHES_FOR_ITS_LOSS)
            self._usual_loss = fmean(self.forward(self._model, each).loss for each in batches)

    def forward(self, model: nn.Module, batch: Any) -> Forward:
        return Forward(*self._workload.forward(model, batch))

    def step(
        self, student: nn.Module, kept_features: torch.Tensor, kept_hidden: torch.Tensor
    ) -> DistillingStep:
        states, threshold = [], loss_when_behind(self._usual_loss, _OURS)
        if self._settings.block_weight:
            blocks, threshold = transformer_blocks(self._model), None
            weight = self._settings.block_weight / _OURS.distill / len(blocks)
            states = [HiddenState(name, False, -1, kept_hidden, weight) for name in blocks]
        elif self._settings.features:
            name, layer = last_layer(self._model)
            dim = 1 if isinstance(layer, nn.Conv2d) else -1
            states = [HiddenState(name, True, dim, kept_features, _OURS.feature_weight)]
        task = cast(Task, self)
        return DistillingStep(
            student, self._model, task, _OURS.distill, _OURS.temperature, states, threshold
        )
