"""What users give as batches: data sets, DataLoaders and streams, and what can be made of each."""

import copy
import os
import random
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    if isinstance(source, Sequence | Mapping | torch.Tensor | np.ndarray):
        return False
    if isinstance(source, Dataset) or hasattr(source, "column_names"):
        return True
    if hasattr(source, "__getitem__") and hasattr(source, "__len__"):
        with suppress(Exception):
            return not isinstance(source, Iterable) or _is_example(source[0])  # type: ignore[index]
    return False


def _is_example(item: Any) -> bool:
    if isinstance(item, Mapping) and "input_ids" in item:
        return np.ndim(item["input_ids"]) == 1
    return (label := labels_of(item)) is not None and np.ndim(label) == 0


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
                "are used again. Give a DataLoader.",
                stacklevel=2,
            )


def examples_in(part: Any) -> list[torch.Tensor]:
    """All that a data set or a loader holds in memory for each of its examples, as tensors."""
    size = None
    with suppress(TypeError, NotImplementedError):
        size = len(part)
    columns = [part]
    for value in getattr(part, "__dict__", {}).values():
        is_table = isinstance(value, Mapping | tuple)
        inner = value.values() if isinstance(value, Mapping) else value
        columns += [value, *(inner if is_table else ())]

    def is_data(column: Any) -> bool:
        """Another list may be a cache or a log, which reading changes."""
        if isinstance(column, list | tuple):
            return len(column) == size and not any(each is None for each in column)
        is_array = isinstance(column, torch.Tensor | np.ndarray) and column.ndim > 0
        return is_array and len(column) >= (size or 2)

    # Hugging Face's data sets keep a digest of their own.
    return _as_tensors([*filter(is_data, columns), getattr(part, "_fingerprint", None)])


def _as_tensors(pending: list[Any]) -> list[torch.Tensor]:
    tensors, numbers = [], list[float]()
    while pending:
        part = pending.pop()
        if isinstance(part, tuple | list | Mapping):
            pending += part.values() if isinstance(part, Mapping) else part
        elif torch.is_tensor(part):
            tensors.append(part)
        elif isinstance(part, int | float | np.integer | np.floating):
            numbers.append(float(part))
        elif isinstance(part, str):
            # A file is known by its name alone, since its folder may move.
            text = os.path.basename(part) if re.search(r"\.\w{2,4}$", part) else part
            numbers.append(zlib.crc32(text.encode(errors="replace")))
        elif type(part) is np.ndarray and not part.dtype.hasobject:  # No memory map.
            numbers.append(zlib.crc32(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data))
    return [*tensors, torch.tensor(numbers, dtype=torch.float64)]
