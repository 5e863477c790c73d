"""The distillation of `shrink`, for a model that Torch-Pruning has cut."""

import copy
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from cafenet.engine.hardware import Hardware
from cafenet.methods.distillation import distilled, is_behind
from cafenet.recipes.schema import ShrinkSettings
from cafenet.tasks.distillation import block_loss
from cafenet.tasks.example_cache import ExampleCache
from cafenet.tasks.outputs import class_dims
from experiments.benchmark.peer_models import last_layer, transformer_blocks
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.workload import Workload, inputs_of, labels_of
from supernet.tensors import Inputs
from supernet.tracing.block_outputs import BlockOutput, noted_outputs

_OURS = ShrinkSettings()
_BATCHES_FOR_ITS_LOSS = 4


class PeerTeacher:
    def __init__(self, workload: Workload, hardware: Hardware, settings: PeerSettings) -> None:
        self._workload, self._cache = workload, ExampleCache()
        self._model = hardware.place(copy.deepcopy(workload.original))
        self._head, layer = last_layer(self._model)
        self.kept = torch.arange(layer.weight.shape[1])
        """The features that the student still has."""
        self.kept_hidden, self._settings = torch.arange(0), settings
        names = transformer_blocks(self._model) if settings.block_weight else []
        self._blocks = [BlockOutput(name, -1, np.zeros(0, int)) for name in names]
        with torch.no_grad():
            batches = islice(workload.train, _BATCHES_FOR_ITS_LOSS)
            self._usual_loss = fmean(workload.forward(self._model, each)[0] for each in batches)

    def loss(self, student: nn.Module, batch: Any) -> torch.Tensor:
        with noted_outputs(student, self._blocks) as own_states:
            loss, *own = self._forward(student, batch)
        if not (self._blocks or is_behind(loss, self._usual_loss)):
            return loss
        labels = labels_of(batch)
        dim = class_dims(own[0], labels)[-1]
        if self._blocks:
            with torch.no_grad(), noted_outputs(self._model, self._blocks) as states:
                logits = self._forward(self._model, batch)[1]
            error = block_loss(own_states, states, dict.fromkeys(states, self.kept_hidden))
            loss = distilled(loss, own, [logits], labels, dim, _OURS)
            return loss + self._settings.block_weight * error
        with torch.no_grad():
            logits, *features = self._cache.results(
                Inputs.of([inputs_of(batch)]), lambda: self._forward(self._model, batch)[1:]
            )
        wanted = [logits, *(each[..., self.kept] for each in features)]
        return distilled(loss, own, wanted, labels, dim, _OURS)

    def _forward(self, model: nn.Module, batch: Any) -> list[torch.Tensor]:
        """The loss, the logits, and the features if those are distilled."""
        if not self._settings.features:
            return list(self._workload.forward(model, batch))
        seen: list[torch.Tensor] = []
        head = model.get_submodule(self._head)
        with head.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            loss, logits = self._workload.forward(model, batch)
        return [loss, logits, seen[0].movedim(1, -1) if isinstance(head, nn.Conv2d) else seen[0]]
