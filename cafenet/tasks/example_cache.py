"""What a fixed model gave for each example, so that a later epoch need not run it again."""

from collections.abc import Callable, Sequence

import torch

from cafenet.tasks.batch import bytes_in
from supernet.tensors import Inputs

_MOST_BYTES = 1 << 27
_TOLERANCE = 0.02

Results = Sequence[torch.Tensor]
"""Each has a row for each example."""


class ExampleCache:
    """It knows an example by its content, so shuffling does no harm and augmentation only misses.

    It gives up for good once it is full without a hit, or if its first hit is not what the model
    gives, as where the examples of a batch affect each other.
    """

    def __init__(self) -> None:
        self._rows: dict[tuple[int, ...], Results] = {}
        self._multipliers: torch.Tensor | None = None
        self._bytes, self._is_open, self._is_proven = 0, True, False

    def results(self, inputs: Inputs, compute: Callable[[], Results]) -> Results:
        if not (keys := self._is_open and self._keys(inputs)):
            return compute()
        if all(key in self._rows for key in keys):
            rows = (self._rows[key] for key in keys)
            held = [torch.stack(each) for each in zip(*rows, strict=True)]
            if self._is_proven:
                return held
            self._is_proven = all(map(_are_close, held, results := compute()))
            is_useless = not self._is_proven
        else:
            results = compute()
            has_rows = all(each.shape[:1] == (len(keys),) for each in results)
            if fits := has_rows and self._bytes + bytes_in(results) <= _MOST_BYTES:
                self._bytes += bytes_in(results)
                self._rows.update(zip(keys, zip(*results, strict=True), strict=True))
            is_useless = not (fits or self._is_proven)
        if is_useless:
            self._rows, self._is_open = {}, False
        return results

    def _keys(self, inputs: Inputs) -> list[tuple[int, ...]]:
        """Empty unless all tensors have a row for each example."""
        tensors, size = inputs.tensors(), inputs.batch_size()
        is_plain = all(each.layout == torch.strided and not each.is_nested for each in tensors)
        if inputs.is_listed() or not is_plain or {each.shape[:1] for each in tensors} != {(size,)}:
            return []
        shapes = hash(tuple(each.shape[1:] for each in tensors))
        hashes = torch.stack([self._hashed(each) for each in tensors], dim=1)
        return [(shapes, *each) for each in hashes.tolist()]

    def _hashed(self, tensor: torch.Tensor) -> torch.Tensor:
        """A random linear map of each row's bits, modulo 2^64. It runs on the tensor's device."""
        rows = tensor.reshape(len(tensor), -1).contiguous()
        words = rows.view(torch.int32 if rows.element_size() >= 4 else torch.uint8)
        if self._multipliers is None or len(self._multipliers) < words.shape[1]:
            # A longer draw begins with the same numbers.
            generator = torch.Generator().manual_seed(0)
            drawn = torch.empty(words.shape[1], dtype=torch.int64).random_(generator=generator)
            self._multipliers = drawn.to(words.device)
        return (words * self._multipliers[: words.shape[1]]).sum(dim=1)


def _are_close(held: torch.Tensor, fresh: torch.Tensor) -> bool:
    return held.shape == fresh.shape and bool(
        (held - fresh).float().norm() <= _TOLERANCE * fresh.float().norm()
    )
