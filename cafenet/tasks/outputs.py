"""What a model's outputs mean: which of them answers the labels, where, and in which mode."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.utils.checkpoint import checkpoint

from cafenet.tasks.batch import IGNORED_LABEL, Batch, argument_of, labels_of, upcast
from supernet.tensors import tensors_in

ALWAYS_RESTING = (_NormBase, _DropoutNd, torch.jit.ScriptModule)

# A language model's logits are its largest tensor, and the divergence makes several more.
_MOST_LOGITS = 1 << 23
_ANSWERS = ("logits", "sentence_embedding")


@dataclass(frozen=True)
class Outputs:
    """The dry run measures all of it. No method reads a value from the device."""

    kind: Literal["classes", "binary", "values", "features", "none"] = "values"
    """Scores of classes, a logit for each yes or no, anything else, or nothing but losses.
    Without labels, values are single numbers, and features are vectors."""
    index: int = 0
    """Of the prediction, among `arrays_in(result)`."""
    class_dim: int | None = None
    shift: int = 0
    """1 where each position predicts the next label, as in a causal language model."""
    ignored_label: int | None = None
    """A class that the loss leaves out, such as that of padding."""
    are_probabilities: bool = False
    mode: Literal["eval", "train"] = "eval"
    """Train mode, where eval mode gives other outputs than those that the loss is meant for."""
    resting: tuple[str, ...] = ()
    """The types of module that would only add noise to train mode, beside norms and dropout."""
    in_eval_mode: tuple[int, ...] = ()
    """If the loss also runs in eval mode: how many arrays it gives, and the prediction's index."""
    has_labels: bool = True
    """Without them, the original's outputs are the target."""
    channel_dims: tuple[int, ...] = ()
    """Then, for outputs of 2, 3 and more dimensions: that of their channels, or 0 for none."""
    padding_token: int | None = None
    """Then, for batches without a mask."""

    @classmethod
    def from_stored(cls, facts: Mapping[str, Any]) -> "Outputs":
        stored = {each.name: facts[each.name] for each in fields(cls) if each.name in facts}
        return cls(**{key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()})  # type: ignore[arg-type]

    def stored(self) -> dict[str, Any]:
        return {key: list(v) if isinstance(v, tuple) else v for key, v in asdict(self).items()}

    def __str__(self) -> str:
        scores = "probabilities" if self.are_probabilities else "logits"
        meaning = {
            "classes": f"class {scores} in dimension {self.class_dim}",
            "binary": "a logit for each yes or no",
            "values": "values that are no class scores",
            "features": "features",
            "none": "nothing but losses",
        }
        notes = {
            "each for the next label": self.shift,
            f"without label {self.ignored_label}": self.ignored_label is not None,
            f"in array {self.index} of the outputs": self.index,
            "as train mode gives them": self.mode == "train",
            "to be kept as the original's, since `train` has no labels": not self.has_labels,
        }
        return ", ".join([meaning[self.kind], *(note for note in notes if notes[note])])

    def eval_mode(self, model: nn.Module) -> nn.Module:
        """Without noise, and with outputs that mean what those of training do."""
        model.train(self.mode == "train")
        for module in model.modules() if self.mode == "train" else ():
            if isinstance(module, ALWAYS_RESTING):
                module.eval()
            elif type(module).__qualname__ in self.resting:
                module.training = False
        return model

    def index_in(self, arrays: Sequence[torch.Tensor]) -> int:
        is_of_eval_mode = self.in_eval_mode[:1] == (len(arrays),)
        return self.in_eval_mode[1] if is_of_eval_mode else self.index

    def prediction(self, result: Any) -> torch.Tensor:
        """The tensor of the model's `result` that answers the labels."""
        arrays = arrays_in(result)
        return arrays[self.index_in(arrays)]

    def logits(self, result: Any) -> torch.Tensor:
        return self.as_logits(self.prediction(result))

    def as_logits(self, scores: torch.Tensor) -> torch.Tensor:
        return upcast(scores).clamp(min=1e-30).log() if self.are_probabilities else scores

    def labels(self, batch: Batch) -> torch.Tensor | None:
        """Those that the prediction's positions answer, with -100 for what the loss leaves out."""
        if not torch.is_tensor(labels := labels_of(batch)):
            return None
        if self.kind != "classes":
            return labels
        labels = shifted(labels.long(), self.shift)
        if self.ignored_label is None:
            return labels
        return labels.masked_fill(labels == self.ignored_label, IGNORED_LABEL)

    def counted(self, prediction: torch.Tensor, batch: Batch) -> torch.Tensor:
        """The positions that have a class. Padding and void pixels have a label that is none."""
        labels = self.labels(batch)
        assert labels is not None
        assert self.class_dim is not None
        return (labels >= 0) & (labels < prediction.shape[self.class_dim])

    def vectors(self, array: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Without labels: an output with its channels last, and where it is no padding."""
        dim = self.channel_dims[min(array.ndim, 4) - 2] if array.ndim > 1 else 0
        vectors = array.movedim(dim, -1) if dim else array[..., None]
        mask = token_mask(batch, self.padding_token)
        if mask is None or mask.shape != vectors.shape[:-1]:
            mask = vectors.new_ones(vectors.shape[:-1], dtype=torch.bool)
        return vectors, mask[..., None]


def token_mask(batch: Batch, padding_token: int | None) -> torch.Tensor | None:
    """True for the real tokens of those that the outputs follow: a decoder's, if there is one."""
    given = argument_of(batch)
    named = given if isinstance(given, Mapping) else {"input_ids": given}
    prefix = "decoder_" * ("decoder_input_ids" in named)
    rows = {
        key.removeprefix(prefix): each
        for key, each in named.items()
        if key.startswith(prefix) and torch.is_tensor(each) and each.ndim == 2
    }
    for key, each in rows.items():
        if key in ("attention_mask", "mask") or key.endswith(("pad_mask", "padding_mask")):
            return each == 0 if "pad" in key else each != 0
    tokens = next((each for each in rows.values() if not each.is_floating_point()), None)
    return None if tokens is None or padding_token is None else tokens != padding_token


def field_of(result: Any, name: str) -> Any:
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)


def arrays_in(result: Any) -> list[torch.Tensor]:
    """The outputs that are no loss. The logits come first where they are named."""
    trees = result if torch.is_tensor(result) else [field_of(result, "logits"), result]
    return [each for each in tensors_in(trees) if each.ndim]


def is_cache(key: str, value: Any) -> bool:
    return key == "past_key_values" or type(value).__name__.endswith("Cache")


def named_answer(result: Any) -> torch.Tensor | None:
    fields = () if torch.is_tensor(result) else (field_of(result, name) for name in _ANSWERS)
    return next(filter(torch.is_tensor, fields), None)


def features_in(result: Any) -> list[torch.Tensor]:
    """The real-valued outputs, but for losses and a cache. One named as the answer leads."""
    parts = enumerate(result if isinstance(result, tuple) else [result])
    named = result.items() if isinstance(result, Mapping) else parts
    first = named_answer(result)
    rest = tensors_in([part for key, part in named if not is_cache(str(key), part)])
    arrays = [*tensors_in(first), *(each for each in rest if each is not first)]
    return [each for each in arrays if each.ndim and each.is_floating_point()]


def divergence(
    own: torch.Tensor, wanted: torch.Tensor, counted: torch.Tensor, dim: int, temperature: float
) -> torch.Tensor:
    """Kullback and Leibler's, between logits along `dim`, as a mean of the `counted` positions."""
    summed = partial(_summed_divergence, dim=dim, temperature=temperature)
    if (pieces := own.numel() // _MOST_LOGITS + 1) > 1:
        summed = partial(checkpoint, summed, use_reentrant=False, preserve_rng_state=False)
    parts = (each.chunk(pieces) for each in (own, wanted, counted))
    total = torch.stack(list(map(summed, *parts))).sum()
    return total / counted.sum().clamp(min=1) * temperature**2


def _summed_divergence(
    own: torch.Tensor, wanted: torch.Tensor, counted: torch.Tensor, dim: int, temperature: float
) -> torch.Tensor:
    own, wanted = upcast(own) / temperature, upcast(wanted) / temperature
    terms = F.kl_div(own.log_softmax(dim), wanted.softmax(dim), reduction="none")
    # A class that both rule out by a logit of minus infinity gives NaN.
    return (terms * counted).nansum()


def shifted(labels: torch.Tensor, shift: int) -> torch.Tensor:
    return F.pad(labels[..., shift:], (0, shift), value=IGNORED_LABEL) if shift else labels


def class_dims(logits: torch.Tensor, labels: Any) -> tuple[int, ...]:
    """Where `logits` may hold a score for each class of integer `labels`.

    That is dimension 1 for classes and masks, and the last one for tokens.
    """
    if not torch.is_tensor(labels) or labels.is_floating_point() or logits.ndim < 2:
        return ()
    sizes = {dim: logits.shape[dim] for dim in sorted({1, logits.ndim - 1})}
    dims = tuple(
        dim for dim in sizes if sizes[dim] > 1 and logits.select(dim, 0).shape == labels.shape
    )
    # Images have their channels first, even where they are as many as the pixels in a row.
    return dims[:1] if logits.ndim > 3 else dims


def fitting_index(arrays: Sequence[torch.Tensor], labels: Any, read: Sequence[int]) -> int:
    """The first of the arrays that the loss reads whose shape fits the labels."""
    indices = read or range(len(arrays))
    size = labels.numel() if torch.is_tensor(labels) else None
    fitting = [i for i in indices if class_dims(arrays[i], labels) or arrays[i].numel() == size]
    return next(iter(fitting or indices), 0)
