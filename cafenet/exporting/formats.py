"""Writing and opening ONNX, pt2 and safetensors files. Each carries its network's card."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cafenet.errors import InputError, as_input_error, did_you_mean, import_extra
from cafenet.exporting.free_sizes import FreeSizes
from cafenet.exporting.signature import Plain, as_traced, filled, leaves, picked, plain
from cafenet.runs.card import ModelCard, read_card
from cafenet.zoo.network_files import load_network, save_network
from cafenet.zoo.sources import ModelSource
from supernet.tensors import Inputs, tensors_in

FORMATS = ("onnx", "pt2", "safetensors")
HALVES = {torch.float16, torch.bfloat16}

Runner = Callable[..., Any]
"""Called as the model is."""

_CARD_KEY = "cafenet.json"
_ONE_TENSOR: dict[str, Any] = {"args": ["input"], "kwargs": {}, "outputs": None}


def check_format_name(name: str) -> None:
    if name not in FORMATS:
        hint = did_you_mean(name, FORMATS)
        raise InputError(f"Unknown format {name!r}. {hint} There are {', '.join(FORMATS)}.")


def write_export(path: Path, network: nn.Module, card: ModelCard, sizes: FreeSizes) -> None:
    if path.suffix == ".safetensors":
        save_network(path, network, card, [sizes.traced])
    else:
        with _quietly():
            (_write_onnx if path.suffix == ".onnx" else _write_pt2)(path, network, card, sizes)


def open_export(path: Path, model: ModelSource | None) -> tuple[Runner, ModelCard]:
    check_format_name(path.suffix.removeprefix("."))
    if path.suffix == ".safetensors":
        return load_network(path, model)
    with as_input_error(f"{path} is damaged, or no export of CafeNet's", Exception), _quietly():
        run, text = (_read_onnx if path.suffix == ".onnx" else _read_pt2)(path)
        card = read_card(json.loads(text), path)
    names = card.signature or _ONE_TENSOR

    def runner(*args: Any, **kwargs: Any) -> Any:
        call = as_traced(names, Inputs(args, kwargs))
        outputs = run(
            picked(names["args"], plain(call.args)), picked(names["kwargs"], plain(call.kwargs))
        )
        tensors = iter(tensors_in(outputs))
        return filled(names["outputs"], lambda _: next(tensors)) if names["outputs"] else outputs

    def one_by_one(*args: Any, **kwargs: Any) -> Any:
        call = Inputs(args, kwargs, listed=True)
        found = [_example(call, row).feed(runner) for row in range(call.batch_size())]
        if torch.is_tensor(found[0]):
            return torch.cat(found)
        if len(found) > 1 and not (isinstance(found[0], tuple) and len(found[0]) == 1):
            raise InputError(f"{path} takes one image at a time. Give batches of one.")
        return [each[0] for each in found] if len(found) > 1 else found[0]

    return one_by_one if card.takes_one_example else runner, card


def _example(call: Inputs, row: int) -> Inputs:
    def taken(value: Any) -> Any:
        is_batch = isinstance(value, list | tuple) and len(value) == call.batch_size()
        return value[row : row + 1] if is_batch else value

    return Inputs(
        tuple(map(taken, call.args)), {key: taken(each) for key, each in call.kwargs.items()}
    )


def _write_pt2(path: Path, network: nn.Module, card: ModelCard, sizes: FreeSizes) -> None:
    call, free = sizes.traced, torch.export.ShapesCollection()
    for place, tensor in enumerate(call.tensors()):
        free[tensor] = {dim: torch.export.Dim.DYNAMIC for own, dim in sizes.names if own == place}
    module, keywords = Plain(network, call).eval(), plain(call.kwargs)
    module.declare(keywords)
    program = torch.export.export(module, plain(call.args), keywords, dynamic_shapes=free)
    # They are the user's data, which must not ship with the model.
    program.example_inputs = None
    torch.export.save(program, path, extra_files={_CARD_KEY: json.dumps(card.as_json())})


def _read_pt2(path: Path) -> tuple[Runner, str]:
    extra = {_CARD_KEY: ""}
    module = torch.export.load(path, extra_files=extra).module()
    return lambda args, kwargs: module(*args, **kwargs), extra[_CARD_KEY]


def _write_onnx(path: Path, network: nn.Module, card: ModelCard, sizes: FreeSizes) -> None:
    names = card.signature
    free = tuple(
        {dim: size for dim, size in enumerate(shape) if isinstance(size, str)}
        for shape in sizes.shapes()
    )
    module, inputs = Plain(network, sizes.traced).eval(), tuple(sizes.traced.tensors())
    labelled: dict[str, Any] = {
        "input_names": leaves([names["args"], names["kwargs"]]),
        "output_names": leaves(names["outputs"]),
    }
    if sizes.traced.is_listed():
        # Only the older exporter follows a detector, whose shapes depend on what it finds.
        axes = dict(zip(labelled["input_names"], free, strict=True))
        torch.onnx.export(module, inputs, path, dynamo=False, dynamic_axes=axes, **labelled)
        onnx = import_extra("onnx", "onnx")
        model = onnx.load(path)
        model.metadata_props.add(key=_CARD_KEY, value=json.dumps(card.as_json()))
        onnx.save(model, path)
        return
    # Fused attention has other strides than its decomposition, on which a later view fails.
    with sdpa_kernel(SDPBackend.MATH):
        program: Any = torch.onnx.export(
            module, inputs, dynamo=True, dynamic_shapes=(free,), verbose=False, **labelled
        )
    program.model.metadata_props[_CARD_KEY] = json.dumps(card.as_json())
    program.save(path, external_data=False)


def _read_onnx(path: Path) -> tuple[Runner, str]:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    declared = session.get_inputs()

    def run(args: Any, kwargs: Any) -> list[torch.Tensor]:
        feed = {
            each.name: (tensor.float() if each.type == "tensor(float)" else tensor).numpy()
            for each, tensor in zip(declared, tensors_in((args, kwargs)), strict=True)
        }
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return run, session.get_modelmeta().custom_metadata_map[_CARD_KEY]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn about their own internals, and print the graph when they fail."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)
