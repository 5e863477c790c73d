"""A finished network as shapes and attributes, so that loading it needs no tracing."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error
from cafenet.runs.folder import check_format
from cafenet.runs.tensor_files import load_tensors, save_tensors
from cafenet.seeding import seeded
from cafenet.zoo.sources import ModelSource, build_skeleton, is_users_code
from cafenet.zoo.structure import torch_layers
from supernet.huggingface.configs import configs_of, sizes_in_configs, update
from supernet.removal import removals, repeat_removals
from supernet.tensors import named_tensors


def save_network(path: Path, network: nn.Module, card: dict[str, Any]) -> None:
    """`card` says what the network is: its format, model, input, classes and widths."""
    attributes = {
        name: sizes for name, module in network.named_modules() if (sizes := _sizes(module))
    }
    facts = card | {"attributes": attributes, "layers": torch_layers(network)}
    facts |= {"removals": removals(network), "configs": sizes_in_configs(network)}
    save_tensors(path, named_tensors(network), facts)


def load_network(path: Path, model: ModelSource | None) -> tuple[nn.Module, dict[str, Any]]:
    tensors, card = load_tensors(path)
    check_format(card, path)
    channels = next(iter(card["input"]["shape"]), 1)
    with seeded(0):
        network = build_skeleton(model_to_use(card["model"], model), len(card["classes"]), channels)
    problem = f"{path} was made from {card['model']}, and the given model lacks its blocks"
    with as_input_error(problem, (AttributeError, KeyError)):
        repeat_removals(network, card.pop("removals", {}))
    own = named_tensors(network)
    if differing := sorted(own.keys() ^ tensors.keys()):
        owner = "the given model" if differing[0] in own else "the stored network"
        raise InputError(
            f"{path} was made from {card['model']}, and only {owner} has {differing[0]}."
        )
    layers, given = card.pop("layers", {}), torch_layers(network)
    for name, layer in layers.items() if model is not None else ():
        if given.get(name) != layer:
            raise InputError(
                f"{path} was made from a model whose {name} is {layer}, but in the given one it is "
                f"{given.get(name, 'another layer')}."
            )
    for name, tensor in own.items():
        tensor.data = tensors[name]
    for name, sizes in card.pop("attributes").items():
        module = network.get_submodule(name)
        for key in sizes.keys() & _sizes(module).keys():
            setattr(module, key, tuple(sizes[key]) if isinstance(sizes[key], list) else sizes[key])
    configs = configs_of(network)
    for owner, sizes in card.pop("configs", {}).items():
        if owner in configs:
            update(configs[owner], sizes)
    network.eval()
    return network, card


def model_to_use(stored: str, given: ModelSource | None) -> ModelSource:
    if given is not None:
        return given
    if is_users_code(stored):
        raise InputError(
            f"The model of this run is your own ({stored}), and CafeNet runs no code that only a "
            "run names. Give the original again: --model FILE.py:NAME, or model= in Python."
        )
    return stored


def example_input(card: dict[str, Any], batch: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(batch)
    return torch.randn(batch, *card["input"]["shape"], generator=generator)


def _sizes(module: nn.Module) -> dict[str, Any]:
    """All that a cut may have changed: any whole number can be one that `forward` reshapes by."""
    return {
        key: value
        for key, value in vars(module).items()
        if type(value) is int or (key == "normalized_shape" and isinstance(value, tuple | list))
    }
