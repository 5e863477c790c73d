"""Tell whether a batch has labels, and without any, what the original's outputs are."""

import inspect
import re
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from cafenet.errors import InputError, as_input_error
from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch, Model, argument_of, is_bare, upcast
from cafenet.tasks.calls import Caller, has_labels
from cafenet.tasks.output_inference import fitted_caller
from cafenet.tasks.outputs import Outputs, features_in, field_of, named_answer, token_mask
from supernet.tensors import throwaway

_LABEL_KEYS = re.compile(r"(^|_)(labels?|targets?)(_|$)|^y$")
_CLASSIFIERS = re.compile(r"classif|logit|(^|\.)(fc|head|lm_head)$")
_TOLERANCE = 0.01
_PLAIN = Caller(None, None)


@torch.no_grad()
def lacks_labels(model: nn.Module, batch: Batch) -> bool:
    """It is a tensor, a tuple of one, or a mapping for which the model returns no loss."""
    if not isinstance(batch, Mapping):
        return is_bare(batch)
    try:
        inspect.signature(model.forward).bind(**batch)
    except ValueError:
        pass  # A scripted one has no signature.
    except TypeError as error:
        raise InputError(
            f"A mapping is given as model(**batch), and that fails: {error}. If the model takes "
            "the mapping itself, give batch_loss=, or make each batch (mapping,) or "
            "(mapping, labels)."
        ) from error
    has_run = False
    # Some models return their loss only in train mode. The trial of the loss reports a failure.
    for outputs in (Outputs(), Outputs(mode="train")):
        with suppress(Exception), seeded(0):
            result = _PLAIN.result(outputs.eval_mode(throwaway(model)), batch)
            if has_labels(batch, result):
                return False
            has_run = True
    return has_run


def imitating_caller(original: nn.Module, batch: Batch, trains: bool, kind: str = "auto") -> Caller:
    """It keeps `original` for the targets. `kind` is as `shrink.outputs`."""
    for key in filter(_LABEL_KEYS.search, batch if isinstance(batch, Mapping) else ()):
        warnings.warn(
            f"The model returns no loss, so {key!r} counts as no labels, and the original's "
            "outputs are the target. To learn from it, give batch_loss=.",
            stacklevel=2,
        )
    with as_input_error("The model fails on a batch without labels", Exception), seeded(0):
        outputs = _found(original.eval(), batch, kind)
    if trains:

        def total(model: Model, batch: Batch) -> Any:
            arrays = features_in(_PLAIN.result(model, batch))
            return sum(each.where(each.isfinite(), 0).mean() for each in arrays)

        # A head may decode in eval mode only, and the student must be taught what it gives.
        found = fitted_caller(Caller(None, total), original, batch, trains).outputs
        if found.mode == "train":
            outputs = replace(outputs, mode="train", resting=found.resting, are_probabilities=False)
    return Caller(None, None, outputs, original=original)


@torch.no_grad()
def _found(model: nn.Module, batch: Batch, kind: str) -> Outputs:
    ran: list[tuple[str, Any]] = []
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if torch.is_tensor(getattr(layer, "weight", None)) and layer.weight.ndim:
                note = layer.register_forward_hook(
                    lambda own, *_, name=name: ran.append((name, own))
                )
                hooks.enter_context(note)
        result = _PLAIN.result(model, batch)
    arrays, given = upcast(features_in(result)), argument_of(batch)
    if not arrays or _PLAIN.inputs(model, batch).is_listed():
        raise InputError(
            "Without labels, the model must return real numbers in shapes that its inputs decide, "
            "which a detector's boxes are not. Give labels, or batch_loss=."
        )
    if torch.is_tensor(given) and given.ndim == 1 and given.is_floating_point():
        raise InputError("A batch is one vector, so these are examples. Put them in a DataLoader.")
    name, last = ran[-1] if ran else ("", None)
    tables = [layer for _, layer in ran if isinstance(layer, nn.Embedding)]
    padding = tables[0].padding_idx if tables else None
    widths = {len(layer.weight) for _, layer in ran if layer not in tables}
    dims = [1, 1 if isinstance(last, nn.Conv1d | nn.BatchNorm1d) else -1, 1]
    for array in (each for each in reversed(arrays) if each.ndim > 1):
        usual, mask = dims[place := min(array.ndim, 4) - 2], token_mask(batch, padding)
        if array.shape[usual] not in widths and array.shape[-usual] in widths:
            dims[place] = -usual
        elif array.shape[usual] not in widths and mask is not None and mask.shape == array.shape:
            dims[place] = 0  # A score for each token.
    outputs = Outputs("features", has_labels=False, channel_dims=tuple(dims), padding_token=padding)

    scores, counted = outputs.vectors(arrays[0], batch)
    scores = scores[counted[..., 0]]
    if scores.shape[-1] == 1:
        return replace(outputs, kind="values")
    are_probabilities = bool(scores.min() >= 0) and _are_one(scores.sum(-1))
    if kind == "auto" and named_answer(result) is not None:
        kind = "features" if field_of(result, "logits") is None else "logits"
    elif kind == "auto":
        is_normalised = are_probabilities or _are_one(scores.exp().sum(-1))
        kind = "logits" if is_normalised or _seem_logits(scores, name, last) else "features"
    if kind == "features":
        return outputs
    dim = dims[min(arrays[0].ndim, 4) - 2] % arrays[0].ndim
    return replace(outputs, kind="classes", class_dim=dim, are_probabilities=are_probabilities)


def _seem_logits(scores: torch.Tensor, name: str, last: nn.Module | None) -> bool:
    """They come straight from a layer that is named as a classifier, or is sure of a class."""
    classes = scores.shape[-1]
    is_linear = isinstance(last, nn.Linear | _ConvNd) and len(last.weight) == classes
    is_raw = bool((scores != 0).all() or scores.min() < 0) and not _are_one(scores.norm(dim=-1))
    is_sure = bool(scores.softmax(-1).amax(-1).mean() > (1 + 1 / classes) / 2)
    return is_linear and is_raw and (is_sure or bool(_CLASSIFIERS.search(name)))


def _are_one(values: torch.Tensor) -> bool:
    return bool(((values - 1).abs() < _TOLERANCE).all())
