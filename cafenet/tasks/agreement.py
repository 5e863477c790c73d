"""Without labels: how far a model's outputs are from the original's, as a loss and as a metric."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from cafenet.errors import InputError
from cafenet.tasks.batch import Batch, upcast
from cafenet.tasks.outputs import Outputs, divergence, features_in, field_of, named_answer

_TINY = 1e-12


def distance(
    result: Any, targets: Any, batch: Batch, outputs: Outputs, temperature: float = 1.0
) -> torch.Tensor:
    """Over all outputs. Class scores that are only guessed to be such also keep their values."""
    errors = []
    for number, (own, wanted, counted) in enumerate(_paired(result, targets, batch, outputs)):
        if is_classes := not number and outputs.kind == "classes":
            logits = outputs.as_logits(own), outputs.as_logits(wanted)
            errors.append(divergence(*logits, counted, -1, temperature))
        if not (is_classes and field_of(result, "logits") is not None):
            own, wanted = (
                upcast(each).where(counted & wanted.isfinite(), 0) for each in (own, wanted)
            )
            count, lengths = counted.sum().clamp(min=1), wanted.norm(dim=-1)
            # Neither a few very strong vectors nor the faint ones may drown the rest.
            sizes = (lengths.square() + (lengths.sum() / count).square()) / 2
            errors.append(((own - wanted).square().sum(-1) / sizes.clamp(min=_TINY)).sum() / count)
    return torch.stack(errors).mean()


def projection(result: Any, batch: Batch, outputs: Outputs) -> torch.Tensor:
    """A random one. The distance has no gradient where it is 0, but this one's squared gradient
    is, in the mean, its curvature."""
    sums = []
    for number, array in enumerate(features_in(result)):
        own, counted = outputs.vectors(upcast(array), batch)
        if not number and outputs.kind == "classes":
            own = outputs.as_logits(own).log_softmax(-1)
            weights = (own.detach() / 2).exp()
        else:
            weights = 1 / own.detach().nan_to_num(0, 0, 0).norm(dim=-1).mean().clamp(min=_TINY)
        terms = own.where(counted & own.isfinite(), 0) * weights * torch.randn_like(own)
        sums.append(terms.sum() / counted.sum().clamp(min=1).sqrt())
    return torch.stack(sums).sum()


def agreement(answers: Iterable[tuple[Any, Any, Batch]], outputs: Outputs) -> float:
    """Of the whole set: in the output that is named as the answer, or else in the worst one."""
    sums: dict[int, torch.Tensor] = {}
    for result, targets, batch in answers:
        pairs = list(_paired(result, targets, batch, outputs))
        is_one = outputs.kind != "features" or named_answer(targets) is not None
        for number, (own, wanted, counted) in enumerate(pairs[:1] if is_one else pairs):
            terms = _terms(upcast(own), upcast(wanted), outputs.kind)
            sums[number] = sums.get(number, 0) + terms[counted[..., 0].cpu()].sum(dim=0)
    totals = torch.stack(list(sums.values())).T
    if outputs.kind != "values":
        return float((totals[1] / totals[0]).min())
    count, errors, values, squares = totals[:, 0]
    return float(1 - errors / (squares - values**2 / count).clamp(min=_TINY))


def _terms(own: torch.Tensor, wanted: torch.Tensor, kind: str) -> torch.Tensor:
    """For each vector: a 1, and what else the metric sums."""
    if kind == "classes":
        terms = [100.0 * ((own.argmax(-1) == wanted.argmax(-1)) & ~own.isnan().any(-1))]
    elif kind == "values":
        own, wanted = (each[..., 0].cpu().double() for each in (own, wanted))
        terms = [(own - wanted).square(), wanted, wanted.square()]
    else:
        own, wanted = (each.where(wanted.isfinite(), 0) for each in (own, wanted))
        # Behind a ReLU, both may be all zeros.
        terms = [F.cosine_similarity(own, wanted, dim=-1).where((own != wanted).any(-1), 1)]
    return torch.stack([torch.ones_like(terms[0]), *terms], dim=-1).cpu().double()


def _paired(
    result: Any, targets: Any, batch: Batch, outputs: Outputs
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    # Train mode may add the outputs of auxiliary heads.
    for own, wanted in zip(features_in(result), features_in(targets), strict=False):
        if own.shape != wanted.shape:
            raise InputError(
                f"An output has the shape {tuple(own.shape)}, and the original's "
                f"{tuple(wanted.shape)}, so they cannot be compared. Give batches with labels."
            )
        vectors, counted = outputs.vectors(own, batch)
        yield vectors, outputs.vectors(wanted.to(own.device), batch)[0], counted
