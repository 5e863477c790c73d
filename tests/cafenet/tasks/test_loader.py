"""Streams and loaders of all kinds: read within limits, mixed if sorted, and left as they were."""

import itertools
import time

import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
)

import cafenet
from cafenet.seeding import seeded
from cafenet.tasks.loader import Loader
from tests.cafenet.tasks.support import CPU, task_of
from tests.support import batches_of, blobs, mlp

LABELS = torch.arange(960) // 240
INPUTS = torch.stack([torch.arange(960.0), LABELS.float()], dim=1)
"""Each example holds its own number."""
pytestmark = pytest.mark.filterwarnings("ignore:The splits are on different scales")
DATA, FAIR = TensorDataset(INPUTS, LABELS), batches_of(INPUTS[::15], LABELS[::15], 64)


class Stream(IterableDataset):
    def __init__(self, make=lambda: iter(DATA)):
        self.make = make

    def __iter__(self):
        return self.make()


def numbers(batches):
    return sorted(int(number) for inputs, _ in batches for number in inputs[:, 0])


SORTED = {
    "list": lambda: batches_of(INPUTS, LABELS, 32),
    "loader": lambda: DataLoader(DATA, 32),
    "stream": lambda: DataLoader(Stream(), 32),
    "generator": lambda: iter(batches_of(INPUTS, LABELS, 32)),
}


@pytest.mark.parametrize("kind", SORTED)
def test_sorted_data_is_mixed_for_calibration_and_training(kind):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 4))
    for trains in (False, True):
        task = task_of(model, SORTED[kind](), FAIR, trains=trains)
        task.recalibrate(model, task.calibration)
        assert model[0].running_var[1] == pytest.approx(LABELS.float().var(), rel=0.5)
    epoch = list(task.training_batches(0, 0, (0, 1)))
    assert numbers(epoch) == list(range(960))
    assert min(len(labels.unique()) for _, labels in epoch) >= 3
    assert not task.is_sorted


def test_a_sorted_stream_that_is_too_long_to_mix_is_named(monkeypatch):
    monkeypatch.setattr("cafenet.tasks.loader._MOST_SCANNED_BATCHES", 20)
    with pytest.warns(UserWarning, match="sorted by its labels"):
        assert task_of(mlp(2, 4), SORTED["stream"](), FAIR).is_sorted


@pytest.mark.parametrize("wrap", [lambda make: make(), lambda make: DataLoader(Stream(make), None)])
def test_an_endless_stream_keeps_a_deadline_and_is_not_gathered(wrap):
    batches, drawn = blobs(), itertools.count()
    train = wrap(lambda: (batches[next(drawn) % 4] for _ in itertools.count()))
    task = task_of(mlp(8, 3), train, batches, seconds=0.5)
    assert task.batches_per_epoch(1) is None
    assert next(drawn) < 1100
    assert sum(1 for _ in itertools.islice(task.training_batches(0, 0, (0, 1)), 2000)) == 2000
    assert len(getattr(task.train.source, "head", ())) < 1100


@pytest.mark.parametrize("name", ["train", "val"])
def test_a_stream_that_must_end_and_does_not_is_refused(name, monkeypatch):
    monkeypatch.setattr("cafenet.tasks.loader._MOST_COUNTED_BATCHES", 50)
    given = {"train": blobs(), "val": blobs()}
    given[name] = DataLoader(Stream(lambda: itertools.cycle(blobs())), None)
    with pytest.raises(cafenet.InputError, match=f"`{name}` states no length"):
        task_of(mlp(8, 3), **given)


@pytest.mark.parametrize(("real", "read"), [(None, 4), (6, 6), (3, 3)])
def test_a_stated_length_ends_a_cycle_and_loses_no_batch_of_an_estimate(real, read):
    class Stated:
        def __len__(self):
            return 4

        def __iter__(self):
            return itertools.islice(itertools.cycle(blobs()), real)

    task = task_of(mlp(8, 3), Stated())
    assert sum(1 for _ in task.training_batches(0, 0, (0, 1))) == read


def test_an_unshuffled_loader_is_sampled_without_reading_it_and_by_the_deadline():
    class Files(Dataset):
        reads = 0

        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            self.reads += 1
            return torch.tensor([index]), 0

    loader = Loader(DataLoader(files := Files(), 10), "train", CPU)
    assert [int(x[0]) for x, _ in loader.sample(4, seed=0)] == [0, 250_000, 500_000, 750_000]
    assert files.reads <= 50
    assert len(loader.sample(4, seed=0, deadline=time.perf_counter())) == 1


def test_refilled_buffers_are_copied():
    class Refilling:
        def __iter__(self):
            inputs, labels = map(torch.empty_like, (INPUTS[:32], LABELS[:32]))
            return ((inputs.copy_(x), labels.copy_(y)) for x, y in SORTED["list"]())

    for source in (Refilling(), iter(Refilling())):
        assert numbers([each for each in Loader(source, "val", CPU).epoch()]) == list(range(960))  # noqa: C416


def test_each_part_is_told_the_epoch_and_left_as_it_was():
    class Counting(TensorDataset):
        def set_epoch(self, epoch):
            self.turn = epoch

    data, generator = Counting(INPUTS, LABELS), torch.Generator().manual_seed(5)
    data.turn, before = 7, generator.get_state()
    sampler = BatchSampler(RandomSampler(data, generator=generator), 32, False)
    loader = Loader(DataLoader(data, None, sampler=sampler), "train", CPU)
    with loader.borrowed():
        next(loader.epoch(0, 3))
        assert data.turn == 3
    assert data.turn == 7
    assert torch.equal(generator.get_state(), before)


def test_an_epoch_is_repeatable_and_seeds_only_at_its_start(monkeypatch):
    def noisy(rows):
        inputs, labels = torch.utils.data.default_collate(rows)
        return inputs + torch.rand(1), labels

    task, seeds = task_of(mlp(2, 4), DataLoader(DATA, 32, True, collate_fn=noisy), FAIR), []
    monkeypatch.setattr("cafenet.tasks.loader.seeded", lambda *p: seeds.append(p) or seeded(*p))

    def epoch(number):
        with seeded(number):
            return torch.cat([inputs for inputs, _ in task.training_batches(0, number, (0, 1))])

    first = epoch(1)
    assert len(seeds) <= 2
    assert not torch.equal(epoch(2), first)
    assert torch.equal(epoch(1), first)


def shuffling():
    return (DATA[index] for index in torch.randperm(960))


SPLIT = SORTED | {
    "shuffled": lambda: DataLoader(DATA, 32, True),
    "half": lambda: DataLoader(DATA, 32, sampler=SubsetRandomSampler(range(480))),
    "batch sampler": lambda: DataLoader(
        DATA, batch_sampler=BatchSampler(RandomSampler(DATA), 32, False)
    ),
    "distributed": lambda: DataLoader(DATA, 32, sampler=DistributedSampler(DATA, 1, 0)),
    "shuffling stream": lambda: DataLoader(Stream(shuffling), 32),
}


@pytest.mark.parametrize("kind", SPLIT)
def test_a_held_out_example_is_never_trained_on(kind):
    rest, held_out = Loader(SPLIT[kind](), "train", CPU).split(0.25, 96, seed=0)
    held, known = numbers(held_out.epoch()), set(range(480 if kind == "half" else 960))
    assert len(set(held)) == 96
    for epoch in (0, 1):
        trained = numbers(rest.epoch(1, epoch))
        assert set(trained).isdisjoint(held)
        assert set(trained) | set(held) == known


def test_data_in_memory_is_known_by_all_of_it():
    def digest(inputs, labels):
        sources = TensorDataset(inputs, labels), list(zip(inputs, labels.tolist(), strict=True))
        return [Loader(DataLoader(each, 8), "train", CPU).whole_digest() for each in sources]

    changed = LABELS.index_fill(0, torch.tensor([100]), 3)
    assert digest(INPUTS, LABELS) == digest(INPUTS.clone(), LABELS.clone())
    assert set(digest(INPUTS, LABELS)).isdisjoint(digest(INPUTS, changed))


def test_rows_that_can_be_iterated_are_batched_and_a_stream_leaves_no_batch_of_one():
    class Rows:
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return {"inputs": INPUTS[index], "labels": LABELS[index]}

        def __iter__(self):
            return map(self.__getitem__, range(64))

    assert Loader(Rows(), "train", CPU).first["inputs"].shape == (8, 2)
    stream = Stream(lambda: itertools.islice(DATA, 65))
    for name, sizes in (("train", [64]), ("val", [64, 1])):
        assert [len(labels) for _, labels in Loader(stream, name, CPU).epoch()] == sizes


def test_batches_that_are_moved_for_an_evaluation_still_have_their_data_set():
    examples = TensorDataset(torch.zeros(6, 2))
    batches = Loader(DataLoader(examples, 4), "val", torch.device("meta")).as_given()
    assert next(iter(batches))[0].is_meta
    assert batches.dataset is examples
