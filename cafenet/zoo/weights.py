"""Starting weights: from a file, or from a hub."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from cafenet.errors import InputError, as_input_error, import_extra
from cafenet.files import user_path
from cafenet.zoo.sources import is_from_hub, is_users_code

PRETRAINED = "pretrained"

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPER_PREFIXES = ("module.", "model.", "net.", "_forward_module.")
_EXTRA_STATE = "_extra_state"
_COMPILED = "_orig_mod."


def load_weights(model: nn.Module, name: str, weights: str, classifier: str | None) -> bool | None:
    """Load all but a classifier for other classes, and return whether the classifier was loaded.

    None where the user's model already holds its weights.
    """
    if weights == PRETRAINED and is_users_code(name):
        return None
    own = model.state_dict()
    state = read_weights(name, weights, own)
    # Extra state is the module's own affair, whatever its shape.
    shapes = {key: each.shape for key, each in own.items() if not key.endswith(_EXTRA_STATE)}
    misfits = [key for key in state if key in shapes and state[key].shape != shapes[key]]
    # A second head, such as one for distillation, has the classifier's shape.
    head = own.get(f"{classifier}.weight", torch.empty(0)).shape
    heads = [key.removesuffix(".weight") for key, shape in shapes.items() if shape == head]
    other_classes = [key for key in misfits if key.rpartition(".")[0] in heads]
    if wrong := [key for key in misfits if key not in other_classes]:
        raise InputError(
            f"The weights {weights} do not fit {name}: {wrong[0]} has shape "
            f"{tuple(state[wrong[0]].shape)} there, and {tuple(own[wrong[0]].shape)} in the model."
        )
    outcome = model.load_state_dict(state | {key: own[key] for key in other_classes}, strict=False)
    # Hub files also hold auxiliary heads, which we build without.
    extra = [] if weights == PRETRAINED else outcome.unexpected_keys
    for keys, fault in ((outcome.missing_keys, "lack"), (extra, "have no place for")):
        if keys:
            raise InputError(
                f"The weights {weights} do not fit {name}: they {fault} {keys[0]}"
                + (f" and {len(keys) - 1} more." if keys[1:] else ".")
            )
    return not other_classes


def read_weights(name: str, weights: str, own: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Under the names of the state dict `own`."""
    if weights != PRETRAINED:
        return _unwrapped(_read_state(user_path(weights)), own)
    if not is_from_hub(name):
        raise InputError(f"{name} has no pretrained weights. Give a state dict file.")
    with as_input_error(f"Cannot get the weights of {name}; give a file instead", Exception):
        return _unwrapped(_download(name), own)


def _unwrapped(state: dict[str, torch.Tensor], own: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Without the prefixes that wrappers add, in any order. A compiled part adds its own inside."""
    names = {key.replace(_COMPILED, ""): key for key in own}
    plain = {key.replace(_COMPILED, ""): tensor for key, tensor in state.items()}
    while plain and not plain.keys() & names.keys():
        shared = [each for each in _WRAPPER_PREFIXES if all(key.startswith(each) for key in plain)]
        if not shared:
            break
        plain = {key.removeprefix(shared[0]): tensor for key, tensor in plain.items()}
    return {names.get(key, key): tensor for key, tensor in plain.items()}


def hub_normalisation(name: str) -> tuple[list[float], list[float]] | None:
    """The mean and standard deviation that a hub's weights were trained with."""
    config = _hub_config(name)
    return config and (list(config.mean), list(config.std))


def hub_resizing(name: str) -> tuple[int, str] | None:
    """The side of the images that a hub's weights were trained on, and their interpolation."""
    if not (config := _hub_config(name)):
        return None
    if name.startswith("timm:"):
        return config.input_size[-1], config.interpolation
    return config.crop_size[0], config.interpolation.value


def _hub_config(name: str) -> Any:
    hub, _, hub_name = name.partition(":")
    # For an unknown name, `create_model` has the better message.
    with suppress(ValueError, KeyError, RuntimeError):
        if hub == "timm":
            return import_extra("timm", "timm").get_pretrained_cfg(hub_name)
        return _torchvision_weights(hub_name).transforms()
    return None


def _torchvision_weights(name: str) -> Any:
    import torchvision

    return torchvision.models.get_model_weights(name)["DEFAULT"]


def _download(name: str) -> dict[str, torch.Tensor]:
    hub, _, hub_name = name.partition(":")
    if hub == "timm":
        return import_extra("timm", "timm").create_model(hub_name, pretrained=True).state_dict()
    # Through the model, because its builder renames the keys of old files.
    import torchvision

    weights = _torchvision_weights(hub_name)
    return torchvision.models.get_model(hub_name, weights=weights).state_dict()


def _read_state(path: Path) -> dict[str, torch.Tensor]:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. For a hub's, say {PRETRAINED}.")
    with as_input_error(f"The weights file {path} is damaged", Exception):
        try:
            if path.suffix == ".safetensors":
                return safetensors.torch.load_file(path)
            state = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} holds more than tensors, and unpickling it could run any code. "
                "Save it with torch.save(model.state_dict(), path)."
            ) from error
    for key in _WRAPPER_KEYS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not all(
        torch.is_tensor(each) or str(key).endswith(_EXTRA_STATE) for key, each in state.items()
    ):
        raise InputError(f"{path} is no state dict: it must map names to tensors.")
    return dict(state)
