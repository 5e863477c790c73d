"""Check our FLOPs and parameters against every row of the Channel-Bench-Macro table.

The table and its MobileNet space are from Su et al., "Searching for Network Width with
Bilaterally Coupled Network" (TPAMI 2022; github.com/xiusu/Channel-Bench-Macro).
"""

import argparse
import csv
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchvision.ops import Conv2dNormActivation

import cafenet

BUDGET = 54_260_736
"""The FLOPs of the uniform network of half the width."""


class Block(nn.Sequential):
    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int = 1) -> None:
        super().__init__(
            Conv2dNormActivation(inputs, hidden, 1),
            Conv2dNormActivation(hidden, hidden, 3, stride, groups=hidden),
            Conv2dNormActivation(hidden, outputs, 1, activation_layer=None),
        )
        self.has_shortcut = stride == 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x) if self.has_shortcut else super().forward(x)


class BenchNet(nn.Sequential):
    """The widest network of the table. Its seven groups run in the order of a key's digits."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__(
            Conv2dNormActivation(3, 128, 3, stride=2),
            Block(128, 768, 128),
            Block(128, 768, 128),
            Block(128, 768, 256, stride=2),
            Block(256, 1536, 256),
            Conv2dNormActivation(256, 1024, 1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(1024, num_classes),
        )


def widths_of(net: cafenet.Supernet, key: str) -> dict[str, int]:
    """Each digit of a key counts quarters of a group's width."""
    pairs = zip(net.groups, key, strict=True)
    return {group.name: group.width * int(digit) // 4 for group, digit in pairs}


def read_table(path: Path) -> dict[str, dict[str, float]]:
    with path.open(newline="") as file:
        rows = {row.pop("key"): row for row in csv.DictReader(file)}
    return {
        key: {name: float(cell or "nan") for name, cell in row.items()} for key, row in rows.items()
    }


def true_accuracies(table: dict[str, dict[str, float]]) -> dict[str, float]:
    """The mean of each network's three trainings. One cell of the table is blank."""
    return {
        key: float(np.nanmean([row[f"accuracy_{run}"] for run in (1, 2, 3)]))
        for key, row in table.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file with key, flops and params")
    table = read_table(parser.parse_args().table)
    net = cafenet.Supernet(BenchNet(), torch.zeros(1, 3, 32, 32))
    wrong = [
        key
        for key, row in table.items()
        if (net.flops(widths := widths_of(net, key)), net.params(widths))
        != (row["flops"], row["params"])
    ]
    print(f"{len(table) - len(wrong)} of {len(table)} rows match.", *wrong[:10])
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
