"""What tells one model from another, whatever its weights. Stored files depend on both forms."""

from typing import Any

from torch import nn

from cafenet.zoo.names import parse_name

# Named, because what a layer prints of itself changes between versions of torch.
_GEOMETRY = ("stride", "padding", "dilation", "kernel_size")
_SETTINGS = (*_GEOMETRY, "groups", "p", "negative_slope")


def model_structure(name: str, model: nn.Module) -> tuple[list[Any], list[Any]]:
    """Its layers and its tensors' shapes, by which a run knows it."""
    layers = [
        (type(module).__name__, list(_settings(module, _SETTINGS).values()))
        for module in model.modules()
    ]
    if (zoo := parse_name(name)) and zoo.stack:
        # Cells can be wired otherwise, and keep all their layers.
        layers.append(("stack", list(zoo.stack.model_dump().values())))
    state = model.state_dict()
    return layers, [(key, tuple(getattr(each, "shape", ()))) for key, each in state.items()]


def torch_layers(model: nn.Module) -> dict[str, str]:
    """What holds at any widths. A user's own classes are left out, since they may be renamed."""

    def described(layer: nn.Module) -> str:
        settings = (f"{key}={value}" for key, value in _settings(layer, _GEOMETRY).items())
        return f"{type(layer).__name__}({', '.join(settings)})"

    return {
        name: described(module)
        for name, module in model.named_modules()
        if type(module).__module__.startswith("torch.nn.") and not list(module.children())
    }


def _settings(layer: nn.Module, keys: tuple[str, ...]) -> dict[str, Any]:
    own = vars(layer)
    return {key: own[key] for key in keys if isinstance(own.get(key), int | float | tuple)}
