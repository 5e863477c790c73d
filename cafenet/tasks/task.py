"""What is learnt: two loaders, a loss, a metric over a whole set, and what the outputs mean."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from cafenet.hashing import digest
from cafenet.seeding import derive_seed, seeded
from cafenet.tasks.agreement import projection
from cafenet.tasks.batch import Batch, Forward, Model, Shard, cloned, mixed, pieces, upcast
from cafenet.tasks.calls import Caller
from cafenet.tasks.loader import Loader, are_sorted, is_past
from cafenet.tasks.metrics import Evaluator, mean_loss
from cafenet.tasks.outputs import Outputs
from supernet.pruning.importance import Probe
from supernet.statistics import recalibrate
from supernet.tensors import Inputs, aliased, copied, tensors_in, throwaway
from supernet.widened import as_stored

LEAST_CHECKED = 2
MOST_CHECKED = 16

_BATCHES_THAT_SHOW_AN_ORDER = 4
_BATCHES_THAT_SHOW_DAMAGE = 2
_LEAST_DAMAGE = 0.25


@dataclass
class Calibration:
    """A few training batches, from all over the set. They are read when they are first needed."""

    train: Loader
    count: int
    seed: int
    deadline: float | None = None

    @cached_property
    def batches(self) -> Sequence[Batch]:
        """Those of a sorted set are mixed, since batch norm takes each for a fair sample."""
        batches, generator = self._spread, torch.Generator().manual_seed(self.seed)
        return list(mixed(batches, len(batches), generator)) if self.is_sorted else batches

    @cached_property
    def is_sorted(self) -> bool:
        if self.train.has_own_order:
            return False
        if len(self._spread) >= _BATCHES_THAT_SHOW_AN_ORDER:
            return are_sorted(self._spread)
        return are_sorted(self.train.spread(_BATCHES_THAT_SHOW_AN_ORDER, self.seed, self.deadline))

    @cached_property
    def _spread(self) -> list[Batch]:
        return upcast(self.train.spread(self.count, self.seed, self.deadline))


@dataclass(frozen=True)
class Task:
    """`dry_run` makes one."""

    train: Loader
    model: nn.Module
    """A working copy of the original, which is only run, or shown to `batch_loss`."""
    caller: Caller
    evaluator: Evaluator
    calibrator: Calibration
    is_sharded: bool
    """Whether each rank's loader already has its own share."""
    reading_seconds: float | None
    """Under a time limit: how long a look at some batches may take."""
    original_loss: float
    """Its mean on the training batches that it was tried on."""
    original_metric: float | None = None
    """On all of `val`, if the original is trained."""
    evaluation_seconds: tuple[float, float] = (0.0, 0.0)
    """How long it took to measure that: in the model, and besides."""
    higher_is_better: bool = True
    dtype: torch.dtype | None = None
    """The original's, if it has 16 bits. `model` and the training batches have 32."""
    piece: int | None = None
    """Where nothing writes to the weights: the most examples of one pass with gradients."""

    @property
    def shares(self) -> bool:
        """Whether copies of the original use the memory of its matrices."""
        return self.piece is not None

    def copy(self, model: nn.Module) -> nn.Module:
        """To be run, and not trained."""
        return aliased(model) if self.shares else copied(model)

    @property
    def val(self) -> Loader:
        return self.evaluator.val

    @property
    def outputs(self) -> Outputs:
        return self.caller.outputs

    def on(
        self, train: Loader | None = None, val: Loader | None = None, label_smoothing: float = 0.0
    ) -> "Task":
        """The same objective on other loaders. Only the default cross-entropy is smoothed."""
        task = replace(self, caller=replace(self.caller, label_smoothing=label_smoothing))
        if train is not None:
            calibrator = replace(self.calibrator, train=train, deadline=None)
            is_sharded = train.is_sharded or (self.is_sharded and not self.train.is_sharded)
            task = replace(task, train=train, calibrator=calibrator, is_sharded=is_sharded)
        if val is not None:
            own = self.evaluator
            evaluator = Evaluator(val, own.caller, own.metric, own.evaluate)
            task = replace(task, evaluator=evaluator, original_metric=None)
        return task

    def with_default_metric(self) -> "Task":
        return replace(self, evaluator=Evaluator(self.val, self.evaluator.caller, None, None))

    # Calling the model

    def eval_mode(self, model: nn.Module) -> nn.Module:
        """Without noise, and with outputs that mean what those of training do."""
        return self.outputs.eval_mode(model)

    def forward(self, model: Model, batch: Batch) -> Forward:
        return self.caller.forward(model, batch)

    def inputs(self, model: Model, batch: Batch) -> Inputs:
        """What the model is given for `batch`, in its first call."""
        return self.caller.inputs(model, batch)

    @torch.no_grad()
    def calls(self, model: nn.Module, batch: Batch) -> list[Inputs]:
        """What it is given in each call that the loss makes."""
        if not self.caller.batch_loss:
            return [self.inputs(model, batch)]
        calls = []

        def noting(forward: Model, /, *args: Any, **kwargs: Any) -> Any:
            calls.append(cloned(Inputs(args, kwargs)))
            return forward(*args, **kwargs)

        with seeded(0):
            self.caller.loss_through(noting, self.eval_mode(throwaway(model)), batch)
        return calls

    def all_calls(self) -> Iterator[Inputs]:
        """Of the calibration batches, to be traced. `batch_loss` may also call other methods."""
        for batch in self.calibration:
            yield from self.calls(self.model, batch)
        if self.caller.batch_loss:
            yield from (Inputs((batch,), {}, through=self.forward) for batch in self.calibration)

    # Measuring

    @property
    def metric_name(self) -> str:
        return self.evaluator.name

    @property
    def is_accuracy(self) -> bool:
        return self.evaluator.is_accuracy

    @property
    def has_own_metric(self) -> bool:
        return not self.evaluator.is_default

    def evaluate(self, model: nn.Module) -> float:
        """The metric on all of `val`. It sets the modes, and leaves `model` in eval mode."""
        return self.evaluator(model)

    def drop(self, metric: float) -> float:
        """By how much it is worse than the original's."""
        return ((self.original_metric or 0.0) - metric) * (1 if self.higher_is_better else -1)

    def metric_on(self, model: Model, batches: Iterable[Batch]) -> float:
        """As of one set, and in the modes that `model` has."""
        return self.evaluator.on(model, batches)

    def loss_on(self, model: Model, batches: Iterable[Batch]) -> float:
        """As of one set, and in the modes that `model` has."""
        return mean_loss(self.caller, model, batches)

    def eval_loss(self, model: nn.Module, batches: Iterable[Batch]) -> float:
        """In `eval_mode`, and always with the same draws."""
        with seeded(0):
            return self.loss_on(self.eval_mode(model), batches)

    def damaged(self, seed: int = 0) -> nn.Module | None:
        """A copy with shuffled weights, if its loss shows that there was something to lose."""
        wreck, batches = copied(self.model), self.calibration[:_BATCHES_THAT_SHOW_DAMAGE]
        with seeded(seed), torch.no_grad():
            for weight in (each for each in wreck.parameters() if each.ndim > 1):
                for dim in (0, 1):
                    order = torch.randperm(weight.shape[dim]).to(weight.device)
                    weight.copy_(weight.index_select(dim, order))
        usual, loss = (self.eval_loss(each, batches) for each in (self.model, wreck))
        if loss <= usual + _LEAST_DAMAGE * abs(usual):
            return None
        return aliased(wreck, as_stored).to(self.dtype) if self.dtype else wreck

    def damaged_metric(self) -> float | None:
        """What is left of the metric without all that the original has learnt, if it has."""
        return None if (wreck := self.damaged()) is None else self.evaluate(wreck)

    # Calibrating

    @property
    def calibration(self) -> Sequence[Batch]:
        """Training batches, on which channels are judged and layers refitted."""
        return self.calibrator.batches

    def with_calibration(self, batches: Sequence[Batch]) -> "Task":
        calibrator = replace(self.calibrator)
        calibrator.batches, calibrator.is_sorted = batches, self.calibrator.is_sorted
        return replace(self, calibrator=calibrator)

    def probes(self, of_outputs: bool = False) -> list[Probe]:
        """Of the loss; or of a random projection of the outputs, which has a gradient anywhere."""

        def probed(number: int, model: nn.Module) -> torch.Tensor:
            model, batch = self.eval_mode(model), self.pieces[number]
            with seeded(number):
                if not self.outputs.has_labels:
                    return projection(self.caller.result(model, batch), batch, self.outputs)
                loss, outputs = self.forward(model, batch)
                floats = [t for t in tensors_in(outputs) if of_outputs and t.is_floating_point()]
                return sum(((each * torch.randn_like(each)).sum() for each in floats), loss)

        return [Probe(partial(probed, n), size) for n, size in enumerate(self._calibration_sizes)]

    def recalibrate(self, model: nn.Module, batches: Iterable[Batch]) -> None:
        """Estimate the batch-norm statistics anew."""
        inputs = (cloned(self.inputs(model, each)) for each in batches)
        with seeded(0):
            recalibrate(model, inputs, self.eval_mode)

    @cached_property
    def pieces(self) -> list[Batch]:
        """The calibration batches, with large ones split."""
        return [piece for batch in self.calibration for piece in pieces(batch, self.piece)]

    @cached_property
    def _calibration_sizes(self) -> list[int]:
        return [self.inputs(self.model, batch).batch_size() for batch in self.pieces]

    # Training

    @property
    def is_sorted(self) -> bool:
        """Whether each training batch holds few of the labels, and they cannot be mixed."""
        return self.calibrator.is_sorted and not self.train.can_mix

    def batches_per_epoch(self, ranks: int) -> int | None:
        """Under a time limit, a stream that states no length is not counted."""
        if self.reading_seconds and self.train.stated_length is None:
            return None
        return self.train.length // (1 if self.is_sharded else ranks)

    def training_batches(self, seed: int, epoch: int, shard: Shard) -> Iterator[Batch]:
        """After the first batch, random transforms draw from the global generators."""
        rank, ranks = shard
        is_dealt = ranks > 1 and not self.is_sharded
        batches = self.train.training_epoch(
            seed,
            epoch,
            # The ranks' own generators differ, and they must all read the same batches.
            seeds_each=is_dealt,
            mixes=self.calibrator.is_sorted,
            may_be_endless=bool(self.reading_seconds),
        )
        if is_dealt:
            batches = (turn[rank] for turn in zip(*[batches] * ranks, strict=False))
        if ranks > 1:
            # All ranks must take as many steps.
            batches = islice(batches, self.batches_per_epoch(ranks))
        return map(upcast, self.train.prefetched(batches))

    @cached_property
    def check_batches(self) -> list[Batch]:
        """For judging a training. The calibration's would flatter a network refitted to them."""
        deadline, read = self.look_deadline(), []
        with seeded(0):
            for batch in self.training_batches(derive_seed("safeguard"), 1, (0, 1)):
                read.append(batch)
                if len(read) == MOST_CHECKED or (len(read) >= LEAST_CHECKED and is_past(deadline)):
                    break
        return read

    def look_deadline(self) -> float | None:
        return self.reading_seconds and time.perf_counter() + self.reading_seconds / 2

    # What is stored

    def facts(self) -> dict[str, Any]:
        """For a model card, so that an evaluation reads the outputs alike."""
        return self.outputs.stored()

    def data_digest(self) -> str:
        return digest(self.train.whole_digest(), self.val.whole_digest())

    def released_data_digest(self, trains: bool = True) -> str:
        """What the folders of release 0.1 know their data by."""
        sample = upcast(self.train.sample(self.calibrator.count, self.calibrator.seed))
        length = self.train.length if trains else 0
        return digest(self.train.contents(sample), self.val.contents(), length)
