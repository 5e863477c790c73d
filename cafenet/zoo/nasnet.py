"""Cells stacked into a network (Zoph et al., 2018)."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import nn

from cafenet.zoo.cell_layers import CellModule, relu_conv_norm
from cafenet.zoo.cells import NASNET_A, Cells
from cafenet.zoo.cifar import scaled

# NASNet-A's last cell gives six states of four times the first filters.
_CHANNELS_PER_FILTER = 24
_STEM_CHANNELS = {"mobile": 32, "large": 96}


class Stack(BaseModel, extra="forbid", frozen=True):
    """`n @ p`: the normal cells of a stage, and the channels that NASNet-A has before the pool."""

    n: Annotated[int, Field(ge=1, le=100)] = 6
    p: Annotated[int, Field(ge=48, le=100_000)] = 768
    stem: Literal["cifar", "mobile", "large"] = "cifar"
    cells: str = NASNET_A.code()
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0
    aux: bool = False


class WithAuxiliary(NamedTuple):
    logits: torch.Tensor
    aux_logits: torch.Tensor


class NASNet(nn.Module):
    progress: torch.Tensor

    def __init__(
        self, stack: Stack, num_classes: int, in_channels: int, depth: float, width: float
    ) -> None:
        super().__init__()
        cells, repeats = Cells.from_code(stack.cells), scaled(stack.n, depth)
        filters = max(2, scaled(stack.p // _CHANNELS_PER_FILTER, width))
        is_cifar = stack.stem == "cifar"
        cur = prev = 3 * filters if is_cifar else scaled(_STEM_CHANNELS[stack.stem], width)
        self.stem = nn.Sequential(*relu_conv_norm(in_channels, cur, 3, 1 if is_cifar else 2)[1:])

        plan = [] if is_cifar else [(2, filters // 4), (2, filters // 2)]
        for stage in range(3):
            plan += [(2, filters << stage)] * (stage > 0) + [(1, filters << stage)] * repeats
        self.cells, self.aux_head, last_stride = nn.ModuleList(), None, 1
        self._before_last_reduction = len(plan) - repeats - 2
        for number, (stride, count) in enumerate(plan):
            kind = cells.reduction if stride > 1 else cells.normal
            cell = CellModule(kind, cur, prev, max(2, count), stride, is_behind=last_stride > 1)
            self.cells.append(cell)
            cur, prev, last_stride = cell.channels, cur, stride
            if stack.aux and number == self._before_last_reduction:
                self.aux_head = _auxiliary_head(cur, num_classes)
        self.classifier = nn.Linear(cur, num_classes)
        self._drop_path = stack.drop_path
        # A tensor, so that a captured CUDA graph follows it too.
        self.register_buffer("progress", torch.zeros(()), persistent=False)

    def set_training_progress(self, share: float) -> None:
        """ScheduledDropPath: paths are dropped more often with time, and in later cells."""
        self.progress.fill_(share)

    def forward(self, images: torch.Tensor) -> Any:
        cur = prev = self.stem(images)
        aux_logits, drops = None, self.training and self._drop_path
        for number, cell in enumerate(self.cells):
            rate = (
                self.progress * (self._drop_path * (number + 1) / len(self.cells))
                if drops
                else None
            )
            cur, prev = cell(cur, prev, rate), cur
            if self.aux_head and self.training and number == self._before_last_reduction:
                aux_logits = self.aux_head(cur)
        logits = self.classifier(F.relu(cur).mean((2, 3)))
        return logits if aux_logits is None else WithAuxiliary(logits, aux_logits)


def _auxiliary_head(channels: int, num_classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        *relu_conv_norm(channels, 128)[1:],
        nn.ReLU(),
        nn.Conv2d(128, 768, 2, bias=False),
        nn.BatchNorm2d(768),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(768, num_classes),
    )
