"""A layer as a matrix product, and the ridge regression of that matrix.

All matrices are batched over the groups of a grouped convolution.
"""

import torch
import torch.nn.functional as F

from supernet.devices import in_float64
from supernet.pruning.hooks import Reading

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_INPUT_DIMS = {
    **dict.fromkeys(("linear", *_CONVOLUTIONS), 1),
    **dict.fromkeys(("addmm", "matmul", "mm", *_TRANSPOSED), 0),
}
_LEAST_RIDGE = 1e-6
_RIDGE = 0.1
_RIDGE_OF_NOISE = 3.0


def input_dim(reading: Reading, weight: torch.Tensor) -> int | None:
    """The weight's dimension that meets the inputs. None for a call that cannot be refitted."""
    name = reading.name
    if name in _TRANSPOSED and reading.arg(6, "groups", 1) > 1:
        return None
    if "conv" not in name and (weight.ndim != 2 or reading.reader.dim != -1):
        return None
    return _INPUT_DIMS.get(name)


def as_matrix(reading: Reading, weight: torch.Tensor) -> torch.Tensor:
    """(groups, inputs, outputs). A transposed convolution maps each pixel to a whole patch."""
    if not _INPUT_DIMS[reading.name]:
        return weight.flatten(1)[None]
    return weight.flatten(1).unflatten(0, (_groups(reading), -1)).mT


def as_weight(name: str, matrix: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return (matrix.mT if _INPUT_DIMS[name] else matrix).reshape(shape)


def input_rows(
    reading: Reading, kernel: torch.Size, index: tuple[torch.Tensor, ...]
) -> torch.Tensor:
    """(groups, rows, inputs), at the positions `index`."""
    rows = windows(reading, reading.activation.movedim(reading.reader.dim, -1), kernel)[index]
    return rows.flatten(1).unflatten(1, (_groups(reading), -1)).transpose(0, 1).float()


def windows(reading: Reading, tensor: torch.Tensor, kernel: torch.Size) -> torch.Tensor:
    """A view of (*positions, channels) as what each output reads: (*outputs, channels, *kernel)."""
    if reading.name not in _CONVOLUTIONS:
        return tensor

    def along(value: int | tuple[int, ...], axis: int) -> int:
        return value if isinstance(value, int) else value[axis % len(value)]

    stride, padding = reading.arg(3, "stride", 1), reading.arg(4, "padding", 0)
    dilation, first, pads = reading.arg(5, "dilation", 1), tensor.ndim - 1 - len(kernel), [0, 0]
    spans = [along(dilation, axis) * (size - 1) + 1 for axis, size in enumerate(kernel)]
    for axis, span in reversed(list(enumerate(spans))):
        if padding == "same":
            pads += [(span - 1) // 2, span // 2]
        else:
            pads += [0 if padding == "valid" else along(padding, axis)] * 2
    tensor = F.pad(tensor, pads)
    for axis, span in enumerate(spans):
        tensor = tensor.unfold(first + axis, span, along(stride, axis))
        tensor = tensor[..., :: along(dilation, axis)]
    return tensor


def _groups(reading: Reading) -> int:
    return reading.arg(6, "groups", 1) if reading.name in _CONVOLUTIONS else 1


class Ridge:
    """The least change of a matrix that explains the residuals, from rows that come in batches.

    If `is_noisy`, the inputs cannot explain most of them, and a close fit would learn the noise.
    """

    def __init__(self, is_noisy: bool = False) -> None:
        self._is_noisy = is_noisy
        self._inputs: list[torch.Tensor] = []
        self._residuals: list[torch.Tensor] = []
        self._sums: tuple[torch.Tensor, torch.Tensor] | None = None
        self._rows = 0

    def add(self, inputs: torch.Tensor, residuals: torch.Tensor) -> None:
        self._inputs.append(inputs)
        self._residuals.append(residuals)
        self._rows += inputs.shape[1]
        # Rows are held only while they are fewer than the Gram matrix's own.
        if self._rows > inputs.shape[2]:
            inputs, residuals = self._taken()
            if self._sums:
                self._sums[0].baddbmm_(inputs.mT, inputs)
                self._sums[1].baddbmm_(inputs.mT, residuals)
            else:
                self._sums = inputs.mT @ inputs, inputs.mT @ residuals

    def solve(self) -> torch.Tensor:
        if self._sums:
            return self._solved(*self._sums, len(self._sums[0][0]))
        inputs, residuals = self._taken()
        return inputs.mT @ self._solved(inputs @ inputs.mT, residuals, inputs.shape[2])

    def _taken(self) -> tuple[torch.Tensor, torch.Tensor]:
        taken = torch.cat(self._inputs, dim=1), torch.cat(self._residuals, dim=1)
        self._inputs, self._residuals = [], []
        return taken

    def _solved(self, gram: torch.Tensor, right: torch.Tensor, features: int) -> torch.Tensor:
        """The penalty grows as rows get scarce."""
        system = in_float64(gram)
        diagonal = system.diagonal(dim1=1, dim2=2)
        scarcity = features / self._rows
        strength = _LEAST_RIDGE + _RIDGE * scarcity**2 + self._is_noisy * _RIDGE_OF_NOISE * scarcity
        diagonal += (strength * diagonal.sum(dim=1, keepdim=True) / features).clamp(min=1e-30)
        factor, failed = torch.linalg.cholesky_ex(system)
        # Rounding in the sums can outweigh a slight penalty, and leave the matrix indefinite.
        sides = in_float64(right)
        solved = torch.linalg.solve(system, sides) if failed.any() else sides.cholesky_solve(factor)
        return solved.float().to(right.device)
