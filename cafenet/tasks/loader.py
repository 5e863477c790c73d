"""A user's batches, read repeatably and handed back as they were."""

import math
import random
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import chain, count, islice, pairwise
from os import PathLike
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from cafenet.errors import InputError, as_input_error
from cafenet.hashing import digest
from cafenet.runs.tensor_files import checksum
from cafenet.seeding import derive_seed, seeded
from cafenet.tasks import datasets
from cafenet.tasks.batch import (
    Batch,
    bytes_in,
    cloned,
    is_mixable,
    label_variety,
    labels_of,
    mixed,
    shapes_in,
    value_range,
)
from supernet.tensors import Inputs, map_tensors, sent, tensors_in

MOST_HELD_BYTES = 1 << 30

_MOST_SAMPLE_BYTES = 1 << 28
_MOST_ODD_BATCHES = 16
_MOST_COUNTED_BATCHES = 200_000
_MOST_SCANNED_BATCHES = 1024
_DIGESTED_BATCHES = 4
_LEAST_VARIETY = 0.5
_END = object()


def is_past(deadline: float | None) -> bool:
    return deadline is not None and time.perf_counter() > deadline


def are_sorted(batches: Sequence[Batch]) -> bool:
    variety = label_variety(batches)
    return variety is not None and variety < _LEAST_VARIETY


def _have_few_labels(batches: Sequence[Batch]) -> bool:
    labels = [labels_of(each) for each in batches]
    are_plain = all(torch.is_tensor(each) and each.ndim == 1 for each in labels)
    return are_sorted(batches) or (are_plain and len(torch.cat(labels).unique()) == 1)


class Loader:
    """`name` is the argument that brought `source`. A data set gets batched.

    A source with `is_sharded = True` yields this rank's share, draws from generators of its own,
    and never reuses a tensor.
    """

    def __init__(
        self, source: Any, name: str, device: torch.device, batch_size: int | None = None
    ) -> None:
        self._drops_single = name == "train" and isinstance(source, IterableDataset)
        self._is_batched_here = datasets.is_dataset(source)
        if self._is_batched_here:
            source = datasets.batched(source, batch_size, shuffle=name == "train")
        if not isinstance(source, Iterable) or isinstance(
            source, str | PathLike | Mapping | torch.Tensor
        ):
            raise InputError(
                f"`{name}` must be a DataLoader, another iterable of batches, or a Dataset, and "
                f"not a {type(source).__name__}."
            )
        if isinstance(source, Iterator):
            source = datasets.Continued(source)
        self.given, self.source = source, datasets.without_persistent_workers(source)
        self.name, self.device = name, device
        self.is_sharded = getattr(source, "is_sharded", False) is True
        self._count: int | None = None
        self._scanned = _MOST_SCANNED_BATCHES
        parts = datasets.parts_of(source)
        generators = [getattr(part, "generator", None) for part in parts]
        self._generators = [each for each in generators if isinstance(each, torch.Generator)]
        self._counting = [part for part in parts if callable(getattr(part, "set_epoch", None))]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards, the generators and epochs of the loader and its parts are as they were."""
        with ExitStack() as undo:
            for generator in self._generators:
                undo.callback(generator.set_state, generator.get_state())
            for part in self._counting:
                # The counter's name is anyone's choice.
                state = getattr(part, "__dict__", {})
                undo.callback(state.update, {k: v for k, v in state.items() if type(v) is int})
            for part in self._counting:
                if hasattr(part, "epoch"):
                    undo.callback(part.set_epoch, part.epoch)
            yield

    # Reading

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch()

    def __len__(self) -> int:
        return self.length

    def __bool__(self) -> bool:
        return True  # Or a stream would be counted for it.

    def epoch(self, seed: int = 0, epoch: int = 0, seeds_each: bool = True) -> Iterator[Batch]:
        """The order and the random transforms follow from the arguments, not from the model.

        Without `seeds_each`, what is drawn after the first batch comes from the global generators.
        """
        return map(self._moved, self._ended(self._read(self.source, seed, epoch, seeds_each)))

    def training_epoch(
        self, seed: int, epoch: int, *, seeds_each: bool, mixes: bool, may_be_endless: bool
    ) -> Iterator[Batch]:
        """On the host. If it `mixes`, each batch has examples from all over a sorted source."""
        source, generator = self.source, torch.Generator().manual_seed(derive_seed(seed, epoch))
        if mixes and datasets.is_indexable(source):
            order = RandomSampler(source.dataset, generator=generator)
            sampler = BatchSampler(order, source.batch_size, source.drop_last)
            source, mixes = datasets.loader_like(source, batch_sampler=sampler), False
        elif mixes and isinstance(source, Sequence):
            source = map(
                source.__getitem__, torch.randperm(len(source), generator=generator).tolist()
            )
        batches = self._read(source, seed, epoch, seeds_each)
        batches = batches if may_be_endless else self._ended(batches)
        return mixed(batches, self._window, generator) if mixes else batches

    def prefetched(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """On the device. On CUDA, the next batch travels while this one is in use."""
        if self.device.type != "cuda" or self.is_sharded:
            yield from map(self._moved, batches)
            return
        side, main = torch.cuda.Stream(self.device), torch.cuda.current_stream(self.device)

        def started(batch: Batch) -> tuple[Batch, torch.cuda.Event]:
            if any(each.is_cuda for each in tensors_in(batch)):
                return self._moved(batch), main.record_event()
            with torch.cuda.stream(side):
                return self._moved(batch), side.record_event()

        last: Any = None
        for (batch, arrival), _ in pairwise(chain(map(started, batches), [last])):
            main.wait_event(arrival)
            for tensor in tensors_in(batch):
                if tensor.layout == torch.strided:
                    # Else its memory could be refilled while the step still reads it.
                    tensor.record_stream(main)
            yield batch

    def as_given(self) -> Iterable[Batch]:
        """The user's own object, unless its batches are on another device."""
        with self._reading():
            first = next(self._read(self.source, 0, 0))
        return self.given if all(t.device == self.device for t in tensors_in(first)) else self

    @property
    def dataset(self) -> Any:
        """For an `evaluate` that gets this in place of a DataLoader, and counts its examples."""
        return self.given.dataset

    @property
    def is_one_shot(self) -> bool:
        """Whether it is a generator, of which all that is read is kept until `hold` is called."""
        return isinstance(self.source, datasets.Continued) and self.source.keeps

    @property
    def serves_once(self) -> bool:
        """Whether it is a generator that was too long to hold, and so has only one epoch."""
        return isinstance(self.source, datasets.Continued) and not self.source.keeps

    def hold(
        self, examples: int | None = None, deadline: float | None = None, whole: bool = False
    ) -> None:
        """Keep what a generator yields, or its first `examples`, since they are read again.

        With a `deadline`, the rest of a long one serves as it comes, unless it is needed `whole`.
        """
        source, size, seen = self.source, 0, 0
        with self._reading():
            for number, batch in enumerate(source, start=1):
                size, seen = size + bytes_in(batch), seen + Inputs.of([batch]).batch_size()
                is_ample = size > _MOST_SAMPLE_BYTES or is_past(deadline)
                is_ample |= bool(examples or deadline) and number >= _MOST_SCANNED_BATCHES
                if examples and seen >= examples and _have_few_labels(source.head):
                    examples = sys.maxsize  # It is sorted, so its beginning is no fair sample.
                if examples and (is_ample or seen >= examples):
                    break
                if deadline and not whole and is_ample:
                    source.keeps = False
                    return
                if size > MOST_HELD_BYTES or number > _MOST_COUNTED_BATCHES or is_past(deadline):
                    raise InputError(
                        f"`{self.name}` is a generator, which can be read only once, and it has "
                        f"not ended after {number:,} batches and {size >> 20:,} MB, which is all "
                        "that can be held. Give a DataLoader."
                    )
        self.given = self.source = source.head

    def unsharded(self) -> "Loader":
        """As a single process would have it, if the source can tell."""
        whole = self.is_sharded and getattr(self.source, "unsharded", None)
        return Loader(whole(), self.name, self.device) if whole else self

    @cached_property
    def first(self) -> Batch:
        with self._reading():
            return next(self.epoch())

    # Length

    @property
    def stated_length(self) -> int | None:
        # A DataLoader has a length only if its data set has one.
        with suppress(TypeError, NotImplementedError):
            return len(self.source)
        return None

    @property
    def length(self) -> int:
        return self.counted() if self.stated_length is None else self.stated_length

    def counted(self, deadline: float | None = None) -> int:
        """The number of batches, by reading them once."""
        if self._count is None:
            with self._reading():
                batches = self._ended(self._read(self.source, 0, 0, seeds_each=False), deadline)
                self._count = sum(1 for _ in batches)
        return self._count

    @cached_property
    def _cycles(self) -> bool:
        """A stream's length may be an estimate, but not one that is wrong by this much."""
        far = 2 * self.length + 64
        return any(True for _ in islice(self._read(self.source, 0, 0), far, far + 1))

    # Samples

    @property
    def can_mix(self) -> bool:
        """Whether a batch can be given examples from all over it. A long stream's cannot."""
        if datasets.is_indexable(self.source):
            return self._is_sequential
        fits = isinstance(self.source, Sequence) or (self._count or math.inf) <= self._window
        return fits and is_mixable(self.first)

    @property
    def has_own_order(self) -> bool:
        """Whether a sampler chooses the examples, so that batches of one class are meant."""
        is_sampled = isinstance(self.source, DataLoader) and not (
            self._is_sequential or isinstance(self.source.dataset, IterableDataset)
        )
        return is_sampled or self.is_sharded

    def sample(self, batches: int, seed: int, deadline: float | None = None) -> list[Batch]:
        """Evenly spaced where nothing shuffles, because such data is often sorted by class."""
        batches, source = min(batches, self._most_sampled), self.source
        is_ordered = isinstance(source, Sequence) or self._is_sequential
        stride = max(1, self.length / batches) if is_ordered else 1
        numbers = sorted({int(number * stride) for number in range(batches)})
        if isinstance(source, Sequence) or (is_ordered and datasets.is_indexable(source)):
            numbers = numbers[: self.length]
            # In this order, those that are read by the deadline are spread too.
            numbers = numbers[:1] + random.Random(0).sample(numbers[1:], len(numbers) - 1)
            read = zip(numbers, self._picked(numbers, seed), strict=True)
        else:
            read = enumerate(islice(self.epoch(seed, 0), numbers[-1] + 1))  # type: ignore[assignment]
        found = {}
        with self._reading():
            for number, batch in read:
                if number in numbers:
                    found[number] = batch
                if is_past(deadline):
                    break
        return [found[number] for number in sorted(found)]

    def spread(self, batches: int, seed: int, deadline: float | None = None) -> list[Batch]:
        """As `sample`. A stream that begins with few labels is read on, and sampled throughout."""
        kept = self.sample(batches, seed, deadline)
        is_spaced = isinstance(self.source, Sequence | datasets.Continued) or self._is_sequential
        if is_spaced or self.has_own_order or not _have_few_labels(kept):
            return kept
        wanted, kept, stride = len(kept), [], 1
        with self._reading():
            for number, batch in enumerate(self.epoch(seed, 0)):
                kept += [] if number % stride else [batch]
                if len(kept) == 2 * wanted:
                    kept, stride = kept[::2], 2 * stride
                if number >= _MOST_SCANNED_BATCHES or (len(kept) >= wanted and is_past(deadline)):
                    self._scanned = number + 1
                    break
            else:
                self._count = number + 1
        return [kept[number * len(kept) // wanted] for number in range(wanted)]

    def odd_batches(self) -> list[Batch]:
        """Those that a sample is likely to miss: a last one of size 1, a list's other shapes."""
        source = self.source
        if isinstance(source, Sequence):
            by_shape = {tuple(shapes_in(batch)): batch for batch in source}
            del by_shape[tuple(shapes_in(source[0]))]
            return list(map(self._moved, list(by_shape.values())[-_MOST_ODD_BATCHES:]))
        if not datasets.is_indexable(source) or source.drop_last or not source.batch_size:
            return []
        sampler: Any = source.sampler
        if not hasattr(sampler, "__len__") or len(sampler) % source.batch_size != 1:
            return []
        with self._reading(), seeded(0):
            first, workers = next(iter(sampler)), min(1, source.num_workers)
            alone = datasets.loader_like(source, sampler=[first], num_workers=workers)
            return list(map(self._moved, alone))

    def split(self, share: float, at_most_examples: int, seed: int) -> tuple["Loader", "Loader"]:
        """The rest, and a held-out part, which has none of its examples."""
        if self.is_one_shot:
            self.hold()
        source, size = self.source, max(1, Inputs.of([self.first]).batch_size())
        most, total = max(1, at_most_examples // size), self.stated_length
        rest: Iterable[Batch]
        held: Iterable[Batch]
        if datasets.is_indexable(source):
            self._start(seed, 0)
            with self._reading(), seeded(seed):
                rest, held = datasets.split_by_example(source, share, at_most_examples, seed)
        elif isinstance(source, Sequence):
            amount = datasets.held_count(len(source), share, most)
            chosen = set(random.Random(seed).sample(range(len(source)), amount))
            rest = [batch for number, batch in enumerate(source) if number not in chosen]
            held = [source[number] for number in sorted(chosen)]
        else:
            if not self.is_repeatable:
                warnings.warn(
                    f"`{self.name}` gives other batches each time, whatever the seed, so held-out "
                    "examples may also be trained on. Give a DataLoader over a Dataset.",
                    stacklevel=2,
                )
            # Only its position tells a batch again, so every epoch is read in one order.
            amount = min(
                self._most_sampled, datasets.held_count(total, share, most) if total else most
            )
            stride = max(2, min(round(1 / share), (total or _MOST_SCANNED_BATCHES) // amount))
            skipped = range(0, amount * stride, stride)

            def read() -> Iterator[Batch]:
                return self._ended(self._read(source, seed, 0))

            with self._reading():
                held = list(islice(read(), 0, skipped[-1] + 1, stride))
            rest = datasets.Filtered(read, skipped, total and total - len(held))
        return Loader(rest, self.name, self.device), Loader(held, "held-out", self.device)

    # Identity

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

    def whole_digest(self) -> str:
        """Also of its length, and of all the examples that it holds in memory."""
        if isinstance(self.source, Sequence):
            return digest(self.contents())
        # First, so that any order or buffer that it keeps is always in the same state.
        contents = self.contents(self.sample(_DIGESTED_BATCHES, seed=0))
        held = map(
            datasets.examples_in, datasets.parts_of(self.source) if self.is_repeatable else ()
        )
        return digest(contents, self.stated_length, *map(_digest, held))

    def summary(self) -> str:
        parts = (f"{tuple(each.shape)} {value_range(each)}" for each in self.plain_tensors()[:4])
        size = "" if self.stated_length is None else f" has {self.stated_length:,} batches, and"
        return f"`{self.name}`{size} begins with {'; '.join(parts)}."

    def plain_tensors(self) -> list[torch.Tensor]:
        """Those of the first batch that have a least and a greatest value."""
        tensors = tensors_in(self.first)
        return [
            each for each in tensors if each.numel() and not (each.is_complex() or each.is_sparse)
        ]

    @cached_property
    def _first_again(self) -> Batch:
        with self._reading():
            return next(self.epoch())

    @property
    def _is_sequential(self) -> bool:
        source = self.source
        has_batch_sampler = datasets.is_indexable(source) and not source.batch_size
        return (
            isinstance(getattr(source, "sampler", 0), SequentialSampler) and not has_batch_sampler
        )

    @property
    def _most_sampled(self) -> int:
        return max(2, _MOST_SAMPLE_BYTES // max(1, bytes_in(self.first)))

    @property
    def _window(self) -> int:
        """How many batches are mixed at once."""
        return min(self._scanned, self._most_sampled)

    def _start(self, seed: int, epoch: int) -> None:
        for generator in self._generators:
            generator.manual_seed(derive_seed(seed, epoch))
        for part in self._counting:
            part.set_epoch(epoch)

    def _read(self, source: Any, seed: int, epoch: int, seeds_each: bool = True) -> Iterator[Batch]:
        self._start(seed, epoch)
        with seeded(seed, epoch, "start"):
            batches = iter(source)
        seeds_each = seeds_each and not self.is_sharded
        for index in count():
            with seeded(seed, epoch, index) if seeds_each or not index else nullcontext():
                batch = next(batches, _END)
            if batch is _END:
                if index:
                    return
                raise InputError(
                    f"`{self.name}` yields no batch. It is empty, or it can be read only once; "
                    "a DataLoader with drop_last also needs one full batch."
                )
            # Batch norm cannot train on a last batch of one, which the user did not ask for.
            is_single = self._drops_single and index and Inputs.of([batch]).batch_size() == 1
            if not (is_single and self.source.batch_size > 1):
                yield self._unshared(batch)

    def _unshared(self, batch: Batch) -> Batch:
        """A fast loader may refill the same tensors for each batch."""
        source = self.source
        is_collated = type(source) is DataLoader and source.collate_fn is default_collate
        is_fresh = self.is_sharded or is_collated or isinstance(source, list | tuple)
        return batch if is_fresh else cloned(batch)

    def _ended(self, batches: Iterator[Batch], deadline: float | None = None) -> Iterator[Batch]:
        """A loader that goes round and round is ended at the length that it states, or refused."""
        stated = self.stated_length
        for index, batch in enumerate(batches):
            if index == stated and self._cycles:
                return
            if stated is None and (index >= _MOST_COUNTED_BATCHES or is_past(deadline)):
                limit = " Or give a time_limit." if self.name == "train" else ""
                raise InputError(
                    f"`{self.name}` states no length, and has not ended after {index:,} batches. "
                    f"Give it an end or a __len__.{limit}"
                )
            yield batch

    def _picked(self, numbers: list[int], seed: int) -> Iterator[Batch]:
        """These batches of an unshuffled source, without reading those between them."""
        source = self.source
        if isinstance(source, Sequence):
            yield from (self._moved(self._unshared(source[number])) for number in numbers)
            return
        self._start(seed, 0)
        indices, size = range(len(source.dataset)), source.batch_size
        chosen = [list(indices[number * size : (number + 1) * size]) for number in numbers]
        with seeded(seed, 0, "start"):
            batches = iter(datasets.loader_like(source, batch_sampler=chosen))
        for number in numbers:
            with seeded(seed, 0, number):
                batch = next(batches)
            yield self._moved(self._unshared(batch))

    def _moved(self, batch: Batch) -> Batch:
        return map_tensors(partial(sent, device=self.device), batch)

    def _reading(self) -> Any:
        how = " by stacking its examples (a DataLoader with a collate_fn can pad them)"
        return as_input_error(f"Cannot read `{self.name}`{how * self._is_batched_here}", Exception)


def _digest(tree: Any) -> str:
    tensors = [tensor.detach().cpu().to_dense() for tensor in tensors_in(tree)]
    return digest(shapes_in(tensors), checksum({str(n): each for n, each in enumerate(tensors)}))
