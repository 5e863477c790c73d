"""Momentum, orthogonalised by a Newton-Schulz iteration (Jordan et al., 2024).

torch's own takes only matrices and always computes in bf16, which many CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Sequence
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
        self, kernels: Sequence[nn.Parameter], lr: float, is_relative: bool = False
    ) -> None:
        super().__init__(kernels, {"lr": lr})
        self._is_relative = is_relative
        alike: dict[tuple[Any, ...], list[nn.Parameter]] = defaultdict(list)
        for kernel in kernels:
            shape = sorted(kernel.flatten(1).shape)
            # A GPU waits for launches, so there zeros pad like shapes to one.
            padded = (1 << (size - 1).bit_length() for size in shape)
            alike[kernel.dtype, *(shape if kernel.is_cpu else padded)].append(kernel)
        self._batches = [_Batch(members, key[1:]) for key, members in alike.items()]
        self._places = {
            kernel: place
            for batch in self._batches
            for kernel, place in zip(batch.kernels, batch.places, strict=True)
        }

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
        places = [self._places[kernel] for kernel in kernels]
        torch._foreach_mul_(momenta, _MOMENTUM)
        torch._foreach_add_(momenta, gradients)
        torch._foreach_copy_(places, torch._foreach_add(gradients, momenta, alpha=_MOMENTUM))
        for batch in self._batches:
            rates = group["lr"] * batch.sizes() if self._is_relative else group["lr"]
            torch.mul(orthogonalised(batch.matrices), rates, out=batch.matrices)
        torch._foreach_sub_(kernels, places)


class _Batch:
    """Room for the updates of `kernels`, each as a matrix of `shape`, which is wide."""

    def __init__(self, kernels: list[nn.Parameter], shape: tuple[int, ...]) -> None:
        self.kernels, self.matrices = kernels, kernels[0].new_zeros(len(kernels), *shape)
        self.places = []
        """Views of the matrices, in the kernels' shapes."""
        for kernel, matrix in zip(kernels, self.matrices, strict=True):
            outputs, inputs = kernel.flatten(1).shape
            corner = (matrix.T if outputs > inputs else matrix)[:outputs, :inputs]
            self.places.append(corner.view(kernel.movedim(1, -1).shape).movedim(-1, 1))
        ranks = [min(kernel.flatten(1).shape) for kernel in kernels]
        self._roots = self.matrices.new_tensor(ranks).sqrt()

    def sizes(self) -> torch.Tensor:
        """A typical singular value of each kernel."""
        sizes = torch.stack(torch._foreach_norm(list(self.kernels))) / self._roots
        return sizes.clamp(min=_LEAST_SIZE).view(-1, 1, 1)


def orthogonalised(batch: torch.Tensor) -> torch.Tensor:
    """Wide matrices with the same singular vectors, and singular values near 1.

    Each step multiplies a matrix by a polynomial of its Gram matrix. Those are small and square,
    so they are gathered into one factor, and the wide matrix takes part in only two products.
    """
    linear, cubic, quintic = _NEWTON_SCHULZ

    def polynomial(gram: torch.Tensor) -> torch.Tensor:
        terms = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        terms.diagonal(dim1=1, dim2=2).add_(linear)
        return terms

    batch = batch / (torch.linalg.matrix_norm(batch, keepdim=True) + 1e-7)
    gram = batch.bmm(batch.mT)
    factor = step = polynomial(gram)
    for _ in range(_NEWTON_SCHULZ_STEPS - 1):
        gram = step.bmm(gram).bmm(step)
        step = polynomial(gram)
        factor = step.bmm(factor)
    return factor.bmm(batch)
