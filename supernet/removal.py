"""Take blocks out of a model, and leave what counts or numbers them right."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import nn

from supernet.huggingface import configs
from supernet.huggingface.modeling_pruned import keep_children
from supernet.layout import feature_taps

_COUNTS_BLOCKS = re.compile(r"depth|(n|num)_?\w*(layer|block)s?")


@dataclass(frozen=True)
class Stack:
    """A Sequential or ModuleList that has blocks."""

    name: str
    counts: tuple[tuple[str, configs.Field], ...] = ()
    """The configs that state its length, by their owners' names."""
    leaves_identity: bool = False
    """Where `forward` relies on the children's places, an nn.Identity takes a block's."""


def remove_blocks(model: nn.Module, stack: Stack, keys: Collection[str]) -> None:
    container = model.get_submodule(stack.name)
    if stack.leaves_identity:
        keep_children(container, list(container._modules), keys)
        return
    children = list(container._modules.items())
    kept = [index for index, (key, _) in enumerate(children) if key not in keys]
    keep_children(container, [children[index][0] for index in kept], ())
    for new, old in enumerate(kept):
        for module, name in cache_indices(container[new]):  # type: ignore[index]
            if vars(module)[name] == old:
                vars(module)[name] = new
    parent = vars(model.get_submodule(stack.name.rpartition(".")[0]))
    for name, value in parent.items():
        if type(value) is int and value == len(children) and _COUNTS_BLOCKS.fullmatch(name):
            parent[name] = len(kept)
    _move_taps(model, stack.name, kept)
    for owner, count in stack.counts:
        config = model.get_submodule(owner).config
        configs.update(config, configs.layer_changes(config, count, kept))


def _move_taps(model: nn.Module, stack: str, kept: list[int]) -> None:
    """The features of a block that has gone are those of the block before it."""
    for owner, module in model.named_modules():
        taps, moved = feature_taps(module), dict[Any, Any]()
        for tap in taps:
            name = f"{owner}.{tap['module']}".removeprefix(".")
            key, _, inner = name.removeprefix(f"{stack}.").partition(".")
            if name.startswith(f"{stack}.") and key.isdecimal():
                start = tap["module"].removesuffix(name.removeprefix(stack))
                place = max(0, sum(each <= int(key) for each in kept) - 1)
                tap = tap | {"module": f"{start}.{place}.{inner}".rstrip(".")}
            moved.setdefault(tap["module"] or len(moved), tap)
        taps[:] = moved.values()


def cache_indices(block: nn.Module) -> list[tuple[nn.Module, str]]:
    """The attributes that give a layer's place in a cache, such as that of keys and values."""
    return [
        (module, name)
        for module in block.modules()
        for name in ("layer_idx", "layer_id")
        if type(vars(module).get(name)) is int
    ]
