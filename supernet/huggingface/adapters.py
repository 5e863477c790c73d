"""PEFT's adapters: those at rest must be cut along, and LoRA's rank is its config's to state."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from supernet.tensors import Inputs

_DOWN_PROJECTION = re.compile(r"(^|\.)lora_(embedding_)?A\.")
_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")


def has_rank_rows(weight: str) -> bool:
    """Whether the weight's rows are a LoRA rank, by which a saved adapter is built and scaled."""
    return bool(_DOWN_PROJECTION.search(weight))


def unadapted(weight: str) -> str:
    """The name that it has without the wrappers of adapters."""
    return _WRAPPED.sub("", weight)


def forget_checkpoint(model: nn.Module) -> None:
    """A saved adapter names its base model's checkpoint, and would load onto the uncut one."""
    for module in model.modules():
        if hasattr(type(module), "init_weights") and "name_or_path" in vars(module):
            vars(module)["name_or_path"] = ""
        for config in (vars(module).get("peft_config") or {}).values():
            config.base_model_name_or_path = None


def with_each_adapter(model: nn.Module, inputs: Inputs) -> Iterator[Inputs]:
    """The same call with each adapter in turn, and with none. It switches the model it runs."""
    configs = (vars(module).get("peft_config") or () for module in model.modules())
    names = sorted({name for each in configs for name in each})
    for active in [*([name] for name in names), []] if names else ():
        yield replace(inputs, through=partial(_switched, active, inputs))


def _switched(
    active: list[str], call: Inputs, model: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    # `set_adapter` and `unmerge` would change the weights, which a traced copy shares.
    for layer in model.modules():
        if hasattr(type(layer), "_active_adapter") or "_active_adapter" in vars(layer):
            vars(layer).update(_active_adapter=active, _disable_adapters=False, merged_adapters=[])
    return replace(call, args=args, kwargs=kwargs).feed(model)
