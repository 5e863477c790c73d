"""`save_pretrained` of a model that its config no longer describes."""

import copy
import warnings
from pathlib import Path
from types import MethodType
from typing import Any

from torch import nn

from supernet.huggingface import configs
from supernet.huggingface.adapters import unadapted

ORIGINS = "original_keys"
"""On a container that has lost blocks: for each child, its key before any was removed."""
_VARIANT = "pruned"


def guard_saving(model: nn.Module) -> None:
    for module in filter(configs.is_built_from_config, model.modules()):
        # One that the user has replaced stays.
        if isinstance(getattr(module, "save_pretrained", None), MethodType):
            vars(module)["save_pretrained"] = _GuardedSave(module)


class _GuardedSave:
    """`from_pretrained` refuses other shapes by itself, but fills missing layers at random."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        model, built = self._model, configs.skeleton(self._model, {})
        own, stated = _shapes(model), _shapes(built or model)
        fails_to_load = any(own[name] != stated[name] for name in own.keys() & stated.keys())
        if fails_to_load or stated.keys() - own.keys() or _blocks_differ(model, built or model):
            warnings.warn(
                f"No config states this model, so from_pretrained will refuse {save_directory}. "
                "Shrink with space.fit_config, or export a .safetensors file for cafenet.load.",
                stacklevel=2,
            )
            if not fails_to_load:
                _refuse_earlier_weights(Path(save_directory))
                kwargs["variant"] = kwargs.get("variant") or _VARIANT
        return type(model).save_pretrained(model, save_directory, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_GuardedSave":
        return _GuardedSave(copy.deepcopy(self._model, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """As the plain method, so that a pickled model opens without CafeNet."""
        return getattr, (self._model, "save_pretrained")


def _shapes(model: nn.Module) -> dict[str, Any]:
    named = model.named_parameters(remove_duplicate=False)
    return {unadapted(f".{name}"): parameter.shape for name, parameter in named}


def _blocks_differ(model: nn.Module, built: nn.Module) -> bool:
    """A block that has moved up may be built otherwise in its new place, as with a local window."""
    twins = dict(built.named_modules())
    for name, stack in model.named_modules():
        if ORIGINS in vars(stack) and name in twins:
            ours, theirs = (list(map(_settings, each.children())) for each in (stack, twins[name]))
            for key in {key for block in ours + theirs for key in block}:
                # Which blocks are alike is compared, since a cut may leave an unused size stale.
                if _pattern(ours, key) != _pattern(theirs, key):
                    return True
    return False


def _settings(block: nn.Module) -> dict[tuple[str, str], Any]:
    return {
        (name, key): value
        for name, module in block.named_modules()
        for key, value in [*vars(module).items(), ("class", type(module).__name__)]
        if isinstance(value, int | float | str)
    }


def _pattern(blocks: list[dict[tuple[str, str], Any]], key: tuple[str, str]) -> list[int]:
    values = [block.get(key) for block in blocks]
    return list(map(values.index, values))


def _refuse_earlier_weights(folder: Path) -> None:
    for pattern in ("model.safetensors*", "pytorch_model.bin*"):
        for path in folder.glob(pattern):
            raise FileExistsError(f"{path} would load in place of this model. Give another folder.")
