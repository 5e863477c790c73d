"""What users give as batches: data sets, DataLoaders and streams, and what can be made of each."""

import copy
import os
import random
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
)

from cafenet.tasks.batch import Batch, cloned, labels_of

_USUAL_BATCH_SIZE = 64
_LEAST_STEPS_PER_EPOCH = 8
_PARTS = ("sampler", "batch_sampler", "dataset", "datasets", "base_dataloader")
_WORKER_OPTIONS = (
    *("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "pin_memory", "timeout"),
)


def is_dataset(source: Any) -> bool:
    """Whether it holds examples, and not batches."""
    if isinstance(source, Dataset) or hasattr(source, "column_names"):
        return True
    takes_indices = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if not takes_indices or isinstance(source, Sequence | Mapping | torch.Tensor | np.ndarray):
        return False
    with suppress(LookupError):
        return not isinstance(source, Iterable) or np.ndim(_label_of(source[0])) == 0
    return False


def _label_of(item: Any) -> Any:
    label = labels_of(item)
    return label if isinstance(label, int | float | np.generic | torch.Tensor) else []


def batched(dataset: Any, batch_size: int | None, shuffle: bool) -> Iterable[Batch]:
    """Stored runs know their data by these batches, so other default sizes need a migration."""
    if hasattr(dataset, "column_names") and hasattr(dataset, "with_format"):
        # Hugging Face's rows hold lists, and their Trainer also takes "label" for "labels".
        if {"label", "labels"} & set(dataset.column_names or ()) == {"label"}:
            dataset = dataset.rename_column("label", "labels")
        if not getattr(dataset, "format", {}).get("type"):
            dataset = dataset.with_format("torch")
    if isinstance(dataset, IterableDataset):
        return DataLoader(dataset, batch_size or _USUAL_BATCH_SIZE)
    if not (size := len(dataset)):
        return []
    batch_size = batch_size or min(_USUAL_BATCH_SIZE, max(8, size // _LEAST_STEPS_PER_EPOCH))
    # Batch norm cannot train on a last batch of one.
    is_one_left = shuffle and size > batch_size and size % batch_size == 1
    return DataLoader(dataset, batch_size, shuffle, drop_last=is_one_left)


def parts_of(source: Any) -> list[Any]:
    """The source, its samplers and its data sets. Any of them may have a generator or an epoch."""
    parts = [source]
    for part in parts:
        for inner in (getattr(part, "__dict__", {}).get(name) for name in _PARTS):
            is_several = isinstance(inner, list) and inner and isinstance(inner[0], Dataset)
            for each in inner if is_several else [inner]:  # type: ignore[union-attr]
                if each is not None and not any(each is known for known in parts):
                    parts.append(each)
    return parts


def without_persistent_workers(source: Any) -> Any:
    """They would carry their random state from one epoch into the next."""
    if not getattr(source, "persistent_workers", False):
        return source
    source = copy.copy(source)
    vars(source).update(persistent_workers=False, _iterator=None)
    return source


def is_indexable(source: Any) -> bool:
    """Whether it is a plain DataLoader that can be made to load any examples that we choose."""
    is_plain = type(source) is DataLoader and source.batch_sampler is not None
    return is_plain and not isinstance(source.dataset, IterableDataset)


def loader_like(source: DataLoader[Any], dataset: Any = None, **options: Any) -> DataLoader[Any]:
    """With the same collate function and workers."""
    kept = {name: getattr(source, name) for name in _WORKER_OPTIONS}
    return DataLoader(source.dataset if dataset is None else dataset, **kept | options)


def split_by_example(
    source: DataLoader[Any], share: float, at_most: int, seed: int
) -> tuple[DataLoader[Any], DataLoader[Any]]:
    """The rest is drawn by the user's sampler as before, which may know only some examples."""
    sampler: Any = source.sampler if source.batch_size else source.batch_sampler
    is_distributed = isinstance(sampler, DistributedSampler)
    if source.batch_size:
        known = range(len(source.dataset)) if is_distributed else sorted(set(map(int, sampler)))  # type: ignore[arg-type]
        chosen = random.Random(seed).sample(known, held_count(len(known), share, at_most))
        held_batches = np.array_split(chosen, -(-len(chosen) // source.batch_size))
    else:
        # Such a sampler may group examples that fit together, so its batches stay whole.
        drawn = list(sampler)
        count = held_count(len(drawn), share, at_most // len(drawn[0]))
        held_batches = random.Random(seed).sample(drawn, count)
    batches = [list(map(int, each)) for each in held_batches]
    held, held_out = (
        {i for each in batches for i in each},
        loader_like(source, batch_sampler=batches),
    )
    if not source.batch_size:
        return loader_like(source, batch_sampler=_Without(sampler, held)), held_out
    dataset = source.dataset
    if is_distributed:
        dataset = Subset(dataset, [index for index in known if index not in held])
        options = ("num_replicas", "rank", "shuffle", "seed", "drop_last")
        rest: Any = DistributedSampler(
            dataset, **{name: getattr(sampler, name) for name in options}
        )
    else:
        rest = _Without(sampler, held)
    size = source.batch_size
    # Batch norm cannot train on a last batch of one, and the user's loader may have had none.
    drop_last = len(rest) > size and (source.drop_last or len(rest) % size == 1)
    return loader_like(
        source, dataset, batch_size=size, sampler=rest, drop_last=drop_last
    ), held_out


def held_count(total: int, share: float, at_most: int) -> int:
    """At least one is held out, and at least one is left."""
    return max(1, min(round(total * share), at_most, total - 1))


class _Without(Sampler[Any]):
    """The indices of a sampler, or the lists of a batch sampler, without those that are `held`."""

    def __init__(self, sampler: Any, held: set[int]) -> None:
        self.sampler, self._held = sampler, held
        self._length = sum(1 for _ in self)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for drawn in self.sampler:
            if not np.ndim(drawn):
                yield from () if int(drawn) in self._held else (drawn,)
            elif len(rest := [i for i in drawn if int(i) not in self._held]) >= min(2, len(drawn)):
                yield rest


@dataclass
class Filtered:
    """The batches of a stream but for some positions. `read` always gives the same order."""

    read: Callable[[], Iterator[Batch]]
    skipped: range
    length: int | None

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The stream states no length.")
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        return (batch for index, batch in enumerate(self.read()) if index not in self.skipped)


@dataclass
class Continued:
    """A generator, which can be read only once: the batches that were kept, and then its rest."""

    rest: Iterator[Batch]
    head: list[Batch] = field(default_factory=list)
    keeps: bool = True
    """Whether what is read is added to the head."""

    def __iter__(self) -> Iterator[Batch]:
        yield from self.head
        is_spent = not self.keeps
        # `yield from` would close the generator along with a pass that ends early.
        for batch in self.rest:
            is_spent = False
            if self.keeps:
                self.head.append(cloned(batch))
            yield batch
        if is_spent:
            warnings.warn(
                f"`train` is a generator that has ended, so its first {len(self.head)} batches "
                "are used again. Give a DataLoader, or epochs=1.",
                stacklevel=2,
            )


def examples_in(dataset: Any) -> list[torch.Tensor]:
    """All that a data set holds in memory with an entry for each example, as tensors.

    What has another length may be a cache or a count, which reading changes.
    """
    size = None
    with suppress(TypeError, NotImplementedError):
        size = len(dataset)
    attributes = [dataset, *getattr(dataset, "__dict__", {}).values()]
    inner = (each.values() if isinstance(each, Mapping) else each for each in attributes)
    columns = [
        *attributes,
        *(c for each in inner if isinstance(each, tuple | ValuesView) for c in each),
    ]
    kinds = torch.Tensor | np.ndarray | list
    found = [
        c for c in columns if isinstance(c, kinds) and getattr(c, "ndim", 1) and len(c) == size
    ]
    # Hugging Face's data sets keep a digest of their own.
    return _as_tensors([found, getattr(dataset, "_fingerprint", None)])


def _as_tensors(tree: Any) -> list[torch.Tensor]:
    """Its numbers, arrays and text. Absolute paths are left out, since a folder may move."""
    tensors, numbers, pending = [], [], [tree]
    while pending:
        part = pending.pop()
        if isinstance(part, tuple | list | Mapping):
            pending += part.values() if isinstance(part, Mapping) else part
        elif isinstance(part, int | float | np.number):
            numbers.append(float(part))
        elif isinstance(part, str) and not os.path.isabs(part):
            numbers.append(zlib.crc32(part.encode(errors="replace")))
        elif torch.is_tensor(part):
            tensors.append(part)
        elif isinstance(part, np.ndarray) and not (
            isinstance(part, np.memmap) or part.dtype.hasobject
        ):
            numbers.append(zlib.crc32(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data))
    return [*tensors, torch.tensor(numbers, dtype=torch.float64)]
