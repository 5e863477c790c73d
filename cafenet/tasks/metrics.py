"""Metrics over a whole set. The mean of each batch's metric is another number."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error
from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch
from cafenet.tasks.calls import IGNORED_LABEL, Caller, labels_of
from cafenet.tasks.head import arrays_in
from cafenet.tasks.loader import MOST_HELD_BYTES, Loader, bytes_in
from cafenet.tasks.objective import portable, upcast
from supernet.tensors import map_tensors, tensors_in

_WAY_OUT = "Give a torchmetrics object as metric=, or evaluate=, which go batch by batch."

Evaluate = Callable[[Any, Any], Any]


def is_stateful(metric: Any) -> bool:
    """As those of torchmetrics are."""
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


class Evaluator:
    """The user's `evaluate` or `metric` on `val`. Without either, the default for `model`."""

    def __init__(
        self, val: Loader, caller: Caller, metric: Any, evaluate: Evaluate | None, model: nn.Module
    ) -> None:
        self._val, self._caller, self._metric, self._evaluate = val, caller, metric, evaluate
        self._what = "evaluate(model, batches)" if evaluate else "The metric on `val`"
        own, labels = metric if evaluate is None else evaluate, labels_of(val.first)
        self.is_default, self.name = own is None, getattr(own, "__name__", type(own).__name__)
        if metric is not None and labels is None:
            raise InputError("metric(outputs, labels) finds no labels in `val`. Give evaluate=.")
        if own is None:
            self.name = "accuracy" if self._has_one_class_each(model) else "negative loss"
        if caller.augments and (metric is not None or self.name == "accuracy"):
            warnings.warn(
                "batch_loss changes the inputs at random, so the metric calls the model without "
                "it. If the inputs need its other steps, give evaluate=.",
                stacklevel=2,
            )

    def __call__(self, model: nn.Module) -> float:
        with as_input_error(f"{self._what} fails", Exception), seeded(0), torch.no_grad():
            if self._evaluate:
                model.eval()
                value = self._evaluate(model, self._val.as_given())
            elif self.is_default:
                measure = self._accuracy if self.name == "accuracy" else self._negative_loss
                value = measure(self._caller.eval_mode(model))
            else:
                measure = self._batch_by_batch if is_stateful(self._metric) else self._at_once
                value = measure(self._caller.eval_mode(model))
        model.eval()
        with as_input_error(f"{self._what} must give one number, and not {value!r:.80}", Exception):
            return float(value)

    @torch.no_grad()
    def _has_one_class_each(self, model: nn.Module) -> bool:
        labels = labels_of(self._val.first)
        if not torch.is_tensor(labels) or labels.ndim != 1 or labels.is_floating_point():
            return False
        with as_input_error(f"{self._what} fails", Exception):
            outputs = self._caller.outputs(self._caller.eval_mode(model), upcast(self._val.first))
        shape = self._caller.head.of(outputs).shape if arrays_in(outputs) else ()
        return len(shape) == 2 and shape[0] == len(labels) and shape[1] > 1

    def _answers(self, model: nn.Module) -> Iterator[tuple[Any, Any]]:
        return ((self._caller.outputs(model, batch), labels_of(batch)) for batch in self._val)

    def _accuracy(self, model: nn.Module) -> float:
        right = total = 0
        for outputs, labels in self._answers(model):
            logits, labels = self._predictions(outputs), labels.long()
            right += int((logits.argmax(dim=1) == labels).sum())
            # A label that is no class, such as -100 or 255, marks an example to ignore.
            total += int(((labels >= 0) & (labels < logits.shape[1])).sum())
        return 100 * right / total

    def _negative_loss(self, model: nn.Module) -> float:
        total, terms = 0.0, 0
        for batch in self._val:
            count = _loss_terms(batch, self._caller.inputs(model, batch).batch_size())
            total += float(self._caller.forward(model, batch).loss) * count
            terms += count
        return -total / terms

    def _batch_by_batch(self, model: nn.Module) -> Any:
        metric = copy.deepcopy(self._metric)
        if isinstance(metric, nn.Module):
            for part in metric.to(self._val.device).modules():
                # Each rank sees the whole set, so summing over the ranks would count it again.
                vars(part)["distributed_available_fn"] = lambda: False
        metric.reset()
        for outputs, labels in self._answers(model):
            metric.update(upcast(self._predictions(outputs)), labels)
        return metric.compute()

    def _at_once(self, model: nn.Module) -> Any:
        answers: list[tuple[Any, Any]] = []
        size = 0
        for answer in self._answers(model):
            answers.append(answer)
            _check_joinable(answers[0], answer)
            if (size := size + bytes_in(answer)) > MOST_HELD_BYTES:
                raise InputError(
                    f"The outputs on `val` exceed the {MOST_HELD_BYTES >> 30} GB that are joined "
                    f"for a metric function. {_WAY_OUT}"
                )
        outputs, labels = map(_joined, zip(*answers, strict=True))
        try:
            return portable(self._metric)(outputs, labels)
        except (AttributeError, TypeError):
            # A metric that is written for logits does not take the object that holds them.
            with suppress(Exception):
                return portable(self._metric)(self._predictions(outputs), labels)
            raise

    def _predictions(self, outputs: Any) -> torch.Tensor:
        if not arrays_in(outputs):
            raise InputError(
                "The model returns only a loss, which no metric takes. Give evaluate=."
            )
        return self._caller.head.of(outputs)


def _loss_terms(batch: Batch, examples: int) -> int:
    """How many terms the batch's mean loss has: its examples, or its tokens that are no padding."""
    labels = labels_of(batch)
    if not torch.is_tensor(labels):
        return examples
    if labels.dtype != torch.long:
        return labels.numel()
    counted = labels != IGNORED_LABEL
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if tokens is not None and tokens.shape == labels.shape and (tokens == labels)[counted].all():
        counted = counted[..., 1:]  # A causal language model predicts no first token.
    return int(counted.sum())


def _check_joinable(first: Any, tree: Any) -> None:
    shapes, usual = ([tuple(each.shape) for each in tensors_in(one)] for one in (tree, first))
    are_alike = [shape[1:] for shape in shapes] == [shape[1:] for shape in usual]
    if not are_alike or len({shape[0] for shape in shapes if shape}) > 1:
        raise InputError(
            f"Tensors of shape {usual[:3]} and {shapes[:3]} cannot be joined by example for a "
            f"metric function. {_WAY_OUT}"
        )


def _joined(trees: tuple[Any, ...]) -> Any:
    columns = list(zip(*map(tensors_in, trees), strict=True))
    if not columns:
        return list(chain.from_iterable(trees))
    tensors = (torch.cat(each) if each[0].ndim else torch.stack(each) for each in columns)
    return map_tensors(lambda _: next(tensors), trees[0])
