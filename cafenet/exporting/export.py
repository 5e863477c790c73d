"""Export a finished network. A file appears only once it has given PyTorch's outputs."""

import math
import os
import shutil
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cafenet.engine.deployment import (
    decoder_tokens,
    in_float32,
    plain_outputs,
    without_autocast,
    without_labels,
)
from cafenet.errors import InputError, as_input_error, import_extra
from cafenet.exporting.formats import (
    Runner,
    check_format_name,
    files_of_export,
    open_export,
    write_export,
)
from cafenet.exporting.inputs import (
    BATCH,
    LARGEST_BATCH,
    FreeSizes,
    leaves,
    signature,
    size_choices,
)
from cafenet.files import PARTIAL, replacing
from cafenet.report.summary import FileRow, files_table
from cafenet.runs.card import InputCard, Limits, ModelCard, input_shape, read_card
from cafenet.runs.examples import example_calls, load_examples
from cafenet.runs.folder import EXAMPLES, RunFolder
from cafenet.seeding import seeded
from cafenet.zoo.hugging_face import PREFIX
from cafenet.zoo.network_files import load_network, resized
from cafenet.zoo.sources import ModelSource, describe, is_hugging_face, is_users_code
from cafenet.zoo.user_files import names_a_function
from supernet.tensors import HALVES, Inputs, copied, tensors_in, throwaway

_TOLERANCE = 1e-3
_HALF_TOLERANCE = 2e-2
_ORIGIN = "_export_origin"


@dataclass(frozen=True, repr=False)
class _Origin:
    """On a module that a user gets. Its copies share it, but no pickle holds their data."""

    card: ModelCard
    calls: list[Inputs]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()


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
        return cls.without_calls(network, card, model)

    @classmethod
    def without_calls(
        cls, network: nn.Module, card: ModelCard, model: ModelSource | None
    ) -> "Exportable":
        """Of images that CafeNet read, the card tells enough."""
        images = torch.randn(4, *card.input.shape, generator=torch.Generator().manual_seed(0))
        return cls(network, card, [Inputs.of(images)] if card.data else [], model)

    @classmethod
    def of(cls, module: nn.Module, example: Any) -> "Exportable":
        """Any module, with the card and the calls that `handed_out` has left on it."""
        module = getattr(module, "_orig_mod", module)  # Of torch.compile.
        origin = vars(module).get(_ORIGIN)
        if isinstance(origin, _Origin) and (origin.calls or example is not None):
            original = module if is_users_code(origin.card.model) else None
            return cls(module, origin.card, origin.calls, original)
        if example is None:
            raise InputError(
                f"This {type(module).__name__} has no example inputs: only a result's model and "
                "its copies do, and a saved one holds no data. Give a batch of inputs as example=."
            )
        shape = InputCard(shape=input_shape(_given_calls(example)[0]))
        return cls(module, ModelCard(model=describe(module), input=shape), [], module)

    def handed_out(self) -> nn.Module:
        """The network, such that `of` takes it back."""
        if self.network is not self.original:
            vars(self.network)[_ORIGIN] = _Origin(self.card, self.calls)
        return self.network


@dataclass(frozen=True)
class Export:
    """A file that was written and checked."""

    path: Path
    inputs: dict[str, list[int | str]]
    """The shape of each, with a name in place of each size that is free."""
    outputs: list[str]
    error: float
    """The largest difference from PyTorch, relative to the largest output if that is above 1."""
    limits: Limits
    """Outside them, the file raises an error."""
    weights: Path | None
    """A second file that must go with it, where they are too large for one ONNX file."""
    rows: Sequence[FileRow] = ()
    """Of int8: the original and the small network, each in fp32 and in int8. The last is this."""
    timed_in: str = ""

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        inputs = (f"{name} ({', '.join(map(str, shape))})" for name, shape in self.inputs.items())
        files = f"{self.path}, with its weights in {self.weights}" if self.weights else self.path
        check = f"Its outputs are within {self.error:.1e} of PyTorch's."
        return (
            f"Wrote {files}. {'It computes in int8.' if self.rows else check}\n"
            f"It takes {', '.join(inputs)}, and returns {', '.join(self.outputs)}."
            + "".join(f" It needs a {_range(name, *each)}." for name, each in self.limits.items())
            + (f"\n\n{files_table(self.rows, self.timed_in)}" if self.rows else "")
        )


@dataclass(frozen=True)
class Draft:
    """An export that lies in a scratch folder, with what it was checked against."""

    export: Export
    card: ModelCard
    network: nn.Module
    checks: list[Inputs]

    def published(self, path: Path) -> Export:
        return replace(self.export, path=path, weights=_publish(self.export.path, path))


def _range(name: str, low: int, high: int | None) -> str:
    return f"{name} of {low} to {high}" if high else f"{name} of {low} or more"


def check_destination(path: Path, keep: Iterable[Path] = ()) -> None:
    """`keep` is what the command needs besides: its weights file, and its run folder to come."""
    if not path.suffix or path.is_dir():
        raise InputError(f"{path} must name a file that ends in .onnx, .pt2 or .safetensors.")
    check_format_name(path.suffix.removeprefix("."))
    for module in ("onnxscript", "onnxruntime") if path.suffix == ".onnx" else ():
        import_extra(module, "onnx")
    with as_input_error(f"Cannot write {path}", OSError):
        target, kept = path.resolve(), [each.resolve() for each in keep]
        for home in target.parents[:2]:
            place = target.relative_to(home).parts[0]
            is_run = home in kept or RunFolder(home).exists()
            if is_run and place in ("networks", "checkpoints", EXAMPLES):
                raise InputError(f"{path} is a place of the run {home}'s own. Give another path.")
        if target in kept:
            raise InputError(f"{path} holds the original's weights. Give another path.")
        if path.exists() and path.stat().st_size and not files_of_export(path):
            raise _taken(path)
        tempfile.TemporaryFile(dir=next(each for each in target.parents if each.exists())).close()


def _taken(path: Path) -> InputError:
    return InputError(
        f"{path} exists, and is no earlier export of CafeNet's. Give another path, or delete it."
    )


def export_network(exportable: Exportable, path: Path, example: Any = None) -> Export:
    """`example` is the user's inputs to trace, in place of the stored calls."""
    with checked_draft(exportable, path, example) as draft:
        return draft.published(path)


@contextmanager
def checked_draft(exportable: Exportable, path: Path, example: Any) -> Iterator[Draft]:
    """It is deleted when the block ends."""
    check_destination(path)
    calls = exportable.calls if example is None else _given_calls(example)
    if not calls:
        raise InputError(
            "The folder holds no example of this model's inputs. Give one in Python: "
            "cafenet.export(folder, path, model=model, example=inputs)."
        )
    precision = without_autocast() if path.suffix == ".onnx" else nullcontext()
    home = next(each for each in path.absolute().parents if each.exists())
    with (
        as_input_error(f"Cannot write {path}", OSError),
        tempfile.TemporaryDirectory(PARTIAL, ".", home, ignore_cleanup_errors=True) as scratch,
        torch.inference_mode(False),
        seeded(0),
        precision,
    ):
        yield _freest_draft(_deployed(exportable, calls, path), path, Path(scratch))


def _freest_draft(deployed: Exportable, path: Path, scratch: Path) -> Draft:
    failures: list[str] = []
    for number, sizes in enumerate(size_choices(deployed.network, deployed.calls)):
        # Under its final name, by which a large ONNX file refers to its weights.
        (file := scratch / str(number) / path.name).parent.mkdir()
        try:
            draft = _checked(deployed, sizes, path, file)
        except _Unfaithful as failure:
            failures.append(str(failure))
            cause = failure.__cause__
            shutil.rmtree(file.parent, ignore_errors=True)
            continue
        if failures:
            warnings.warn(
                f"{path} takes only the shapes {draft.export.inputs}. With more sizes free: "
                f"{failures[0]}",
                stacklevel=6,
            )
        return draft
    raise InputError(f"Cannot export to {path}: {failures[-1]}") from cause


class _Unfaithful(Exception):
    """No file with these free sizes computes what the network does."""


def _given_calls(example: Any) -> list[Inputs]:
    call = Inputs.of(example)
    if not call.batch_size():
        raise InputError(
            "`example` must be a batch of inputs: a tensor, a tuple of arguments or a dict of "
            f"keyword arguments. It is {example!r:.80}."
        )
    return example_calls(call)


def _deployed(exportable: Exportable, calls: list[Inputs], path: Path) -> Exportable:
    network = copied(exportable.network).cpu().eval()
    calls = [resized(call, exportable.card) for call in calls]
    if path.suffix == ".onnx" and (others := _precisions(network) - {torch.float32}):
        warnings.warn(
            f"The model is {others.pop()}, which ONNX Runtime cannot check on a CPU. "
            f"{path} holds it in float32.",
            stacklevel=6,
        )
        network, calls = network.float(), list(map(in_float32, calls))
    inputs = without_labels(network, calls)
    card = exportable.card.model_copy(update={"decoder_tokens": decoder_tokens(network, calls[0])})
    return Exportable(network, card, inputs, exportable.original)


def _precisions(network: nn.Module) -> set[torch.dtype]:
    return {each.dtype for each in network.parameters() if each.is_floating_point()}


def _checked(deployed: Exportable, sizes: FreeSizes, path: Path, file: Path) -> Draft:
    network = deployed.network
    try:
        card = _card_of_export(deployed.card, network, sizes, path)
        limits = write_export(file, _with_stale_caches(network, sizes), card, sizes)
        least, most = limits.get(BATCH, (1, None))
        if least > 1 or (most and most < LARGEST_BATCH):
            raise _Unfaithful(f"It would hold only for a {_range(BATCH, least, most)}.")
        (runner, stored), checks = open_export(file, deployed.original), sizes.checks_within(limits)
        error = _largest_difference(network, runner, checks)
    except (InputError, OSError, _Unfaithful):
        raise
    except Exception as failure:
        raise _Unfaithful(_cause(failure, path)) from failure
    outputs = leaves((card.signature or {})["outputs"])
    export = Export(file, card.inputs or {}, outputs, error, limits, None)
    return Draft(export, stored, network, checks)


@torch.no_grad()
def _with_stale_caches(network: nn.Module, sizes: FreeSizes) -> nn.Module:
    """A copy to trace. A cache by shape, as of anchors, would fix the batch size if it were hit.

    One that was filled for one example is missed, since an exporter takes a free size for above 1.
    """
    twin = throwaway(network)
    with suppress(Exception):
        sizes.traced.with_batch_size(1).map(torch.clone).feed(twin)
    return twin


@torch.no_grad()
def _card_of_export(card: ModelCard, network: nn.Module, sizes: FreeSizes, path: Path) -> ModelCard:
    outputs = sizes.traced.map(torch.clone).feed(network)
    if not any(each.numel() for each in tensors_in(outputs)):
        warnings.warn(
            f"The model finds nothing in the example, so the check of {path} says little. "
            "Give another as `example`.",
            stacklevel=9,
        )
    names = signature(network, sizes.traced, outputs)
    inputs = dict(zip(leaves([names["args"], names["kwargs"]]), sizes.shapes(), strict=True))
    changes: dict[str, Any] = {"signature": names, "inputs": inputs}
    changes["takes_one_example"] = BATCH not in sizes.names.values() or None
    if names_a_function(card.model) or "local-dir:" in card.model:
        changes["model"] = f"<{Path(card.model.rpartition(':')[2]).name}>"
    if is_hugging_face(card.model) and (folder := Path(card.model[len(PREFIX) :])).is_absolute():
        changes["model"] = PREFIX + folder.name
    return card.model_copy(update=changes)


def _publish(draft: Path, path: Path) -> Path | None:
    """Move it to `path`, and return the file of its weights if it has one."""
    earlier, (_, *parts) = files_of_export(path), files_of_export(draft)
    weights = path.with_name(parts[0].name) if parts else None
    if weights and weights.exists() and weights not in earlier:
        raise _taken(weights)
    # Else a kill could leave the earlier graph beside the new weights.
    for each in earlier if earlier[1:] else ():
        each.unlink(missing_ok=True)
    for each in (*parts, draft):
        with replacing(path.with_name(each.name)) as partial:
            os.replace(each, partial)
    return weights


def _cause(error: BaseException, path: Path) -> str:
    """The exporters wrap the cause in pages of advice for their own developers."""
    while error.__cause__:
        error = error.__cause__
    first_line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    way_out = "" if path.suffix == ".safetensors" else " A .safetensors file needs no tracing."
    return f"{first_line[:300].rstrip('.')}.{way_out}"


def _largest_difference(network: nn.Module, runner: Runner, calls: list[Inputs]) -> float:
    tolerance = _HALF_TOLERANCE if _precisions(network) & HALVES else _TOLERANCE
    errors = [difference(network, runner, call) for call in calls]
    for call, error in zip(calls, errors, strict=True):
        if error > tolerance:
            shapes = ", ".join(str(tuple(each.shape)) for each in call.tensors()[:3])
            raise _Unfaithful(f"It would differ from PyTorch by {error:.2g} on inputs of {shapes}.")
    return max(errors)


@torch.no_grad()
def difference(network: nn.Module, runner: Runner, call: Inputs) -> float:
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
