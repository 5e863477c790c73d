"""Metrics over a whole set. The mean of each batch's metric is another number."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error
from cafenet.seeding import seeded
from cafenet.tasks.agreement import agreement
from cafenet.tasks.batch import (
    IGNORED_LABEL,
    Batch,
    Model,
    bytes_in,
    joined,
    labels_of,
    shapes_in,
    upcast,
)
from cafenet.tasks.calls import Caller, Metric, detached_copy, guarded
from cafenet.tasks.loader import MOST_HELD_BYTES, Loader
from cafenet.tasks.outputs import arrays_in
from supernet.tensors import map_tensors, tensors_in

_WAY_OUT = "Give a torchmetrics object as metric=, or evaluate=, which go batch by batch."
_AGREEMENTS = {"classes": "top-1 agreement", "features": "cosine", "values": "R2"}

Evaluate = Callable[[Any, Any], Any]
Answer = tuple[Any, Batch]
"""What a model returned, and the batch for which it did."""


def is_stateful(metric: Any) -> bool:
    """As those of torchmetrics are."""
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


class Evaluator:
    """The user's `evaluate` or `metric` on `val`; or else the accuracy, the negative loss, or
    without labels the agreement with the original."""

    def __init__(self, val: Loader, caller: Caller, metric: Any, evaluate: Evaluate | None) -> None:
        self.val, self.caller, self.metric, self.evaluate = val, caller, metric, evaluate
        own, labels = metric if evaluate is None else evaluate, labels_of(val.first)
        if metric is not None and labels is None:
            raise InputError("metric(outputs, labels) finds no labels in `val`. Give evaluate=.")
        has_one_class_each = caller.outputs.kind == "classes" and getattr(labels, "ndim", 0) == 1
        self.is_default, self.is_accuracy = own is None, own is None and has_one_class_each
        self.name = getattr(own, "__name__", type(own).__name__)
        if own is None:
            self.name = "accuracy" if self.is_accuracy else "negative loss"
        self.is_agreement = own is None and caller.original is not None
        if self.is_agreement:
            self.name = _AGREEMENTS[caller.outputs.kind]
            self.is_accuracy = caller.outputs.kind == "classes"
        self._own = metric
        if metric is not None:
            self._own = (
                _local_copy(metric, val.device) if is_stateful(metric) else _portable(metric)
            )

    def __call__(self, model: nn.Module) -> float:
        """On all of `val`. It leaves `model` in eval mode."""
        if self.evaluate or self.is_agreement:
            model.eval()
        elif self.is_default:
            self.caller.outputs.eval_mode(model)
        else:
            self.caller.metric_mode(model)
        batches = self.val.as_given() if self.evaluate else self.val
        with seeded(0):
            value = self.on(model, batches)
        model.eval()
        return value

    @torch.no_grad()
    def on(self, model: Model, batches: Iterable[Batch]) -> float:
        """In the modes that `model` has."""
        what = "evaluate(model, batches)" if self.evaluate else "The metric on `val`"
        with as_input_error(f"{what} fails", Exception):
            if self.evaluate:
                value = self.evaluate(model, batches)
            elif self.is_agreement:
                value = agreement(
                    (self._beside(model, each) for each in batches), self.caller.outputs
                )
            elif self.is_default and not self.is_accuracy:
                value = -mean_loss(self.caller, model, batches)
            else:
                value = self.of((self.caller.result(model, batch), batch) for batch in batches)
        try:
            return float(value)
        except Exception as error:
            raise InputError(f"{what} must give one number, and not {value!r:.80}.") from error

    def of(self, answers: Iterable[Answer]) -> Any:
        if self.is_accuracy:
            return self._accuracy(answers)
        return self._batch_by_batch(answers) if is_stateful(self._own) else self._at_once(answers)

    def _beside(self, model: Model, batch: Batch) -> tuple[Any, Any, Batch]:
        targets = self.caller.targets(batch, for_metric=not getattr(model, "training", False))
        return self.caller.result(model, batch), targets, batch

    def _accuracy(self, answers: Iterable[Answer]) -> float:
        outputs, counts = self.caller.outputs, []
        for result, batch in answers:
            scores = self._prediction(result)
            counted = outputs.counted(scores, batch)
            right = (scores.argmax(dim=1) == labels_of(batch)) & counted & ~scores.isnan().any(1)
            counts.append(torch.stack([right, counted]).sum(dim=1))
        right_count, total = torch.stack(counts).sum(dim=0).tolist()
        return 100 * right_count / total if total else math.nan

    def _batch_by_batch(self, answers: Iterable[Answer]) -> Any:
        metric = self._own
        parts = list(filter(is_stateful, metric.modules())) if isinstance(metric, nn.Module) else []
        # A user's own `update` is written for the model's outputs as they are.
        packages = {each.update.__module__.partition(".")[0] for each in parts}
        metric.reset()
        for result, batch in answers:
            prediction, labels = upcast(self._prediction(result)), labels_of(batch)
            if packages == {"torchmetrics"} and torch.is_tensor(labels):
                prediction, labels = self._as_documented(parts, prediction, batch)
            metric.update(prediction, labels)
        return metric.compute()

    def _as_documented(
        self, parts: list[Any], prediction: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """torchmetrics wants the classes in dimension 1, except for text, and shifts no label."""
        outputs, labels = self.caller.outputs, labels_of(batch)
        names = [f"{each.update.__module__}.{type(each).__name__}" for each in parts]
        classifies = any(".classification." in name for name in names)
        if outputs.class_dim is None:
            labels = labels.long() if classifies else labels
            if classifies and (outputs.kind, outputs.mode) == ("binary", "eval"):
                # Logits that all lie between 0 and 1 would be taken for probabilities.
                prediction = prediction.sigmoid()
            is_column = prediction.shape == (*labels.shape, 1)
            return prediction[..., 0] if is_column else prediction, labels
        counted = outputs.counted(prediction, batch)
        scores = prediction.movedim(outputs.class_dim, -1)
        if outputs.shift:
            scores, labels, counted = scores[..., :-1, :], labels[..., 1:], counted[..., :-1]
        ignored = {getattr(each, "ignore_index", None) for each in parts}
        if not ignored.issuperset(labels[~counted].unique().tolist()):
            scores, labels = scores[counted], labels[counted]
        if any(".text." in name for name in names):
            return scores.reshape(1, -1, scores.shape[-1]), labels.reshape(1, -1).long()
        if scores.shape[-1] == 2 and any(".Binary" in name for name in names):
            return (scores if outputs.are_probabilities else scores.softmax(-1))[..., 1], labels
        if any(getattr(each, "input_format", None) == "index" for each in parts):
            return scores.argmax(dim=-1), labels
        return scores.movedim(-1, 1), labels

    def _at_once(self, answers: Iterable[Answer]) -> Any:
        held: list[tuple[Any, Any]] = []
        size = 0
        for result, batch in answers:
            held.append((result, labels_of(batch)))
            _check_joinable(held[0], held[-1])
            if (size := size + bytes_in(held[-1])) > MOST_HELD_BYTES:
                raise InputError(
                    f"The outputs on `val` exceed the {MOST_HELD_BYTES >> 30} GB that are joined "
                    f"for a metric function. {_WAY_OUT}"
                )
        results, labels = (
            joined(trees) if tensors_in(trees) else list(chain.from_iterable(trees))
            for trees in zip(*held, strict=True)
        )
        try:
            return self._own(results, labels)
        except (AttributeError, TypeError):
            # A metric that is written for logits does not take the object that holds them.
            with suppress(Exception):
                return self._own(self._prediction(results), labels)
            raise

    def _prediction(self, result: Any) -> torch.Tensor:
        if not arrays_in(result):
            raise InputError(
                "The model returns only a loss, which no metric takes. Give evaluate=."
            )
        return self.caller.outputs.prediction(result)


@torch.no_grad()
def mean_loss(caller: Caller, model: Model, batches: Iterable[Batch]) -> float:
    """Each batch weighs as many terms as its loss has: its examples, or its counted labels."""
    terms = []
    for batch in batches:
        loss, labels = upcast(caller.forward(model, batch).loss), caller.outputs.labels(batch)
        if labels is not None and labels.dtype == torch.long:
            count = (labels != IGNORED_LABEL).sum().to(loss)
        else:
            size = caller.inputs(model, batch).batch_size() if labels is None else labels.numel()
            count = torch.full_like(loss, size)
        terms.append(torch.stack([loss, count]))
    read = torch.stack(terms).tolist()
    total = sum(count for _, count in read)
    return sum(loss * count for loss, count in read if count) / total if total else math.nan


def _portable(metric: Metric) -> Metric:
    """As `guarded`. One that fails on a device, as scikit-learn's do, gets tensors on the CPU."""
    own = guarded(metric)

    def call(outputs: Any, labels: Any) -> Any:
        try:
            return own(outputs, labels)
        except (RuntimeError, TypeError):
            if tensors_in(outputs)[0].is_cpu:
                raise
            return own(*map_tensors(torch.Tensor.cpu, (outputs, labels)))

    return call


def _local_copy(metric: Any, device: torch.device) -> Any:
    """Each rank sees the whole set, so summing over the ranks would count it again."""
    metric = detached_copy(metric)
    for part in metric.to(device).modules() if isinstance(metric, nn.Module) else ():
        vars(part)["distributed_available_fn"] = lambda: False
    return metric


def _check_joinable(first: Any, tree: Any) -> None:
    shapes, usual = shapes_in(tree), shapes_in(first)
    are_alike = [shape[1:] for shape in shapes] == [shape[1:] for shape in usual]
    if not are_alike or len({shape[0] for shape in shapes if shape}) > 1:
        raise InputError(
            f"Tensors of shape {usual[:3]} and {shapes[:3]} cannot be joined by example for a "
            f"metric function. {_WAY_OUT}"
        )
