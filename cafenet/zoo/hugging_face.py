"""Hugging Face models by name or from a folder. Only transformers' own classes are ever built."""

import inspect
import os
import re
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error, import_extra
from supernet.huggingface import modeling_pruned
from supernet.tensors import Inputs

PREFIX = "hf:"

# A mistyped run folder, model file or recipe is not looked up on the hub.
_OWNER_AND_NAME = re.compile(r"(?!runs/)(?P<owner>\w[\w.-]*)/[\w.-]+(?<!\.py)(?<!\.toml)")
_EXAMPLE_TOKENS = 128
_EXAMPLE_SAMPLES = 16_000


def is_saved_folder(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(path, "config.json"))


def prefixed(name: str) -> str:
    """A saved folder, or an `owner/name` that is no path here, as a run records it."""
    if is_saved_folder(path := os.path.expanduser(name.removeprefix(PREFIX))):
        return PREFIX + os.path.abspath(path)
    match = _OWNER_AND_NAME.fullmatch(name)
    return PREFIX + name if match and not os.path.exists(match["owner"]) else name


def pretrained(name: str, given: nn.Module | None = None) -> nn.Module:
    """The user's `given` model only lends its class, or that of the model which it wraps."""
    source = name.removeprefix(PREFIX)
    with as_input_error(f"Cannot load {source}", Exception):
        kinds: list[Any] = [type(each) for each in given.modules()] if given is not None else []
        kind = next((each for each in kinds if hasattr(each, "config_class")), None)
        config = kind.config_class.from_pretrained(source) if kind else _config(source)
        kind = kind or _class_of(config, source)
        if kinds and (kind not in kinds or config.architectures != [kind.__name__]):
            raise InputError(
                f"{source} holds a {config.architectures[0]}, and the given model is none."
            )
        return modeling_pruned.load(kind, source, config=config, trust_remote_code=False)


def untrained(name: str) -> nn.Module:
    source = name.removeprefix(PREFIX)
    with as_input_error(f"Cannot build {source}", Exception):
        config = _config(source)
        return modeling_pruned.build(_class_of(config, source), config)


def knows_its_original(network: nn.Module) -> bool:
    return hasattr(vars(network).get("save_pretrained"), "original_config")


def stored_configs(network: Any) -> dict[str, Any]:
    """For `from_stored`, so that a network's file needs neither the hub nor the first folder."""
    config = network.save_pretrained.original_config().to_diff_dict()
    generation = network.generation_config.to_diff_dict() if network.can_generate() else None
    return {"model": config | {"architectures": [type(network).__name__]}, "generation": generation}


def from_stored(configs: dict[str, Any], name: str) -> nn.Module:
    transformers = import_extra("transformers", "transformers")
    with as_input_error(f"Cannot build {name}", Exception):
        config = transformers.AutoConfig.for_model(**configs["model"])
        model = _class_of(config, name)(config)
        if configs["generation"]:
            model.generation_config = model.generation_config.from_dict(configs["generation"])
    return model


def example_inputs(model: Any) -> Inputs:
    """Two made-up texts, images or sounds, as the model takes them."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    text, vision = config.get_text_config(), getattr(config, "vision_config", config)
    inputs: dict[str, torch.Tensor] = {}
    names = {model.main_input_name, *({"input_ids", "pixel_values"} & takes.keys())}
    length = min(_EXAMPLE_TOKENS, getattr(text, "max_position_embeddings", None) or _EXAMPLE_TOKENS)
    tokens = torch.arange(2 * length).view(2, length) % getattr(text, "vocab_size", 1)
    if "input_ids" in names:
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if config.is_encoder_decoder and type(getattr(config, "eos_token_id", None)) is int:
            # A classifier reads the last token, and wants as many of these in each text.
            tokens[tokens == config.eos_token_id] = 0
            tokens[:, -1] = config.eos_token_id
    # A chat model needs a token for each patch of an image, and runs without one.
    if "pixel_values" in names and not ("input_ids" in names and model.can_generate()):
        size = getattr(getattr(vision, "encoder", vision), "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.zeros(2, getattr(vision, "num_channels", 3), *sides)
    if "input_values" in names:
        inputs["input_values"] = torch.zeros(2, _EXAMPLE_SAMPLES)
    if "input_features" in names and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        inputs["input_features"] = torch.zeros(2, config.num_mel_bins, frames)
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens.clone()
    call = Inputs.of({name: each for name, each in inputs.items() if name in takes})
    problem = (
        f"Made-up inputs do not suit a {type(model).__name__}. In Python, "
        "cafenet.Supernet(model, batch) has its groups. The cause"
    )
    with as_input_error(problem, Exception), torch.no_grad():
        call.feed(model.eval())
    return call


def _config(source: str) -> Any:
    transformers = import_extra("transformers", "transformers")
    stated, _ = transformers.PreTrainedConfig.get_config_dict(source)
    if "auto_map" in stated and stated.get("model_type") not in transformers.CONFIG_MAPPING:
        raise _needs_code(source)
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


def _class_of(config: Any, source: str) -> Any:
    transformers = import_extra("transformers", "transformers")
    if getattr(config, "pruning", {}).get("remote_code"):
        raise _needs_code(source)
    if not config.architectures:
        return transformers.MODEL_MAPPING[type(config)]
    kind = getattr(transformers, config.architectures[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise _needs_code(source)
    return kind


def _needs_code(source: str) -> InputError:
    return InputError(
        f"The class of {source} is not one of transformers' own, and CafeNet runs no code that a "
        "model brings. Build it yourself, and give --model FILE.py:NAME, or model= in Python."
    )
