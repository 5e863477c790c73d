"""A user's batches, read repeatably and handed back as they were."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import count, islice
from os import PathLike
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from cafenet.errors import InputError, as_input_error
from cafenet.hashing import digest
from cafenet.runs.tensor_files import checksum
from cafenet.seeding import derive_seed, seeded
from cafenet.tasks.batch import Batch
from cafenet.tasks.values import value_range
from supernet.tensors import Inputs, map_tensors, sent, tensors_in

MOST_HELD_BYTES = 1 << 30

_MOST_SAMPLE_BYTES = 1 << 28
_USUAL_BATCH_SIZE = 64
_LEAST_STEPS_PER_EPOCH = 8
_MOST_ODD_BATCHES = 16
_END = object()


def bytes_in(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(tree))


def is_dataset(source: Any) -> bool:
    takes_indices = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return isinstance(source, Dataset) or (takes_indices and not isinstance(source, Iterable))


class Loader:
    """`name` is the argument that brought `source`. A data set gets batched."""

    def __init__(
        self, source: Any, name: str, device: torch.device, batch_size: int | None = None
    ) -> None:
        if is_dataset(source):
            source = _batched(source, batch_size, shuffle=name == "train")
        if not isinstance(source, Iterable) or isinstance(
            source, str | PathLike | Mapping | torch.Tensor
        ):
            raise InputError(
                f"`{name}` must be a DataLoader, another iterable of batches, or a Dataset, and "
                f"not a {type(source).__name__}."
            )
        self.given, self.device, self.source = source, device, _without_memory(source)
        self.name, self.is_one_shot = name, isinstance(source, Iterator)
        batch_sampler = getattr(source, "batch_sampler", None)
        parts = [source, getattr(source, "sampler", None), getattr(batch_sampler, "sampler", None)]
        generators = [getattr(part, "generator", None) for part in parts]
        self._generators = [each for each in generators if isinstance(each, torch.Generator)]
        self._samplers: list[Any] = [
            part
            for part in (*parts, batch_sampler)
            if hasattr(part, "set_epoch") and hasattr(part, "epoch")
        ]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards, the loader's generator and its sampler's epoch are as they were."""
        with ExitStack() as undo:
            for generator in self._generators:
                undo.callback(generator.set_state, generator.get_state())
            for sampler in self._samplers:
                undo.callback(sampler.set_epoch, sampler.epoch)
            yield

    def hold(self, examples: int | None = None) -> None:
        """Keep what a generator yields, or its first `examples`, since they are read again."""
        held, size, seen = [], 0, 0
        for batch in self.source:
            held.append(batch)
            size, seen = size + bytes_in(batch), seen + Inputs.of([batch]).batch_size()
            if examples and (seen >= examples or size > _MOST_SAMPLE_BYTES):
                break
            if size > MOST_HELD_BYTES:
                raise InputError(
                    f"`{self.name}` is a generator, which can be read only once, and it yields "
                    f"over the {MOST_HELD_BYTES >> 30} GB that are held. Give a DataLoader."
                )
        self.given = self.source = held

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch()

    def __len__(self) -> int:
        return self.length

    def as_given(self) -> Iterable[Batch]:
        """The user's own object, unless its batches are on another device."""
        with self._reading():
            is_there = all(
                each.device == self.device for each in tensors_in(next(iter(self.source)))
            )
        return self.given if is_there else self

    def epoch(self, seed: int = 0, epoch: int = 0) -> Iterator[Batch]:
        """The order and the random transforms follow from the arguments, not from the model."""
        for generator in self._generators:
            generator.manual_seed(derive_seed(seed, epoch))
        for sampler in self._samplers:
            sampler.set_epoch(epoch)
        with seeded(seed, epoch, "start"):
            batches = iter(self.source)
        for index in count():
            with seeded(seed, epoch, index):
                batch = next(batches, _END)
            if batch is _END:
                if index:
                    return
                raise InputError(
                    f"`{self.name}` yields no batch. It is empty, or it can be read only once; "
                    "a DataLoader with drop_last also needs one full batch."
                )
            yield self._moved(batch)

    @cached_property
    def first(self) -> Batch:
        with self._reading():
            return next(self.epoch())

    @cached_property
    def length(self) -> int:
        # A DataLoader has a length only if its data set has one.
        with suppress(TypeError):
            return len(self.source)
        with self._reading():
            return sum(1 for _ in self.epoch())

    @cached_property
    def is_repeatable(self) -> bool:
        return _digest(self.first) == _digest(self._first_again)

    @cached_property
    def fingerprint(self) -> str | None:
        """Of the first batch's tensors, but for those that change from one reading to the next."""
        pairs = zip(tensors_in(self.first), tensors_in(self._first_again), strict=False)
        steady = [first for first, again in pairs if _digest(first) == _digest(again)]
        return _digest(steady) if steady else None

    def contents(self, sample: Sequence[Batch] = ()) -> str | None:
        """A digest of all that can be read again cheaply: a whole list, or else the `sample`."""
        if not self.is_repeatable:
            return self.fingerprint
        return _digest(self.source if isinstance(self.source, Sequence) else [self.first, *sample])

    def summary(self) -> str:
        parts = (f"{tuple(each.shape)} {value_range(each)}" for each in self.plain_tensors()[:4])
        size = ""
        with suppress(TypeError):
            size = f" has {len(self.source):,} batches, and"
        return f"`{self.name}`{size} begins with {'; '.join(parts)}."

    def plain_tensors(self) -> list[torch.Tensor]:
        """Those of the first batch that have a least and a greatest value."""
        tensors = tensors_in(self.first)
        return [
            each for each in tensors if each.numel() and not (each.is_complex() or each.is_sparse)
        ]

    def odd_batches(self) -> list[Batch]:
        """Those that a sample is likely to miss: a last one of size 1, a list's other shapes."""
        source = self.source
        if isinstance(source, Sequence):
            by_shape = {tuple(each.shape for each in tensors_in(batch)): batch for batch in source}
            return list(map(self._moved, list(by_shape.values())[-_MOST_ODD_BATCHES:]))
        if type(source) is not DataLoader or isinstance(source.dataset, IterableDataset):
            return []
        sampler: Any = source.sampler
        if source.drop_last or not (source.batch_size and isinstance(sampler, Sized)):
            return []
        if len(sampler) % source.batch_size != 1:
            return []
        options = {key: getattr(source, key) for key in ("collate_fn", "worker_init_fn")}
        with self._reading():
            alone = DataLoader(
                source.dataset,
                sampler=[next(iter(source.sampler))],
                num_workers=min(1, source.num_workers),
                **options,
            )
            return list(map(self._moved, alone))

    def sample(self, batches: int, seed: int) -> list[Batch]:
        """Evenly spaced where nothing shuffles, because such data is often sorted by class."""
        batches = min(batches, max(2, _MOST_SAMPLE_BYTES // max(1, bytes_in(self.first))))
        is_ordered = isinstance(self.source, Sequence) or (
            isinstance(getattr(self.source, "sampler", None), SequentialSampler)
        )
        stride = max(1, self.length / batches) if is_ordered else 1
        wanted = {int(number * stride) for number in range(batches)}
        with self._reading():
            read = enumerate(islice(self.epoch(seed, 0), max(wanted) + 1))
            return [batch for index, batch in read if index in wanted]

    @cached_property
    def _first_again(self) -> Batch:
        with self._reading():
            return next(self.epoch())

    def _moved(self, batch: Batch) -> Batch:
        return map_tensors(lambda tensor: sent(tensor, self.device), batch)

    def _reading(self) -> Any:
        return as_input_error(f"Cannot read `{self.name}`", Exception)


def _without_memory(source: Any) -> Any:
    """Persistent workers would carry their random state from one epoch into the next."""
    if not getattr(source, "persistent_workers", False):
        return source
    source = copy.copy(source)
    vars(source).update(persistent_workers=False, _iterator=None)
    return source


def _batched(dataset: Any, batch_size: int | None, shuffle: bool) -> Iterable[Batch]:
    """Stored runs know their data by these batches, so other default sizes need a migration."""
    if isinstance(dataset, IterableDataset):
        return DataLoader(dataset, batch_size or _USUAL_BATCH_SIZE)
    if not (size := len(dataset)):
        return []
    batch_size = batch_size or min(_USUAL_BATCH_SIZE, max(8, size // _LEAST_STEPS_PER_EPOCH))
    # Batch norm cannot train on a last batch of one.
    is_one_left = shuffle and size > batch_size and size % batch_size == 1
    return DataLoader(dataset, batch_size, shuffle, drop_last=is_one_left)


def _digest(batch: Batch) -> str:
    tensors = [tensor.detach().cpu() for tensor in tensors_in(batch)]
    dense = [each.to_dense().contiguous() for each in tensors]
    return digest(
        [tuple(each.shape) for each in dense], checksum({str(n): t for n, t in enumerate(dense)})
    )
