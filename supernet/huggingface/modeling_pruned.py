"""Saves and loads a pruned model whose config cannot state its shapes.

This file is copied into the saved folder, so it needs only torch and transformers. It builds the
original architecture, and then drops blocks and sets sizes as `pruning` in config.json says.
An Auto class runs it with `trust_remote_code=True`. For a class of your own, call `load`.
"""

import copy
import json
import re
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import nn

SOURCE: str = globals().get("SOURCE") or Path(__file__).read_text(encoding="utf-8")
_FILE = "modeling_pruned"
_ORIGINS = "original_keys"
"""On a container that has lost blocks: for each child, its key before any was removed."""
_PLAIN = (int, float, str, type(None))


class PrunedModel:
    """What the Auto classes call. The model that it returns is of the original's own class."""

    @classmethod
    def register_for_auto_class(cls, auto_class: Any) -> None:
        """The model does that itself, each time that it is saved."""

    @classmethod
    def from_pretrained(cls, folder: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        import transformers
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        for auto_class, reference in config.pruning["remote_code"].items():
            kind: Any = get_class_from_dynamic_module(reference, folder, **kwargs)
            kind.register_for_auto_class(auto_class)
            return load(kind, folder, *args, config=config, **kwargs)
        kind = getattr(transformers, config.architectures[0])
        return load(kind, folder, *args, config=config, **kwargs)


def load(kind: Any, folder: Any, *args: Any, config: Any = None, **kwargs: Any) -> Any:
    """`kind.from_pretrained(folder)`, for a folder that may hold a pruned model."""
    config = kind.config_class.from_pretrained(folder) if config is None else copy.deepcopy(config)
    if "pruning" not in vars(config):
        return kind.from_pretrained(folder, *args, config=config, **kwargs)
    vars(config).pop("transformers_weights", None)
    members = {"__new__": lambda _, *given, **named: build(kind, *given, **named)}
    builder: Any = type(kind.__name__, (kind,), members | {"__module__": kind.__module__})
    wants_report, kwargs["output_loading_info"] = kwargs.get("output_loading_info"), True
    model, report = builder.from_pretrained(folder, *args, config=config, **kwargs)
    if odd := {*report["missing_keys"], *report["unexpected_keys"]}:
        raise ValueError(f"Only one of {folder} and the {kind.__name__} for it has {min(odd)}.")
    return (model, report) if wants_report else model


def build(kind: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    """In the shapes that were saved, and ready for their weights."""
    if not (pruning := vars(config).pop("pruning", None)):
        return kind(config, *args, **kwargs)
    vars(config).pop("transformers_weights", None)
    others = {key: each for key, each in vars(config).pop("auto_map").items() if _FILE not in each}
    if auto_map := others | pruning["remote_code"]:
        config.auto_map = auto_map
    _set_sizes(config, pruning["original_config"])
    model = kind(config, *args, **kwargs)
    make_saveable(model)
    repeat_removals(model, pruning["blocks"])
    for name, sizes in pruning["sizes"].items():
        _set_sizes(model.get_submodule(name), sizes)
    _set_shapes(model, pruning["shapes"])
    return model


def make_saveable(model: nn.Module) -> None:
    """Call it while the configs are still the original's. A user's own `save_pretrained` stays."""
    for module in model.modules():
        is_plain = isinstance(getattr(module, "save_pretrained", None), MethodType)
        if is_plain and hasattr(type(module), "init_weights") and "config" in vars(module):
            vars(module)["save_pretrained"] = Saver(module, _sizes(module.config))


class Saver:
    """Stands in for one model's `save_pretrained`, so that its class stays as it is."""

    def __init__(self, model: Any, original_sizes: dict[str, Any]) -> None:
        self.model, self.original_sizes = model, original_sizes

    def __call__(
        self,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: Any = None,
        **kwargs: Any,
    ) -> None:
        model, save = self.model, type(self.model).save_pretrained
        saves_adapters = getattr(model, "_hf_peft_config_loaded", False)
        if saves_adapters or not (pruning := self._pruning(state_dict or {})):
            save(model, save_directory, is_main_process, state_dict, **kwargs)
            return
        if kwargs.get("push_to_hub"):
            raise ValueError("To upload a pruned model, call its push_to_hub().")
        # A buffer that is usually computed on loading would get the original's shape.
        buffers = {name: each for name, each in model.named_buffers() if name in pruning["shapes"]}
        state_dict = (state_dict or model.state_dict()) | buffers if buffers else state_dict
        # Older formats split and join weights by the config's sizes.
        kwargs["save_original_format"] = False
        save(model, save_directory, is_main_process, state_dict, **kwargs)
        if is_main_process:
            self._write_loader(Path(save_directory), pruning)

    def original_config(self) -> Any:
        config = _as_read(self.model.config)
        _set_sizes(config, self.original_sizes)
        return config

    def _pruning(self, state_dict: Mapping[str, Any]) -> dict[str, Any] | None:
        """What `build` must change. None where the model's own config builds the same."""
        model, blocks, sizes = self.model, removals(self.model), {}
        # A sharded model's parameters are only its shards.
        shapes = _shapes(model) | {name: list(each.shape) for name, each in state_dict.items()}
        changes = _changes(_sizes(model.config), self.original_sizes)
        pruning = {"original_config": changes, "blocks": blocks}
        built = _skeleton(type(model), self.original_config())
        stated = _skeleton(type(model), _as_read(model.config))
        if built is None:
            sizes = {name: _sizes(module) for name, module in model.named_modules()}
            return pruning | {"sizes": sizes, "shapes": shapes}
        by_place = _settings_by_place(built)
        repeat_removals(built, blocks)
        twins = dict(built.named_modules())
        for name, module in model.named_modules():
            if name in twins and (changes := _changes(_sizes(twins[name]), _sizes(module))):
                _set_sizes(twins[name], sizes.setdefault(name, changes))
        resized = _changes(_shapes(built), shapes)
        _set_shapes(built, resized)
        has_our_shapes = stated is not None and _shapes(stated) in (shapes, _shapes(built))
        if has_our_shapes and _are_alike(stated, built, by_place):
            return None
        return pruning | {"sizes": sizes, "shapes": resized}

    def _write_loader(self, folder: Path, pruning: dict[str, Any]) -> None:
        kind, config = type(self.model), json.loads(self.model.config.to_json_string())
        earlier = config.get("auto_map", {})
        remote = {key: each for key, each in earlier.items() if f".{kind.__name__}" in each}
        pruning["remote_code"] = remote = remote if kind.is_remote_code() else {}
        auto_classes = list(remote) or _auto_classes(kind)
        config["auto_map"] = earlier | dict.fromkeys(auto_classes, f"{_FILE}.PrunedModel")
        way = f"load({kind.__name__}, folder) of its {_FILE}.py"
        if auto_classes:
            way = f"{auto_classes[0]}.from_pretrained(folder, trust_remote_code=True)"
        # Without this file, transformers would fill missing blocks at random. It stops at a name
        # that is no weights file, and shows that name.
        config["transformers_weights"] = f"This model is pruned. Load it with {way}."
        (folder / f"{_FILE}.py").write_text(SOURCE, encoding="utf-8")
        (folder / "config.json").write_text(json.dumps(config | {"pruning": pruning}, indent=2))
        warnings.warn(
            f"No config states this model's shapes, so it loads only with {way} or cafenet.load. "
            "For a plain folder, shrink with space.fit_config.",
            stacklevel=3,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Saver":
        return Saver(copy.deepcopy(self.model, memo), self.original_sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        """With this file's text, so that a pickled model opens and saves where it is missing."""
        remade = "exec(SOURCE, globals()) or Saver(None, {})"
        return eval, (remade, {"SOURCE": SOURCE, "__name__": _FILE}), vars(self)


def _auto_classes(kind: Any) -> list[str]:
    import transformers

    found = []
    for name in dir(transformers):
        if name.startswith(("AutoModel", "AutoBackbone")):
            with suppress(KeyError, AttributeError, ImportError):
                mapped = getattr(transformers, name)._model_mapping[kind.config_class]
                found += [name] * (kind in (mapped if isinstance(mapped, tuple) else [mapped]))
    return found


def _as_read(config: Any) -> Any:
    # A saved config lacks the attention, but other fields may need it.
    return type(config).from_dict(config.to_dict(), attn_implementation=config._attn_implementation)


def _skeleton(kind: Any, config: Any) -> Any:
    """Without memory for its weights. None for a class that takes more than a config."""
    with suppress(Exception), torch.device("meta"), torch.random.fork_rng(devices=[]):
        return kind(config)


def _settings(model: nn.Module) -> dict[tuple[str, str], Any]:
    """Without dropout, whose rate often rises with a block's place."""
    return {
        (name, key): value
        for name, module in model.named_modules()
        for key, value in [*vars(module).items(), ("class", type(module).__name__)]
        if isinstance(value, _PLAIN) and "drop" not in f"{name}.{key}"
    }


def _settings_by_place(model: nn.Module) -> set[tuple[str, str]]:
    """Those in which blocks differ, such as a local window in every other one."""
    values = defaultdict(set)
    for (name, key), value in _settings(model).items():
        values[re.sub(r"\d", "", name), key].add(value)
    return {setting for setting, seen in values.items() if len(seen) > 1}


def _are_alike(stated: nn.Module, built: nn.Module, by_place: Collection[tuple[str, str]]) -> bool:
    """A whole number counts only where blocks differ in it: a cut may leave an unused one stale."""
    return all(
        type(value) is int and (re.sub(r"\d", "", name), key) not in by_place
        for (name, key), value in _changes(_settings(stated), _settings(built)).items()
    )


def _changes(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> dict[Any, Any]:
    nested = {
        key: _changes(before[key], value) if isinstance(value, dict) else value
        for key, value in after.items()
        if before.get(key, value) != value
    }
    return {key: value for key, value in nested.items() if value != {}}


def _is_size(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and all(isinstance(each, _PLAIN) for each in value)
    return is_list or type(value) is int


def _sizes(owner: Any) -> dict[str, Any]:
    """The whole numbers and the lists of a module or a config, and of the configs in it."""
    sizes: dict[str, Any] = {}
    for key, value in vars(owner).items():
        if hasattr(type(value), "sub_configs"):
            sizes[key] = _sizes(value)
        elif _is_size(value):
            sizes[key] = value if type(value) is int else list(value)
    return sizes


def _set_sizes(owner: Any, sizes: Mapping[str, Any]) -> None:
    """Only a size replaces a size, since a folder may be anyone's."""
    own = vars(owner)
    for key, value in sizes.items():
        if isinstance(value, dict) and hasattr(type(own.get(key)), "sub_configs"):
            _set_sizes(own[key], value)
        elif _is_size(value) and _is_size(own.get(key)):
            own[key] = tuple(value) if isinstance(own[key], tuple) else copy.copy(value)


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def _shapes(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in _tensors(model).items()}


def _set_shapes(model: nn.Module, shapes: Mapping[str, list[int]]) -> None:
    for name, tensor in _tensors(model).items():
        if shapes.get(name, list(tensor.shape)) != list(tensor.shape):
            tensor.data = tensor.new_zeros(shapes[name])
            if not isinstance(tensor, nn.Parameter):
                owner, _, key = name.rpartition(".")
                model.get_submodule(owner).register_buffer(key, tensor, persistent=True)


def removals(model: nn.Module) -> dict[str, Any]:
    """For `repeat_removals`, as JSON. Outer containers come first, as they decide inner names."""
    return {
        name: {
            "kept": list(vars(module)[_ORIGINS]),
            "identities": [
                key
                for key, child in zip(vars(module)[_ORIGINS], module._modules.values(), strict=True)
                if type(child) is nn.Identity
            ],
        }
        for name, module in model.named_modules()
        if _has_origins(module)
    }


def repeat_removals(model: nn.Module, stored: Mapping[str, Any]) -> None:
    """`model` may be the original, or may lack some of these blocks already."""
    for name, record in stored.items():
        container = model.get_submodule(name)
        keys = dict(zip(_origins(container), container._modules, strict=True))
        kept, identities = ([keys[key] for key in record[part]] for part in ("kept", "identities"))
        keep_children(container, kept, identities)


def _has_origins(container: nn.Module) -> bool:
    """Once its user has added or deleted a child, a container is an original of its own."""
    return _ORIGINS in vars(container) and len(vars(container)[_ORIGINS]) == len(container._modules)


def _origins(container: nn.Module) -> tuple[str, ...]:
    return vars(container)[_ORIGINS] if _has_origins(container) else tuple(container._modules)


def keep_children(container: nn.Module, kept: list[str], emptied: Collection[str]) -> None:
    """Numbered children close ranks, and named ones keep their names."""
    children = container._modules
    origins = dict(zip(children, _origins(container), strict=True))
    is_numbered = list(children) == list(map(str, range(len(children))))
    vars(container)[_ORIGINS] = tuple(origins[key] for key in kept)
    container._modules = OrderedDict(
        (
            str(index) if is_numbered else key,
            nn.Identity().train(container.training) if key in emptied else children[key],
        )
        for index, key in enumerate(kept)
    )
