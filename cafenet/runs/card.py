"""The model card: what a network's file must tell to be used without its run."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from cafenet.errors import InputError
from cafenet.runs import FORMAT
from cafenet.runs.folder import check_format
from supernet.tensors import Inputs

Limits = dict[str, tuple[int, int | None]]
"""The least and the greatest value of each free size that cannot be just any."""


class InputCard(BaseModel, frozen=True):
    shape: list[int]
    """Of one example."""
    mean: list[float] | None = None
    std: list[float] | None = None
    """The network takes `(pixels / 255 - mean) / std`. None where the user did that."""
    resized_from: list[int] | None = None
    """The original's shape, where the resolution was cut."""
    resized_by: str | None = None
    sides_multiple_of: int | None = None


class ImageCard(BaseModel, frozen=True):
    """How CafeNet read and split the images."""

    fingerprint: str
    has_pixels: bool
    seed: int
    test_share: float
    resized_crop: bool
    interpolation: str = "bilinear"


class ModelCard(BaseModel, frozen=True, protected_namespaces=()):
    model: str
    input: InputCard
    classes: list[str] = Field(default_factory=list)
    data: ImageCard | None = None
    outputs: dict[str, Any] | None = None
    """What the outputs mean: a task's `outputs`, as JSON."""
    own_functions: list[str] = Field(default_factory=list)
    """Which of `loss`, `metric`, `batch_loss` and `evaluate` the user gave."""

    # Of one network.
    widths: dict[str, int] | None = None
    output_scales: list[list[str] | None] | None = None
    """For each map among the outputs, its sides over those of the original's images."""

    # Of an export.
    inputs: dict[str, list[int | str]] | None = None
    """The shape of each, with a name in place of each size that is free."""
    limits: Limits | None = None
    signature: dict[str, Any] | None = None
    takes_one_example: bool | None = None
    decoder_tokens: dict[str, int] | None = None
    """Of an encoder-decoder: with which `decoder_input_ids` "start", and by which they "pad"."""
    int8: Literal["static", "dynamic"] | None = None

    def as_json(self) -> dict[str, Any]:
        content = {"format": FORMAT, **self.model_dump(mode="json", exclude_none=True)}
        return content | {"input": {"mean": None, "std": None} | content["input"]}


def read_card(content: Any, path: Path) -> ModelCard:
    """From the JSON in the file `path`, of any format."""
    check_format(content, path)
    try:
        return ModelCard.model_validate(_migrated(content))
    except (ValidationError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or holds no network: it has no card.") from error


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stated a mean for floats that passed as they were, and had `task` for `outputs`."""
    if "data" in content and not content["data"]["has_pixels"]:
        content = content | {"input": content["input"] | {"mean": None, "std": None}}
    if task := content.get("task"):
        flags = {"loss": "has_own_loss", "metric": "has_own_metric", "batch_loss": "has_batch_loss"}
        own = [name for name, flag in flags.items() if task[flag]]
        outputs = {key: task[key] for key in ("head", "class_dims", "needs_train_mode")}
        content = content | {"outputs": outputs, "own_functions": own}
    return content


def input_shape(example: Inputs) -> list[int]:
    """Of one example: in the images, or else in the first input."""
    if example.is_listed():
        return list(example.first_list()[0].shape)
    tensors = [tensor for tensor in example.tensors() if tensor.ndim]
    images = (each for each in tensors if each.ndim == 4 and each.is_floating_point())
    return list(next(images, tensors[0]).shape[1:])
