"""Which of a model's outputs answers the labels, and where its classes are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cafenet.tasks.objective import class_dims
from supernet.tensors import tensors_in


def field_of(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def arrays_in(outputs: Any) -> list[torch.Tensor]:
    """The outputs that are no loss. The logits come first where they are named."""
    return [each for each in tensors_in([field_of(outputs, "logits"), outputs]) if each.ndim]


@dataclass(frozen=True)
class Head:
    index: int = 0
    """Among `arrays_in(outputs)`."""
    class_dims: tuple[int, ...] = ()
    """Those that may hold a score for each class. Two mean that no batch has told them apart."""

    @classmethod
    def find(cls, outputs: Any, labels: Any, read: Sequence[bool]) -> "Head":
        """`read` says which arrays the loss reads. The first of those that fits the labels wins."""
        arrays = arrays_in(outputs)
        indices = [index for index, is_read in enumerate(read) if is_read or not any(read)]
        size = labels.numel() if torch.is_tensor(labels) else None
        fitting = [i for i in indices if class_dims(arrays[i], labels) or arrays[i].numel() == size]
        if not (chosen := fitting or indices):
            return cls()
        return cls(chosen[0], class_dims(arrays[chosen[0]], labels))

    def after(self, outputs: Any, labels: Any) -> "Head":
        """A sequence may be as long as there are classes in one batch, and not in the next."""
        if len(self.class_dims) == 1 or not arrays_in(outputs):
            return self
        return Head(self.index, class_dims(self.of(outputs), labels) or self.class_dims)

    @property
    def class_dim(self) -> int | None:
        return self.class_dims[0] if len(self.class_dims) == 1 else None

    def of(self, outputs: Any) -> torch.Tensor:
        return arrays_in(outputs)[self.index]
