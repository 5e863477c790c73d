"""Export a finished network. A file appears only once it has given PyTorch's outputs."""

import math
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error, import_extra
from cafenet.exporting.examples import given_example, without_labels
from cafenet.exporting.formats import HALVES, Runner, check_format_name, open_export, write_export
from cafenet.exporting.free_sizes import FreeSizes, free_batch, free_sizes
from cafenet.exporting.signature import leaves, plain_outputs, signature
from cafenet.files import replacing
from cafenet.runs.card import ModelCard, read_card
from cafenet.runs.examples import load_examples
from cafenet.runs.folder import EXAMPLES, RunFolder
from cafenet.seeding import seeded
from cafenet.zoo.network_files import load_network, resized
from cafenet.zoo.sources import ModelSource
from supernet.tensors import Inputs, copied, tensors_in

_TOLERANCE = 1e-3
_HALF_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Exportable:
    """A finished network, with all that its export and its evaluation need."""

    network: nn.Module
    card: ModelCard
    calls: list[Inputs]
    """As the original was called. Empty where none could be stored."""
    original: ModelSource | None
    """What `load` needs besides a file."""

    @classmethod
    def read(cls, folder: RunFolder, name: str, model: ModelSource | None) -> "Exportable":
        network, card = load_network(path := folder.finished_network(name), model)
        if (folder.path / EXAMPLES).exists():
            calls, rest = load_examples(folder.path / EXAMPLES)
            return cls(network, read_card(card.as_json() | rest, path), calls, model)
        # Of images that CafeNet read, the card tells enough.
        images = torch.randn(4, *card.input.shape, generator=torch.Generator().manual_seed(0))
        return cls(network, card, [Inputs.of(images)] if card.data else [], model)


@dataclass(frozen=True)
class Export:
    """A file that was written and checked."""

    path: Path
    inputs: dict[str, list[int | str]]
    """The shape of each, with a name in place of each size that is free."""
    outputs: list[str]
    error: float
    """The largest difference from PyTorch, relative to the largest output if that is above 1."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        inputs = (f"{name} ({', '.join(map(str, shape))})" for name, shape in self.inputs.items())
        return (
            f"Wrote {self.path}. Its outputs are within {self.error:.1e} of PyTorch's.\n"
            f"It takes {', '.join(inputs)}, and returns {', '.join(self.outputs)}."
        )


def check_destination(path: Path) -> None:
    if not path.suffix or path.is_dir():
        raise InputError(f"{path} must name a file that ends in .onnx, .pt2 or .safetensors.")
    check_format_name(path.suffix.removeprefix("."))
    for module in ("onnxscript", "onnxruntime") if path.suffix == ".onnx" else ():
        import_extra(module, "onnx")
    with as_input_error(f"Cannot write {path}", OSError):
        nearest = next(each for each in path.absolute().parents if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def export_network(exportable: Exportable, path: Path, example: Any = None) -> Export:
    """`example` is the user's inputs to trace, in place of the stored calls."""
    check_destination(path)
    if example is not None:
        exportable = replace(exportable, calls=given_example(example))
    if not exportable.calls:
        raise InputError(
            "The folder holds no example of this model's inputs. Give one in Python: "
            "cafenet.export(folder, path, model=model, example=inputs)."
        )
    with torch.inference_mode(False), seeded(0), as_input_error(f"Cannot write {path}", OSError):
        network, calls = _deployed(exportable, path)
        free, batch = free_sizes(network, calls), free_batch(calls[0])
        try:
            return _checked_export(network, exportable, free, path)
        except InputError as error:
            if free.names.keys() <= batch.names.keys():
                raise
            cause = error
        export = _checked_export(network, exportable, batch, path)
    warnings.warn(
        f"{path} takes only the shapes {export.inputs}. With more sizes free: {cause}", stacklevel=4
    )
    return export


def _deployed(exportable: Exportable, path: Path) -> tuple[nn.Module, list[Inputs]]:
    network = copied(exportable.network).cpu().eval()
    calls = [resized(call, exportable.card) for call in exportable.calls]
    if path.suffix == ".onnx" and (others := _precisions(network) - {torch.float32}):
        warnings.warn(
            f"The model is {others.pop()}, which ONNX Runtime cannot check on a CPU. "
            f"{path} holds it in float32.",
            stacklevel=5,
        )
        network.float()
        calls = [call.map(lambda t: t.float() if t.is_floating_point() else t) for call in calls]
    return network, without_labels(network, calls)


def _precisions(network: nn.Module) -> set[torch.dtype]:
    return {each.dtype for each in network.parameters() if each.is_floating_point()}


def _checked_export(
    network: nn.Module, exportable: Exportable, sizes: FreeSizes, path: Path
) -> Export:
    with replacing(path) as partial:
        try:
            with torch.no_grad():
                outputs = sizes.traced.map(torch.clone).feed(network)
            names = signature(network, sizes.traced, outputs)
            named = leaves([names["args"], names["kwargs"]])
            inputs = dict(zip(named, sizes.shapes(), strict=True))
            own = {"signature": names, "inputs": inputs}
            own |= {"takes_one_example": True} if sizes.traced.is_listed() else {}
            card = exportable.card.model_copy(update=own)
            if not any(each.numel() for each in tensors_in(outputs)):
                warnings.warn(
                    f"The model finds nothing in the example, so the check of {path} says little. "
                    "Give another as `example`.",
                    stacklevel=5,
                )
            write_export(partial, network, card, sizes)
            runner, _ = open_export(partial, exportable.original)
            error = max(_difference(network, runner, call) for call in sizes.checks)
        except (InputError, OSError):
            raise
        except Exception as failure:
            raise InputError(f"Cannot export to {path}: {_cause(failure, path)}") from failure
        if error > (_HALF_TOLERANCE if _precisions(network) & HALVES else _TOLERANCE):
            raise InputError(f"{path} is not written: it would differ from PyTorch by {error:.2g}.")
    return Export(path, inputs, leaves(names["outputs"]), error)


def _cause(error: BaseException, path: Path) -> str:
    """The exporters wrap the cause in pages of advice for their own developers."""
    while error.__cause__:
        error = error.__cause__
    first_line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    way_out = "" if path.suffix == ".safetensors" else " A .safetensors file needs no tracing."
    return f"{first_line[:300].rstrip('.')}.{way_out}"


@torch.no_grad()
def _difference(network: nn.Module, runner: Runner, call: Inputs) -> float:
    expected, actual = (
        tensors_in(plain_outputs(call.map(torch.clone).feed(each))) for each in (network, runner)
    )
    if [each.shape for each in expected] != [each.shape for each in actual]:
        return math.inf
    errors = [0.0]
    for ours, theirs in zip(expected, actual, strict=True):
        if ours.numel():
            # A masked logit may be minus infinity in both.
            gap = (ours.double() - theirs.double()).where(ours != theirs, 0).abs().max()
            scale = ours.double().nan_to_num(0, 0, 0).abs().max().clamp(min=1)
            errors.append((gap / scale).nan_to_num(math.inf, math.inf).item())
    return max(errors)
