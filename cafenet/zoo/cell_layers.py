"""A NASNet cell as a module. Convolutions come in the order ReLU, convolution, batch norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from cafenet.zoo.cells import JOINS, OPERATIONS, Cell


def relu_conv_norm(
    inputs: int, outputs: int, kernel: Any = 1, stride: Any = 1, dilation: int = 1
) -> nn.Sequential:
    sides = kernel if isinstance(kernel, tuple) else (kernel, kernel)
    padding: Any = tuple(dilation * (side // 2) for side in sides)
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(outputs))


def _separable(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    depthwise = nn.Conv2d(inputs, inputs, kernel, stride, kernel // 2, groups=inputs, bias=False)
    layers = relu_conv_norm(inputs, outputs)
    return layers.insert(1, depthwise)


class FactorisedReduction(nn.Module):
    """Halves the resolution on two grids, one pixel apart, so that less of the input is lost."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs // 2, 1, 2, bias=False)
        self.odd = nn.Conv2d(inputs, outputs - outputs // 2, 1, 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.relu(x)
        return self.norm(torch.cat([self.even(x), self.odd(F.pad(x, (-1, 1, -1, 1)))], dim=1))


def _operation(name: str, inputs: int, filters: int, stride: int) -> nn.Module:
    if name == "identity":
        is_same = (inputs, stride) == (filters, 1)
        return nn.Identity() if is_same else relu_conv_norm(inputs, filters, 1, stride)
    kind, size = name[:3], int(name[-1])
    if kind == "sep":
        return _separable(inputs, filters, size, stride) + _separable(filters, filters, size, 1)
    if kind in ("avg", "max"):
        pool: nn.Module = nn.MaxPool2d(size, stride, size // 2)
        if kind == "avg":
            pool = nn.AvgPool2d(size, stride, size // 2, count_include_pad=False)
        return (
            pool if inputs == filters else nn.Sequential(pool, *relu_conv_norm(inputs, filters)[1:])
        )
    if "_" in name:
        size = int(name[-3])
        rows = relu_conv_norm(inputs, filters, (1, size), (1, stride))
        return rows + relu_conv_norm(filters, filters, (size, 1), (stride, 1))
    return relu_conv_norm(inputs, filters, size, stride, dilation=2 if kind == "dil" else 1)


class CellModule(nn.Module):
    """Takes the outputs of the last two cells. `is_behind`: `prev` has twice the resolution."""

    def __init__(
        self, cell: Cell, cur: int, prev: int, filters: int, stride: int, is_behind: bool
    ) -> None:
        super().__init__()
        self._cell = cell
        read = {state for block in cell.blocks for state in block.inputs} | set(cell.output)
        # An input that nothing reads gets no layer, which would only cost FLOPs.
        self.cur = relu_conv_norm(cur, filters) if 0 in read else nn.Identity()
        adapter = FactorisedReduction if is_behind else relu_conv_norm
        self.prev = adapter(prev, filters) if 1 in read else nn.Identity()
        self.branches, channels = nn.ModuleList(), [filters, filters]
        for block in cell.blocks:
            for state, operation in zip(block.inputs, block.operations, strict=True):
                its_stride = stride if state < 2 else 1
                self.branches.append(
                    _operation(OPERATIONS[operation], channels[state], filters, its_stride)
                )
            channels.append(filters * (2 if JOINS[block.join] == "concat" else 1))
        self.exits = nn.ModuleList(
            FactorisedReduction(filters, filters) if state < 2 and stride > 1 else nn.Identity()
            for state in cell.output
        )
        self.channels = sum(channels[state] for state in cell.output)

    def forward(
        self, cur: torch.Tensor, prev: torch.Tensor, drop_rate: torch.Tensor | None
    ) -> torch.Tensor:
        states, branches = [self.cur(cur), self.prev(prev)], iter(self.branches)
        for block in self._cell.blocks:
            pair = [next(branches)(states[state]) for state in block.inputs]
            for side, operation in enumerate(block.operations):
                if drop_rate is not None and OPERATIONS[operation] != "identity":
                    pair[side] = _drop_path(pair[side], drop_rate)
            states.append(
                torch.cat(pair, 1) if JOINS[block.join] == "concat" else pair[0] + pair[1]
            )
        outputs = zip(self.exits, self._cell.output, strict=True)
        return torch.cat([leave(states[state]) for leave, state in outputs], dim=1)


def _drop_path(x: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
    kept = torch.rand(len(x), 1, 1, 1, device=x.device) >= rate
    return x * (kept / (1 - rate)).to(x.dtype)
