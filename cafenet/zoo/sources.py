"""Build a model from what `--model` or `model=` names."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error, did_you_mean, import_extra
from cafenet.files import user_path
from cafenet.runs.folder import CELLS, SCALING, RunFolder
from cafenet.seeding import seeded
from cafenet.zoo import hugging_face
from cafenet.zoo.cells import read_cells
from cafenet.zoo.names import FAMILIES, parse_name
from cafenet.zoo.resetting import holds_loaded_weights, rebuilt
from cafenet.zoo.user_files import function_in_file, names_a_function
from cafenet.zoo.width_transfer import with_widths
from supernet.network import Supernet
from supernet.tensors import copied

ModelSource = str | nn.Module | Callable[..., nn.Module]

_CELLS_FILE = re.compile(r"(?P<path>.+\.json)(?P<parts>@.*)?", re.IGNORECASE)
# Built one way with or without hub weights, so that `load` needs no download.
_INCEPTION_OPTIONS = {"aux_logits": False, "transform_input": True, "init_weights": False}


def create_model(name: str, num_classes: int = 10, *, in_channels: int = 3) -> nn.Module:
    """An untrained model: `resnet20`, `vgg11@depth=2,width=0.5`, `torchvision:NAME`, `timm:NAME`,
    `hf:NAME`, `path/to/file.py:factory`, a JSON file of cells, or a zoo model's finished run."""
    if is_hugging_face(name := self_contained(name)):
        return hugging_face.untrained(name)
    if zoo := parse_name(name):
        if zoo.widths:
            return with_widths(zoo, num_classes, in_channels)
        return zoo.build(num_classes, in_channels, zoo.depth, zoo.width)
    if names_a_function(name):
        return model_in_file(name, num_classes=num_classes, in_channels=in_channels)
    import torchvision

    hub, _, hub_name = name.partition(":")
    if hub == "torchvision":
        known = torchvision.models.list_models(torchvision.models)
        if hub_name not in known:
            raise InputError(f"torchvision has no {hub_name!r}. {did_you_mean(hub_name, known)}")
        if in_channels != 3:
            raise InputError(f"{name} takes 3 input channels, not {in_channels}.")
        options = _INCEPTION_OPTIONS if hub_name in ("googlenet", "inception_v3") else {}
        return torchvision.models.get_model(hub_name, num_classes=num_classes, **options)
    if hub == "timm":
        timm = import_extra("timm", "timm")
        if not timm.is_model(hub_name):
            hint = did_you_mean(hub_name, timm.list_models())
            raise InputError(f"timm has no {hub_name!r}. {hint}")
        with as_input_error(f"Cannot build {name}", RuntimeError):
            return timm.create_model(hub_name, num_classes=num_classes, in_chans=in_channels)
    family = name.partition("@")[0]
    hubs = [f"torchvision:{known}" for known in torchvision.models.list_models(torchvision.models)]
    nearest = did_you_mean(family, hubs if f"torchvision:{family}" in hubs else FAMILIES)
    raise InputError(
        f"Unknown model {name!r}. {nearest} The zoo has {', '.join(FAMILIES)}; "
        "others are torchvision:NAME, timm:NAME, hf:NAME or path/to/file.py:factory."
    )


def build_skeleton(source: ModelSource, num_classes: int, in_channels: int) -> nn.Module:
    """The model's layers at any widths, for stored tensors to fill. It never traces."""
    if isinstance(source, str) and (zoo := parse_name(self_contained(source))) and zoo.widths:
        return zoo.build(num_classes, in_channels, zoo.depth, zoo.searched_at[1])
    return build_model(source, num_classes=num_classes, in_channels=in_channels)


def build_model(source: ModelSource, **sizes: int) -> nn.Module:
    """A model of our own to change, on the CPU. The `sizes` are `num_classes` and `in_channels`."""
    if isinstance(source, str):
        build = model_in_file if names_a_function(source) else create_model
        return build(source, **sizes).cpu()
    if isinstance(source, nn.Module):
        return _sized(copied(source), describe(source)).cpu()
    if not callable(source):
        raise InputError(f"The model must be a name, a module or a factory, not {source!r}.")
    return copied(_call_factory(source, describe(source), sizes)).cpu()


def new_model(source: ModelSource, **sizes: int) -> nn.Module | None:
    """As its own code initialises it. None where only its layers' methods can do that."""
    if isinstance(source, str) and parse_name(describe(source)):
        return None
    with seeded(torch.initial_seed(), "new model"):
        if isinstance(source, nn.Module):
            return rebuilt(source)
        first, second = (build_model(source, **sizes) for _ in range(2))
        return rebuilt(first) if holds_loaded_weights(first, second) else first


def is_trained(model: nn.Module, source: ModelSource, **sizes: int) -> bool:
    """Whether the user's code that built `model` returns the same weights each time."""
    with seeded("another model"):
        return holds_loaded_weights(model, build_model(source, **sizes))


def model_in_file(name: str, **offered: int) -> nn.Module:
    """The factory gets those of the `offered` arguments that it takes."""
    factory = function_in_file(name, "function or class that builds the model")
    return _call_factory(factory, name, offered)


def describe(source: ModelSource) -> str:
    """The name that a run records. Objects are in angle brackets."""
    if isinstance(source, str):
        return self_contained(source)
    return f"<{getattr(source, '__name__', type(source).__name__)}>"


def self_contained(name: str) -> str:
    """A file of cells, or a run folder that stands for what it found, as a name of the zoo.

    A Hugging Face model gets its prefix.
    """
    if name.partition("@")[0] in FAMILIES:
        return name
    if match := _CELLS_FILE.fullmatch(name):
        cells = read_cells(user_path(match["path"]))
        return f"nasnet@cells={cells.code()}{match['parts'] or ''}"
    path, at, parts = (name, "", "") if RunFolder(name).exists() else name.partition("@")
    folder = RunFolder(path)
    if not folder.exists():
        return hugging_face.prefixed(name)
    recipe, result = folder.manifest()["recipe"], folder.result()
    model = recipe.get("model", "")
    if (folder.path / CELLS).exists():
        return f"{model}@cells={read_cells(folder.path / CELLS).code()}{at}{parts}"
    if (folder.path / SCALING).exists():
        raise InputError(f"{path} holds a family. Give one member's name, from its report.")
    if not (result and parse_name(model)):
        raise InputError(f"{path} is no finished search of a zoo model's widths or cells.")
    widths, dimensions = result["searched"]["widths"], result.get("dimensions", {})
    if any(kind == "depth" and not widths[each] for each, kind in dimensions.items()):
        raise InputError(
            f"{path} dropped blocks, which no name of the zoo can state. `cafenet shrink --model` "
            "and `cafenet.load` take it."
        )
    if (shape := result["searched"].get("input_shape")) != result["base"].get("input_shape"):
        parts = (
            parts if "resolution" in parts.lower() else f"resolution={shape[1]}{at and ','}{parts}"
        )
        at = "@"
    if recipe["space"]["freeze"] or set(dimensions.values()) - {"width"}:
        # A name lists every group, and the run only those that it searched.
        groups = Supernet(create_model(model), torch.zeros(1, 3, 32, 32), align=1).groups
        widths = {group.name: widths.get(group.name, group.width) for group in groups}
    return f"{model}@widths={'-'.join(map(str, widths.values()))}{at}{parts}"


def is_users_code(name: str) -> bool:
    """Whether only the user may supply this model: a stored run must never start their code."""
    return name.startswith("<") or names_a_function(name)


def is_hugging_face(name: str) -> bool:
    """Of a name that `describe` gave."""
    return name.startswith(hugging_face.PREFIX)


def is_from_hub(name: str) -> bool:
    return name.startswith(("torchvision:", "timm:"))


def _call_factory(factory: Any, name: str, offered: dict[str, int]) -> nn.Module:
    if isinstance(factory, nn.Module):
        return factory
    accepted = inspect.signature(factory).parameters
    with as_input_error(f"{name} fails", Exception):
        model = factory(**{key: value for key, value in offered.items() if key in accepted})
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returns {type(model).__name__}, not an nn.Module.")
    return _sized(model, name)


def _sized(model: nn.Module, name: str) -> nn.Module:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError(f"{name} has lazy layers without a size. Run it once on an example.")
    return model
