"""Order each group's channels by importance, for supernets that start from trained weights."""

from dataclasses import replace

import numpy as np
from torch import nn

from supernet.layout import Layout


def by_importance(model: nn.Module, layout: Layout) -> Layout:
    """Atoms with the largest weights first. No tensor moves, so the model computes the same.

    Each tensor that makes, scales or reads an atom adds that atom's norm relative to its mean.
    """
    importance = np.zeros(len(layout.kept([])))
    for name, parameter in model.named_parameters():
        if name.rpartition(".")[2] == "bias":
            continue
        for dim, axis in layout.tensors.get(name, ()):
            rows = parameter.detach().cpu().double().movedim(dim, 0)
            norms = rows.reshape(len(rows), -1).norm(dim=1).numpy()
            if norms.any():
                np.add.at(importance, layout.axes[axis], norms / norms.mean())
    orders = [order[np.argsort(-importance[order], kind="stable")] for order in layout.orders]
    return replace(layout, orders=tuple(orders))
