"""A finished network as shapes and attributes, so that loading it needs no tracing."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error
from cafenet.runs.card import ModelCard, input_shape, read_card
from cafenet.runs.tensor_files import decode, encode, load_tensors, save_tensors, unstorable
from cafenet.seeding import seeded
from cafenet.zoo import hugging_face
from cafenet.zoo.sources import ModelSource, build_skeleton, is_hugging_face, is_users_code
from cafenet.zoo.structure import torch_layers
from supernet.dimensions import Widths
from supernet.huggingface.adapters import forget_checkpoint
from supernet.huggingface.configs import configs_of, sizes_in_configs, update
from supernet.huggingface.modeling_pruned import make_saveable, removals, repeat_removals
from supernet.layout import feature_taps
from supernet.network import Supernet
from supernet.tensors import HALVES, Inputs, copied, named_tensors, tensors_in
from supernet.tracing.resolutions import Resizing, image_sides

_PROBED_TOKENS = 16
_PROJECTIONS = 8
# Another CPU rounds otherwise, and a model may have run under its own autocast.
_PROBE_TOLERANCE = 0.03
_HALF_PROBE_TOLERANCE = 0.1


def narrowed_card(card: ModelCard, net: Supernet, widths: Widths, example: Inputs) -> ModelCard:
    """A run's `card`, for one of its networks, which may want smaller images."""
    shape, wanted = input_shape(example), input_shape(net.resolution.inputs(example, widths))
    changes: dict[str, Any] = {"widths": dict(widths)}
    if wanted != shape:
        resizing = net.resolution.resizings[wanted[1]]
        way = {"resized_by": "bilinear, with antialiasing", "sides_multiple_of": resizing.multiple}
        sizes = {"shape": wanted, "resized_from": shape}
        changes["input"] = card.input.model_copy(update=sizes | way)
        changes["output_scales"] = [sides and list(map(str, sides)) for sides in resizing.maps]
    return card.model_copy(update=changes)


def resizing_for(call: Inputs, card: ModelCard) -> Resizing | None:
    """None where the resolution is the original's, or the images have the network's size."""
    before, after = card.input.resized_from, card.input.shape
    if not before or image_sides(call) == tuple(after[1:]):
        return None
    scales = card.output_scales or []
    maps = tuple((Fraction(each[0]), Fraction(each[1])) if each else None for each in scales)
    return Resizing(Fraction(after[1], before[1]), maps, card.input.sides_multiple_of or 1)


def resized(call: Inputs, card: ModelCard) -> Inputs:
    resizing = resizing_for(call, card)
    return resizing.inputs(call) if resizing else call


def save_network(
    path: Path, network: nn.Module, card: ModelCard, calls: Sequence[Inputs] = ()
) -> None:
    """The example `calls` show how to probe it, so that another `forward` is noticed on loading."""
    attributes = {
        name: sizes for name, module in network.named_modules() if (sizes := _sizes(module))
    }
    facts = card.as_json() | {"attributes": attributes, "layers": torch_layers(network)}
    facts |= {"removals": removals(network), "configs": sizes_in_configs(network)}
    facts["feature_taps"] = {
        name: taps for name, module in network.named_modules() if (taps := feature_taps(module))
    }
    if is_hugging_face(card.model) and hugging_face.knows_its_original(network):
        facts["hugging_face"] = hugging_face.stored_configs(network)
    extra = _extra_state(network)
    extra = {name: extra[name] for name in extra.keys() - unstorable(extra).keys()}
    facts["extra_state"] = sorted(extra)
    facts["probe"] = _probe(network, resized(calls[0], card)) if calls else None
    save_tensors(path, named_tensors(network) | extra, facts)


def load_network(path: Path, model: ModelSource | None) -> tuple[nn.Module, ModelCard]:
    if path.suffix in (".onnx", ".pt2"):
        raise InputError(
            f"{path} holds a graph, and not the model's own class. `load` takes a run folder or a "
            ".safetensors export. Open a .pt2 file with torch.export.load, and an .onnx file with "
            "ONNX Runtime."
        )
    tensors, facts = load_tensors(path)
    card = read_card(facts, path)
    extra = {name: tensors.pop(name) for name in facts.get("extra_state", [])}
    channels = next(iter(card.input.shape), 1)
    with seeded(0):
        if model is None and "hugging_face" in facts:
            network = hugging_face.from_stored(facts["hugging_face"], card.model)
        else:
            network = build_skeleton(model_to_use(card.model, model), len(card.classes), channels)
    make_saveable(network)
    forget_checkpoint(network)
    problem = f"{path} was made from {card.model}, and the given model lacks its blocks"
    with as_input_error(problem, (AttributeError, KeyError)):
        repeat_removals(network, facts.get("removals", {}))
    if differing := sorted(named_tensors(network).keys() ^ tensors.keys()):
        owner = "the stored network" if differing[0] in tensors else "the given model"
        raise InputError(f"{path} was made from {card.model}, and only {owner} has {differing[0]}.")
    given = torch_layers(network)
    for name, layer in facts.get("layers", {}).items() if model is not None else ():
        if given.get(name) != layer:
            raise InputError(
                f"{path} was made from a model whose {name} is {layer}, but in the given one it is "
                f"{given.get(name, 'another layer')}."
            )
    _restore_shapes(network, tensors, facts)
    _restore_extra_state(network, extra, path)
    if model is not None and facts.get("probe") and _answers_otherwise(network, facts["probe"]):
        raise InputError(
            f"With the weights of {path}, the given model computes something else than "
            f"{card.model} did. Give it with the `forward` and the settings that it had then."
        )
    return network.eval(), card


def model_to_use(stored: str, given: ModelSource | None) -> ModelSource:
    if given is not None:
        return given
    if is_users_code(stored):
        raise InputError(
            f"The model of this run is your own ({stored}), and CafeNet runs no code that only a "
            "run names. Give the original again: --model FILE.py:NAME, or model= in Python."
        )
    return stored


def _sizes(module: nn.Module) -> dict[str, Any]:
    """All that a cut may have changed: any whole number can be one that `forward` reshapes by."""
    return {
        key: value
        for key, value in vars(module).items()
        if type(value) is int or (key == "normalized_shape" and isinstance(value, tuple | list))
    }


def _restore_shapes(network: nn.Module, tensors: dict[str, Any], facts: dict[str, Any]) -> None:
    for name, tensor in named_tensors(network).items():
        if tensor.layout == tensors[name].layout == torch.strided:
            tensor.data = tensors[name]
        else:
            owner, _, key = name.rpartition(".")
            is_weight = isinstance(tensor, nn.Parameter)
            new = nn.Parameter(tensors[name], tensor.requires_grad) if is_weight else tensors[name]
            setattr(network.get_submodule(owner), key, new)
    for name, sizes in facts["attributes"].items():
        module = network.get_submodule(name)
        for key in sizes.keys() & _sizes(module).keys():
            setattr(module, key, tuple(sizes[key]) if isinstance(sizes[key], list) else sizes[key])
    configs = configs_of(network)
    for owner, sizes in facts.get("configs", {}).items():
        if owner in configs:
            update(configs[owner], sizes)
    for name, taps in facts.get("feature_taps", {}).items():
        feature_taps(network.get_submodule(name))[:] = taps


def _extra_state(network: nn.Module) -> dict[str, Any]:
    """What its state dict holds besides parameters and buffers."""
    named = named_tensors(network)
    known = set(map(id, named.values()))
    state = network.state_dict(keep_vars=True)
    return {key: each for key, each in state.items() if key not in named and id(each) not in known}


def _restore_extra_state(network: nn.Module, stored: dict[str, Any], path: Path) -> None:
    wanted = _extra_state(network)
    if lacking := sorted(wanted.keys() - stored.keys()):
        warnings.warn(
            f"{path} does not hold {', '.join(lacking)}, so the given model's own state is kept "
            "there. Only tensors and plain data are stored.",
            stacklevel=4,
        )
    if stored:
        state = network.state_dict()
        state.update(stored)
        with as_input_error(f"The given model does not take the state in {path}", Exception):
            network.load_state_dict(state)


def _probe(network: nn.Module, call: Inputs) -> dict[str, Any] | None:
    """What it answers to made-up inputs, since a file that is shipped must hold no data."""
    if not _can_be_made_up([call.args, call.kwargs]):
        return None
    for tokens in (_PROBED_TOKENS, None):
        # Made-up inputs need not suit every model.
        with suppress(Exception):
            few = call.with_batch_size(2)
            described = encode((few.args, few.kwargs), partial(_described, tokens))
            answers = _answers(network, described)
            if all(map(math.isfinite, answers)):
                return {"call": described, "answers": answers}
    return None


def _can_be_made_up(inputs: Any) -> bool:
    """Texts, paths and plain numbers would be stored as they are."""
    if isinstance(inputs, Mapping | tuple | list):
        return all(map(_can_be_made_up, inputs.values() if isinstance(inputs, Mapping) else inputs))
    return inputs is None or isinstance(inputs, bool | torch.Tensor)


def _answers_otherwise(network: nn.Module, probe: dict[str, Any]) -> bool:
    is_half = any(each.dtype in HALVES for each in network.parameters())
    tolerance = _HALF_PROBE_TOLERANCE if is_half else _PROBE_TOLERANCE
    # A model may need a GPU. One that fails everywhere gives no wrong answer either.
    with suppress(Exception):
        now, then = _answers(network, probe["call"]), probe["answers"]
        return not math.dist(now, then) <= tolerance * math.hypot(*then)
    return False


def _described(most_tokens: int | None, tensor: torch.Tensor) -> list[Any]:
    """Its precision, shape and range."""
    shape, (low, high) = list(tensor.shape), tensor.double().nan_to_num(0, 0, 0).aminmax()
    if not tensor.is_floating_point():
        shape[1:2] = [min(size, most_tokens or size) for size in shape[1:2]]
        # A negative label is one to ignore, and a mask with gaps may leave a token nothing to see.
        low, high = (high if high <= 1 else low.clamp(min=0)), high + 0.99
    return [str(tensor.dtype).removeprefix("torch."), shape, float(low), float(high)]


@torch.no_grad()
def _answers(network: nn.Module, described: Any) -> list[float]:
    """A few projections of its first output. They are from the CPU, on which it is loaded."""

    def made_up(description: list[Any]) -> torch.Tensor:
        kind, shape, low, high = description
        values = low + (high - low) * _noise(math.prod(shape)).view(shape)
        dtype = getattr(torch, kind)
        return (values if dtype.is_floating_point else values.floor()).to(dtype)

    weights = {id(each): nn.Parameter(each.cpu(), False) for each in network.parameters()}
    with seeded(0), warnings.catch_warnings(action="ignore"):
        outputs = Inputs(*decode(described, made_up)).feed(copied(network, weights).cpu().eval())
    first = next(each for each in tensors_in(outputs) if each.ndim and each.is_floating_point())
    signed = first.double().flatten().nan_to_num(math.nan, 0, 0) * (_noise(first.numel()) - 0.5)
    return [float(part.sum()) for part in signed.tensor_split(_PROJECTIONS)]


def _noise(count: int) -> torch.Tensor:
    """From 0 to 1, by whole numbers, so that it is the same on any machine and in any version."""
    prime, places = 1_000_003, torch.arange(count) + 1000
    return (places * places % prime * places % prime * 7919 % prime).double() / prime
