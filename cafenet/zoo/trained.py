"""The trained model that `--model` and `--weights` name together."""

import warnings
from typing import NamedTuple

from torch import nn

from cafenet.errors import InputError
from cafenet.runs.card import ModelCard
from cafenet.runs.folder import RunFolder
from cafenet.seeding import seeded
from cafenet.zoo import hugging_face
from cafenet.zoo.names import FAMILIES
from cafenet.zoo.network_files import load_network
from cafenet.zoo.sources import (
    create_model,
    describe,
    is_from_hub,
    is_hugging_face,
    is_trained,
    is_users_code,
    model_in_file,
)
from cafenet.zoo.weights import PRETRAINED, load_weights, read_weights

# No layer has this size by chance, so those that have it are sized by the classes.
_ODD_CLASS_COUNT = 997


class RunNetwork(NamedTuple):
    network: nn.Module
    card: ModelCard
    folder: RunFolder


def network_of_run(model: str, weights: str | None) -> RunNetwork | None:
    """Where either names a finished run. As `weights`, it fills the user's own class."""
    if model not in FAMILIES and (folder := RunFolder(model)).exists():
        if weights:
            raise InputError(f"The run {model} brings its weights, so --weights would go unused.")
        path = folder.finished_network("searched")
        if is_users_code(name := (folder.result() or {})["model"]):
            raise InputError(
                f"The model of {model} is your own ({name}), and CafeNet runs no code that only "
                f"a run names. Give --model FILE.py:NAME --weights {model}."
            )
        network, card = load_network(path, None)
        return RunNetwork(network, card, folder)
    if weights and (folder := RunFolder(weights)).exists():
        network, card = load_network(folder.finished_network("searched"), model)
        return RunNetwork(network, card.model_copy(update={"model": describe(model)}), folder)
    return None


def weights_to_load(model: str, weights: str | None) -> str:
    """Only a user's factory and a Hugging Face model bring their own."""
    if not (weights or is_users_code(model) or is_hugging_face(describe(model))):
        with seeded(0):
            create_model(model)  # Its message for a mistyped name has the nearest one.
        hub = f" or --weights {PRETRAINED}" if is_from_hub(model) else ""
        raise InputError(
            f"{model} is untrained, and `cafenet shrink` starts from trained weights. Give "
            f"--weights FILE{hub}, or a finished run as --model. `cafenet run` trains from scratch."
        )
    return weights or PRETRAINED


def warn_if_untrained(model: nn.Module, name: str, **offered: int) -> None:
    if not is_trained(model, name, **offered):
        warnings.warn(
            f"{name} returns other weights each time, so it looks untrained. Give --weights.",
            stacklevel=2,
        )


def sized_by_weights(name: str, weights: str) -> tuple[nn.Module, int]:
    """And its number of classes, or 0. The weights tell that, and the input channels."""
    with seeded(0):
        if weights == PRETRAINED and is_users_code(name):
            model = model_in_file(name)
            warn_if_untrained(model, name)
            return model, 0
        if is_hugging_face(described := describe(name)):
            if weights == PRETRAINED:
                return hugging_face.pretrained(described), 0
            load_weights(model := create_model(name), name, weights, None)
            return model, 0
        own = create_model(name, _ODD_CLASS_COUNT).state_dict()
        state = read_weights(name, weights, own)
        matrices = [key for key in own if getattr(state.get(key), "ndim", 0) > 1]
        classes = next(
            (len(state[key]) for key in matrices if len(own[key]) == _ODD_CLASS_COUNT), 0
        )
        channels = state[matrices[0]].shape[1] if matrices else 3
        model = create_model(name, classes or _ODD_CLASS_COUNT, in_channels=channels)
    load_weights(model, name, weights, None)
    return model, classes
