"""Hugging Face configs. What a field means is found by building a model with another value."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from supernet.tensors import is_within

_COUNTS_LAYERS = re.compile("layer|depth|block")
_PLAIN = (int, str, float, bool, type(None))


class Field(NamedTuple):
    name: str
    position: int | None = None
    """Where the field is a list, with an entry for each stage of the model."""


def is_built_from_config(module: nn.Module) -> bool:
    """A wrapper, such as PEFT's, is not, though it hands out its model's attributes."""
    return hasattr(getattr(module, "config", None), "from_dict") and hasattr(
        type(module), "init_weights"
    )


def configs_of(model: nn.Module) -> dict[str, Any]:
    """Each distinct one, by the name of the outermost module that is built from it."""
    found: dict[int, tuple[str, Any]] = {}
    for name, module in model.named_modules():
        if is_built_from_config(module):
            found.setdefault(id(module.config), (name, module.config))
    return dict(found.values())


def saved_owners(model: nn.Module) -> list[str]:
    """Those whose config `save_pretrained` writes. T5's stacks have private copies."""
    configs = configs_of(model)
    parts = {id(each) for config in configs.values() for each in vars(config).values()}
    return [
        name
        for name, config in configs.items()
        if id(config) in parts
        or not any(name != outer and is_within(name, outer) for outer in configs)
    ]


def whole_numbers(config: Any) -> dict[Field, int]:
    numbers: dict[Field, int] = {}
    for name, value in vars(config).items():
        entries = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
        numbers |= {Field(name, at): each for at, each in entries if type(each) is int}
    return numbers


def changes_of(config: Any, numbers: Mapping[Field, int]) -> dict[str, Any]:
    """By name, with whole lists."""
    changes: dict[str, Any] = {}
    for (name, position), number in numbers.items():
        if position is None:
            changes[name] = number
        else:
            changes.setdefault(name, list(getattr(config, name)))[position] = number
    return changes


def changed_config(config: Any, changes: Mapping[str, Any]) -> Any:
    """As `from_pretrained` would read it, or None where that refuses it."""
    with suppress(Exception):
        # A saved config lacks this, but other fields may need it.
        attention = {"attn_implementation": config._attn_implementation}
        return type(config).from_dict(config.to_dict() | dict(changes), **attention)


def skeleton(owner: nn.Module, changes: Mapping[str, Any]) -> nn.Module | None:
    """The model of the changed config, without memory for its weights. None if there is none."""
    with suppress(Exception), torch.device("meta"), torch.random.fork_rng(devices=[]):
        return type(owner)(changed_config(owner.config, changes))
    return None


def layer_changes(config: Any, count: Field, kept: list[int]) -> dict[str, Any]:
    """The layers' number, each list that has an entry for every layer, and a backbone's taps."""
    before = whole_numbers(config)[count]
    lists = {
        name: [value[index] for index in kept]
        for name, value in vars(config).items()
        if "layer" in name and isinstance(value, list | tuple) and len(value) == before
    }
    stages = list(getattr(config, "stage_names", None) or ())
    if len(stages) == 1 + before:
        taps = {sum(each < tap % len(stages) for each in kept) for tap in config.out_indices}
        lists["stage_names"], lists["out_indices"] = stages[: 1 + len(kept)], sorted(taps)
        lists["out_features"] = [stages[tap] for tap in sorted(taps)]
    return (lists if count.position is None else {}) | changes_of(config, {count: len(kept)})


def count_field(owner: nn.Module, container: str) -> Field | None:
    """The field of the owner's config that says how many children its `container` has."""
    length = len(owner.get_submodule(container)._modules)
    for field, number in whole_numbers(owner.config).items():
        if number == length and _COUNTS_LAYERS.search(field.name):
            shorter = skeleton(owner, layer_changes(owner.config, field, list(range(length - 1))))
            with suppress(AttributeError):
                if shorter and len(shorter.get_submodule(container)._modules) == length - 1:
                    return None if _starves_the_cache(owner, shorter, container) else field
    return None


def _starves_the_cache(owner: Any, shorter: Any, container: str) -> bool:
    """T5's `generate` gives the decoder's cache as many layers as the config gives the encoder."""
    if not owner.config.is_encoder_decoder:
        return False
    before, after = (
        getattr(each.config.get_text_config(decoder=True), "num_hidden_layers", 0)
        for each in (owner, shorter)
    )
    return after < before and owner.get_submodule(container) not in owner.get_decoder().modules()


def sizes_in_configs(model: nn.Module) -> dict[str, dict[str, Any]]:
    """All that a cut may have changed in them: whole numbers, and lists by layer or by stage."""
    return {
        owner: {
            name: value
            for name, value in vars(config).items()
            if type(value) is int
            or (isinstance(value, list) and all(type(each) in _PLAIN for each in value))
        }
        for owner, config in configs_of(model).items()
    }


def update(config: Any, changes: Mapping[str, Any]) -> None:
    for name, value in changes.items():
        if getattr(config, name, None) != value:
            setattr(config, name, value)
