"""Writing and opening ONNX, pt2 and safetensors files. Each carries its network's card."""

import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cafenet.engine.deployment import (
    Plain,
    onnx_program,
    onnx_session,
    plain,
    quietly,
    teacher_forced,
    traced_onnx,
)
from cafenet.engine.quantization import Feed
from cafenet.errors import InputError, as_input_error, did_you_mean, import_extra
from cafenet.exporting.inputs import FreeSizes, as_traced, filled, leaves, picked
from cafenet.runs.card import Limits, ModelCard, read_card
from cafenet.runs.tensor_files import read_facts
from cafenet.zoo.network_files import load_network, save_network
from cafenet.zoo.sources import ModelSource
from supernet.tensors import Inputs, map_tensors, tensors_in

FORMATS = ("onnx", "pt2", "safetensors")

Runner = Callable[..., Any]
"""Called as the model is."""

_CARD_KEY = "cafenet.json"
# Exporters bound any size by what their integers can hold.
_BEYOND_ANY_SIZE = 1 << 30
_ONE_TENSOR: dict[str, Any] = {"args": ["input"], "kwargs": {}, "outputs": None}
# All that a pt2 archive needs for a graph and its raw tensors.
_PT2_ENTRY = re.compile(
    r"[^/]+/(archive_format|archive_version|byteorder|\.data/\w+|models/model\.json|extra/.+"
    r"|data/(weights/weight_\d+|constants/tensor_\d+|\w+/model_\w+_config\.json))"
)


def check_format_name(name: str) -> None:
    if name not in FORMATS:
        hint = did_you_mean(name, FORMATS)
        raise InputError(f"Unknown format {name!r}. {hint} There are {', '.join(FORMATS)}.")


def write_export(path: Path, network: nn.Module, card: ModelCard, sizes: FreeSizes) -> Limits:
    """A large ONNX file gets a second one beside it, with its weights."""
    if path.suffix == ".safetensors":
        save_network(path, network, card, [sizes.traced])
        return {}
    with quietly():
        return (_write_onnx if path.suffix == ".onnx" else _write_pt2)(path, network, card, sizes)


def files_of_export(path: Path) -> list[Path]:
    """The file and any that holds its weights. Nothing, where it is no export of CafeNet's."""
    try:
        if path.suffix == ".safetensors":
            # A run's own networks have a card too, but no names of inputs.
            return [path] if "inputs" in read_facts(path) else []
        if path.suffix == ".pt2":
            with zipfile.ZipFile(path) as archive:
                return [path for name in archive.namelist() if name.endswith(f"/{_CARD_KEY}")]
        model = import_extra("onnx", "onnx").load(path, load_external_data=False)
    except Exception:
        return []
    if _CARD_KEY not in {each.key for each in model.metadata_props}:
        return []
    places = {entry.value for each in model.graph.initializer for entry in each.external_data}
    return [path, *(each for each in [path.with_name(f"{path.name}.data")] if each.name in places)]


def open_export(
    path: Path, model: ModelSource | None, feeds: list[Feed] | None = None
) -> tuple[Runner, ModelCard]:
    """What an ONNX graph then runs on is added to `feeds`."""
    check_format_name(path.suffix.removeprefix("."))
    if path.suffix == ".safetensors":
        return load_network(path, model)
    with as_input_error(f"{path} is damaged, or no export of CafeNet's", Exception), quietly():
        run, text = _read_onnx(path, feeds) if path.suffix == ".onnx" else _read_pt2(path)
        card = read_card(json.loads(text), path)
    names = card.signature or _ONE_TENSOR

    def runner(*args: Any, **kwargs: Any) -> Any:
        call = as_traced(names, teacher_forced(Inputs(args, kwargs), card.decoder_tokens))
        outputs = run(
            picked(names["args"], plain(call.args)), picked(names["kwargs"], plain(call.kwargs))
        )
        tensors = iter(tensors_in(outputs))
        return filled(names["outputs"], lambda _: next(tensors)) if names["outputs"] else outputs

    def one_by_one(*args: Any, **kwargs: Any) -> Any:
        images = Inputs(args, kwargs).first_list()
        call = Inputs(args, kwargs, listed=bool(images) and images[0].ndim == 3)
        found = [_example(call, row).feed(runner) for row in range(call.batch_size())]
        if torch.is_tensor(found[0]) or not call.listed:
            columns = zip(*map(tensors_in, found), strict=True)
            joined = (torch.cat(each) if each[0].ndim else torch.stack(each) for each in columns)
            return map_tensors(lambda _: next(joined), found[0])
        if len(found) > 1 and not (isinstance(found[0], tuple) and len(found[0]) == 1):
            raise InputError(f"{path} takes one image at a time. Give batches of one.")
        return [each[0] for each in found] if len(found) > 1 else found[0]

    return one_by_one if card.takes_one_example else runner, card


def _example(call: Inputs, row: int) -> Inputs:
    size = call.batch_size()
    if not call.listed:
        return call.map(lambda each: each[row : row + 1] if each.shape[:1] == (size,) else each)

    def taken(value: Any) -> Any:
        is_batch = isinstance(value, list | tuple) and len(value) == size
        return value[row : row + 1] if is_batch else value

    return Inputs(
        tuple(map(taken, call.args)), {key: taken(each) for key, each in call.kwargs.items()}
    )


def _write_pt2(path: Path, network: nn.Module, card: ModelCard, sizes: FreeSizes) -> Limits:
    call, free = sizes.traced, torch.export.ShapesCollection()
    for place, tensor in enumerate(call.tensors()):
        free[tensor] = {dim: torch.export.Dim.DYNAMIC for own, dim in sizes.names if own == place}
    module, keywords = Plain(network, call).eval(), plain(call.kwargs)
    module.declare(keywords)
    program = torch.export.export(module, plain(call.args), keywords, dynamic_shapes=free)
    # They are the user's data, which must not ship with the model.
    program.example_inputs = None
    graphs = (each.graph for each in program.graph_module.modules() if hasattr(each, "graph"))
    for node in (node for graph in graphs for node in graph.nodes):
        # It quotes the user's code, with its path.
        node.meta.pop("stack_trace", None)
    limits = _limits(program, sizes)
    torch.export.save(program, path, extra_files={_CARD_KEY: _card_text(card, limits)})
    return limits


def _read_pt2(path: Path) -> tuple[Runner, str]:
    _refuse_pickles(path)
    extra = {_CARD_KEY: ""}
    module = torch.export.load(path, extra_files=extra).module()
    return lambda args, kwargs: module(*args, **kwargs), extra[_CARD_KEY]


def _refuse_pickles(path: Path) -> None:
    """`torch.export.load` would unpickle them, and has no `weights_only`."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            is_plain = not entry.file_size or bool(_PT2_ENTRY.fullmatch(entry.filename))
            if is_plain and entry.filename.endswith("_config.json"):
                is_plain = all(
                    re.fullmatch(r"(weight|tensor)_\d+", each["path_name"])
                    and not each["use_pickle"]
                    for each in json.loads(archive.read(entry))["config"].values()
                )
            if not is_plain:
                raise InputError(
                    f"{path.name} holds more than a graph and plain tensors "
                    f"({entry.filename.partition('/')[2]}), and unpickling that could run any "
                    "code. Use a .safetensors or an .onnx export."
                )


def _write_onnx(path: Path, network: nn.Module, card: ModelCard, sizes: FreeSizes) -> Limits:
    ir, names, limits = import_extra("onnx_ir", "onnx"), card.signature or {}, {}
    free = tuple(
        {dim: size for dim, size in enumerate(shape) if isinstance(size, str)}
        for shape in sizes.shapes()
    )
    inputs = leaves([names["args"], names["kwargs"]])
    labelled: dict[str, Any] = {"input_names": inputs, "output_names": leaves(names["outputs"])}
    if sizes.traced.is_listed():
        axes = dict(zip(inputs, free, strict=True))
        path.write_bytes(traced_onnx(network, sizes.traced, dynamic_axes=axes, **labelled))
        program = torch.onnx.ONNXProgram(ir.load(path), None)
    else:
        program = onnx_program(network, sizes.traced, dynamic_shapes=(free,), **labelled)
        limits = _limits(program.exported_program, sizes)
    for (place, dim), name in sizes.names.items():
        if name in limits:
            _enforce(program.model.graph, place, dim, *limits[name])
    # The nodes quote the user's code, with its path.
    import_extra("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props[_CARD_KEY] = _card_text(card, limits)
    program.save(path, external_data=False)
    return limits


def replace_card(path: Path, card: ModelCard) -> None:
    """Of an ONNX file. Any other metadata goes."""
    onnx = import_extra("onnx", "onnx")
    model = onnx.load(path, load_external_data=False)
    onnx.helper.set_model_props(model, {_CARD_KEY: json.dumps(card.as_json())})
    path.write_bytes(model.SerializeToString())


def _enforce(graph: Any, place: int, dim: int, low: int, high: int | None) -> None:
    """ONNX has no assertion. So an input is reshaped to the nearest size within the limits."""
    ir, given = import_extra("onnx_ir", "onnx"), graph.inputs[place]
    uses, nodes = list(given.uses()), [ir.node("Shape", [given])]
    for operation, limit, usual in (("Max", low, 0), ("Min", high, _BEYOND_ANY_SIZE)):
        sides = [(limit or usual) if each == dim else usual for each in range(len(given.shape))]
        constant = ir.node("Constant", [], {"value_ints": sides})
        nodes += [constant, ir.node(operation, [*nodes[-1].outputs, *constant.outputs])]
    nodes.append(ir.node("Reshape", [given, *nodes[-1].outputs]))
    for number, node in enumerate(nodes):
        node.name = node.outputs[0].name = f"size_limit_of_{given.name}_{dim}_{number}"
    (checked,) = nodes[-1].outputs
    checked.shape, checked.type = given.shape, given.type
    for user, index in uses:
        user.replace_input_with(index, checked)
    graph.insert_before(graph[0], nodes)


def _read_onnx(path: Path, feeds: list[Feed] | None) -> tuple[Runner, str]:
    session = onnx_session(path)
    declared = session.get_inputs()

    def run(args: Any, kwargs: Any) -> list[torch.Tensor]:
        feed = {
            each.name: (tensor.float() if each.type == "tensor(float)" else tensor).numpy()
            for each, tensor in zip(declared, tensors_in((args, kwargs)), strict=True)
        }
        outputs = session.run(None, feed)
        if feeds is not None:
            feeds.append(feed)
        return list(map(torch.from_numpy, outputs))

    return run, session.get_modelmeta().custom_metadata_map[_CARD_KEY]


def _limits(program: Any, sizes: FreeSizes) -> Limits:
    """The exporter follows one way through a branch on a size, and notes where that holds."""
    inputs = program.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in program.graph.nodes if node.name in inputs]
    ranges = {str(symbol): each for symbol, each in program.range_constraints.items()}
    limits: Limits = {}
    for (place, dim), name in sizes.names.items():
        if found := ranges.get(str(shapes[place][dim])):
            # It states 2 for the least size, whatever the model does.
            low = int(found.lower) if found.lower > 2 else 1
            high = int(found.upper) if found.upper < _BEYOND_ANY_SIZE else None
            limits |= {name: (low, high)} if low > 1 or high else {}
    return limits


def _card_text(card: ModelCard, limits: Limits) -> str:
    return json.dumps(card.model_copy(update={"limits": limits or None}).as_json())
