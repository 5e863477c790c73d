"""Momentum, orthogonalised by a Newton-Schulz iteration (Jordan et al., 2024).

torch's own takes only matrices and always computes in bf16, which many CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

_MOMENTUM = 0.75
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 3
# Of a typical singular value. A kernel of zeros must move too.
_LEAST_SIZE = 0.05


class Muon(torch.optim.Optimizer):
    """If `is_relative`, the rate is a share of each kernel's size, which varies once trained."""

    def __init__(
        self, kernels: Iterable[nn.Parameter], lr: float, is_relative: bool = False
    ) -> None:
        super().__init__(kernels, {"lr": lr})
        self._is_relative = is_relative

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        kernels = [kernel for kernel in group["params"] if kernel.grad is not None]
        if not kernels:
            return
        for kernel in kernels:
            if not self.state[kernel]:
                self.state[kernel]["momentum"] = torch.zeros_like(kernel)
        gradients = [kernel.grad for kernel in kernels]
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        torch._foreach_mul_(momenta, _MOMENTUM)
        torch._foreach_add_(momenta, gradients)
        updates = [
            update.movedim(1, -1)
            for update in torch._foreach_add(gradients, momenta, alpha=_MOMENTUM)
        ]
        matrices = orthogonalised([update.flatten(1) for update in updates])
        for kernel, update, matrix in zip(kernels, updates, matrices, strict=True):
            if self._is_relative:
                matrix *= (kernel.norm() / min(matrix.shape) ** 0.5).clamp(min=_LEAST_SIZE)
            kernel.add_(matrix.reshape(update.shape).movedim(-1, 1), alpha=-group["lr"])


def orthogonalised(matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """In batches of one shape. A GPU waits for launches, so there zeros pad like shapes to one."""
    wide = [each.T if each.shape[0] > each.shape[1] else each for each in matrices]
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, matrix in enumerate(wide):
        padded = tuple(1 << (size - 1).bit_length() for size in matrix.shape)
        alike[tuple(matrix.shape) if matrix.is_cpu else padded].append(index)
    for shape, indices in alike.items():
        batch = wide[indices[0]].new_zeros(len(indices), *shape)
        places = [
            slot[: wide[index].shape[0], : wide[index].shape[1]]
            for slot, index in zip(batch, indices, strict=True)
        ]
        for place, index in zip(places, indices, strict=True):
            wide[index] = place.copy_(wide[index])
        batch.copy_(_newton_schulz(batch))
    return [
        done.T if each.shape[0] > each.shape[1] else done
        for each, done in zip(matrices, wide, strict=True)
    ]


def _newton_schulz(batch: torch.Tensor) -> torch.Tensor:
    linear, cubic, quintic = _NEWTON_SCHULZ
    batch = batch / (torch.linalg.matrix_norm(batch, keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = batch @ batch.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        batch = torch.baddbmm(batch, polynomial, batch, beta=linear)
    return batch
