"""A model's inputs and outputs as named tensors in plain containers, which load anywhere."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from keyword import iskeyword
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError
from supernet.tensors import Inputs, tensors_in

Names = Any
"""Lists and dicts like a plain tree's, with a name in place of each tensor."""


def plain(tree: Any) -> Any:
    """Only the tensors, in tuples and dicts."""
    if torch.is_tensor(tree):
        return tree
    if is_dataclass(tree) and not isinstance(tree, Mapping):
        tree = {each.name: getattr(tree, each.name) for each in fields(tree)}
    if isinstance(tree, Mapping):
        return {str(key): plain(child) for key, child in tree.items() if tensors_in(child)}
    if isinstance(tree, tuple | list):
        container = list if isinstance(tree, list) else tuple
        return container(plain(child) for child in tree if tensors_in(child))
    return tuple(tensors_in(tree))


def plain_outputs(outputs: Any) -> Any:
    """No input of the file takes a cache back, so writing one would be wasted work."""
    if isinstance(outputs, Mapping):
        outputs = {key: value for key, value in outputs.items() if not _is_cache(key, value)}
    return plain(outputs)


def _is_cache(key: str, value: Any) -> bool:
    return key == "past_key_values" or type(value).__name__.endswith("Cache")


class Plain(nn.Module):
    """Takes the tensors of `call` in any containers. Its other arguments stay as they are."""

    def __init__(self, network: nn.Module, call: Inputs) -> None:
        super().__init__()
        self.network, self._call = network, call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = iter(tensors_in((args, kwargs)))
        return plain_outputs(self._call.map(lambda _: next(given)).feed(self.network))

    def declare(self, keywords: Iterable[str]) -> None:
        """Name them in `forward`'s signature: torch 2.11 exports no free sizes in `**kwargs`."""
        usual = inspect.signature(self.forward).parameters
        named = [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY)
            for key in keywords
            if key.isidentifier() and not iskeyword(key) and key not in usual
        ]

        def forward(*args: Any, **kwargs: Any) -> Any:
            return Plain.forward(self, *args, **kwargs)

        vars(forward)["__signature__"] = inspect.Signature([usual["args"], *named, usual["kwargs"]])
        vars(self)["forward"] = forward


def signature(network: nn.Module, call: Inputs, outputs: Any) -> dict[str, Names]:
    """The names are those of `forward` and of the outputs; a lone tensor is `input` or `output`."""
    declared = [
        each.name
        for each in inspect.signature(network.forward).parameters.values()
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    order = {"by_place": declared[: len(call.args)], "by_name": declared[len(call.args) :]}
    if len(call.tensors()) == 1 and call.args and torch.is_tensor(call.args[0]):
        declared = ["input"]
    declared += [f"input_{place}" for place in range(len(declared), len(call.args))]
    pairs = zip(call.args, declared, strict=False)
    args = [_names(plain(value), name) for value, name in pairs if tensors_in(value)]
    kwargs = _names(plain(call.kwargs), "")
    outputs = plain_outputs(outputs)
    named = _names(outputs, "" if isinstance(outputs, dict) else "output")
    if set(leaves(named)) & set(leaves([args, kwargs])):
        named = _names(outputs, "output")
    return {"args": args, "kwargs": kwargs, "outputs": named, **order}


def as_traced(names: dict[str, Names], call: Inputs) -> Inputs:
    """Each argument by place or by name, as the file takes it. The model took either."""
    by_place, by_name = names.get("by_place", []), names.get("by_name", [])
    if len(call.args) > len(by_place) + len(by_name):
        return call
    given = dict(zip(by_place + by_name, call.args, strict=False)) | call.kwargs
    return Inputs(tuple(given.pop(name) for name in by_place if name in given), given)


def _names(tree: Any, path: str) -> Names:
    if torch.is_tensor(tree):
        return path
    if isinstance(tree, dict):
        return {key: _names(child, f"{path}_{key}" if path else key) for key, child in tree.items()}
    return [_names(child, f"{path}_{place}") for place, child in enumerate(tree)]


def leaves(names: Names) -> list[str]:
    if isinstance(names, str):
        return [names]
    children = names.values() if isinstance(names, dict) else names
    return [name for child in children for name in leaves(child)]


def picked(names: Names, tree: Any) -> Any:
    """The part of a plain `tree` that has names, and in their order. Labels are left over."""
    if isinstance(names, str) and torch.is_tensor(tree):
        return tree
    if isinstance(names, dict) and isinstance(tree, dict) and names.keys() <= tree.keys():
        return {key: picked(child, tree[key]) for key, child in names.items()}
    if isinstance(names, list) and isinstance(tree, tuple | list) and len(names) <= len(tree):
        return type(tree)(map(picked, names, tree))
    raise InputError(f"The file takes the inputs {', '.join(leaves(names))}, which a batch lacks.")


class _Fields(dict[str, Any]):
    """So that a metric written for Hugging Face's outputs still finds `.logits`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def filled(names: Names, tensor_of: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(names, str):
        return tensor_of(names)
    if isinstance(names, dict):
        return _Fields({key: filled(child, tensor_of) for key, child in names.items()})
    return tuple(filled(child, tensor_of) for child in names)
