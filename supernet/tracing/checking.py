"""The self-check: run resized copies, and freeze the groups for which the trace was wrong.

Shapes alone would miss a wrong offset, so one trial also compares values with the full model
whose dropped weights are zero.
"""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

from supernet.layout import widen_model
from supernet.recording import Call, Ids, Trace
from supernet.tensors import copied, tensors_in
from supernet.tracing.grouping import DependencyGroup, Grouping
from supernet.tracing.selections import like_unvisited
from supernet.tracing.tracer import Pass, TracedModel, run

_TOLERANCE = 1e-2

Counts = Callable[[DependencyGroup], Sequence[int]]
"""The ascending numbers of atoms that a group may have."""


@dataclass(frozen=True)
class _Trial:
    size: str
    training: bool
    compares_values: bool = False


_TRIALS = (
    _Trial("narrowest", training=False),
    _Trial("widest", training=False),
    _Trial("random", training=True),
    _Trial("random", training=False),
    _Trial("random", training=False, compares_values=True),
)


@dataclass(frozen=True)
class _Failure:
    call: Call
    problem: str
    is_located: bool = True
    """Whether `call` is the one that failed, and not only the last that is known to be right."""


class _Numbering:
    """Keys by which a layer's calls are found in another pass, whatever happens between them."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, Any]] = Counter()

    def __call__(self, call: Call) -> Any:
        site = call.module, call.target
        self._counts[site] += 1
        return site, self._counts[site]


def checked_grouping(
    traced: TracedModel, frozen: Sequence[tuple[Ids, str]], counts: Counts
) -> Grouping:
    frozen = [*frozen, *traced.graph.frozen, *like_unvisited(traced)]
    grouping = Grouping(traced, frozen)
    for made, (seed, trial) in product(traced.passes, enumerate(_TRIALS)):
        while made.training == trial.training:
            probe = _Probe(traced, made, grouping, trial, counts, np.random.default_rng(seed))
            failure = probe.attempt(probe.groups) if probe.groups else None
            if failure is None:
                break
            reason = f"{failure.call} {failure.problem}"
            frozen += [(grouping.ids_of(group), reason) for group in probe.blame(failure)]
            grouping = Grouping(traced, frozen)
    return grouping


class _Probe:
    """One trial's widths, which can be applied to any subset of the groups."""

    def __init__(
        self,
        traced: TracedModel,
        made: Pass,
        grouping: Grouping,
        trial: _Trial,
        counts: Counts,
        rng: np.random.Generator,
    ) -> None:
        self._traced, self._grouping, self._trial = traced, grouping, trial
        self._layout, self._inputs, self._trace = grouping.layout(), made.inputs, made.trace
        self._changes: dict[int, Ids] = {}
        for group, tied in enumerate(grouping.groups):
            options, whole = counts(tied), len(tied.atoms)
            narrower = [count for count in options if count < whole] or [whole]
            count = {"narrowest": options[0], "widest": options[-1]}.get(trial.size)
            count = count or int(rng.choice(narrower))
            if count != whole and not (tied.mixed and trial.compares_values):
                self._changes[group] = np.resize(rng.permutation(tied.atoms), count)
        self.groups = list(self._changes)
        layers, key_of = {producer.call for producer in traced.graph.producers}, _Numbering()
        keyed = {key_of(call): call for call in self._trace.calls}
        self._layers = {key: call for key, call in keyed.items() if call in layers}

    def attempt(self, groups: Sequence[int]) -> _Failure | None:
        atoms = list(self._layout.orders)
        for group in groups:
            atoms[group] = self._changes[group]
        if self._trial.compares_values:
            return self._compare_values(atoms)
        counts = [len(kept) for kept in atoms]
        if self._trial.size == "widest":
            model, _ = widen_model(self._traced.model, self._layout, counts)
        else:
            model = self._layout.resized(self._traced.model, self._layout.positions(atoms))
        return self._compare_shapes(run(model, self._inputs, self._trial.training), counts)

    def blame(self, failure: _Failure) -> list[int]:
        dims = [ids for value in failure.call.inputs for ids in value.channels.values()]
        suspects = [group for group in self._grouping.groups_in(dims) if group in self._changes]
        if len(suspects) == 1 and failure.is_located:
            return suspects
        if not suspects or not self.attempt(suspects):
            if self.attempt([]):
                raise ValueError(
                    f"The model does not repeat its own forward pass, at {failure.call}. "
                    "It must make the same calls each time that it gets the same input."
                )
            suspects = self.groups
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            failing = next((half for half in halves if self.attempt(half)), None)
            if failing is None:
                break
            suspects = failing
        return suspects

    def _compare_shapes(self, trace: Trace, counts: Sequence[int]) -> _Failure | None:
        for expected, actual in zip(self._trace.calls, trace.calls, strict=False):
            if expected.target != actual.target:
                if expected.is_selection or actual.is_selection:
                    return self._compare_layers(trace, counts, expected)
                return _Failure(expected, "is reached only at the original width")
            shapes = [self._grouping.shape(output, counts) for output in expected.outputs]
            if shapes != [output.shape for output in actual.outputs]:
                if expected.is_selection:
                    return self._compare_layers(trace, counts, expected)
                return _Failure(expected, "uses a size that does not follow the width")
        if trace.error or len(trace.calls) != len(self._trace.calls):
            call = self._trace.calls[min(len(trace.calls), len(self._trace.calls) - 1)]
            return _Failure(call, _fails_with(trace.error))
        return None

    def _compare_layers(
        self, trace: Trace, counts: Sequence[int], selection: Call
    ) -> _Failure | None:
        """Behind a selection, rows and calls come and go. The layers' channels must still agree."""
        key_of = _Numbering()
        for actual in trace.calls:
            if expected := self._layers.get(key_of(actual)):
                output, shape = expected.outputs[0], actual.outputs[0].shape
                wanted = self._grouping.shape(output, counts)
                varying = [dim for dim, size in enumerate(output.shape) if size != wanted[dim]]
                if any(shape[dim : dim + 1] != wanted[dim : dim + 1] for dim in varying):
                    return _Failure(expected, "uses a size that does not follow the width")
        if trace.error:
            return _Failure(selection, f"leads to a call that {_fails_with(trace.error)}", False)
        return None

    def _compare_values(self, atoms: Sequence[Ids]) -> _Failure | None:
        model, positions = randomised(self._traced.model), self._layout.positions(atoms)
        kept, full_key, narrow_key = self._layout.kept(atoms), _Numbering(), _Numbering()
        expected: dict[Any, torch.Tensor] = {}
        failures: list[_Failure] = []

        def remember(call: Call, results: Any) -> None:
            if layer := self._layers.get(key := full_key(call)):
                result = tensors_in(results)[0]
                for dim, ids in layer.outputs[0].channels.items():
                    mask = torch.from_numpy(kept[self._grouping.atoms(ids)])
                    if result.shape[dim : dim + 1] == mask.shape and not mask.all():
                        result = result.movedim(dim, 0)[mask].movedim(0, dim)
                if result.numel():
                    expected[key] = result.clone()

        def compare(call: Call, results: Any) -> None:
            wanted = expected.pop(key := narrow_key(call), None)
            if wanted is None:
                return
            result = tensors_in(results)[0]
            if wanted.shape == result.shape and wanted.isfinite().all():
                if (result - wanted).abs().max() > _TOLERANCE * wanted.abs().max() + 1e-6:
                    failures.append(
                        _Failure(self._layers[key], "gets wrong values at other widths")
                    )
                # Each layer starts from the same input, so rounding errors cannot grow with depth.
                result.copy_(wanted)

        # One after the other, so that only one copy of the weights is held at a time.
        run(self._zeroed(model, positions), self._inputs, False, watch=remember)
        narrow = self._layout.resized(model, positions)
        trace = run(narrow, self._inputs, False, watch=compare)
        mismatch = self._compare_shapes(trace, [len(kept) for kept in atoms])
        return mismatch or next(iter(failures), None)

    def _zeroed(self, model: nn.Module, positions: Sequence[Ids]) -> nn.Module:
        dropped = [
            torch.from_numpy(np.delete(np.arange(len(axis)), kept))
            for axis, kept in zip(self._layout.axes, positions, strict=True)
        ]
        parameters = {}
        for name, parameter in model.named_parameters():
            dims = [each for each in self._layout.tensors.get(name, ()) if len(dropped[each[1]])]
            parameters[id(parameter)] = own = copy.deepcopy(parameter) if dims else parameter
            for dim, axis in dims:
                own.detach().index_fill_(dim, dropped[axis].to(own.device), 0)
        return copied(model, parameters)


def _fails_with(error: Exception | None) -> str:
    detail = str(error or "").strip().split("\n")[0]
    return f"fails at other widths ({detail or repr(error)})"


def randomised(model: nn.Module) -> nn.Module:
    """A copy without constant weights, which hide mistakes. It shares all the others."""
    generator, parameters = torch.Generator().manual_seed(0), {}
    for parameter in model.parameters():
        parameters[id(parameter)] = parameter
        if parameter.is_floating_point() and parameter.numel() and _is_constant(parameter):
            noise = torch.rand(parameter.shape, generator=generator) - 0.5
            fan_in = parameter[0].numel() if parameter.ndim > 1 else 1
            varied = parameter.detach() + noise.to(parameter) / fan_in**0.5
            parameters[id(parameter)] = nn.Parameter(varied, parameter.requires_grad)
    return copied(model, dict(parameters))


def _is_constant(tensor: torch.Tensor) -> bool:
    ends = tensor[(0,) * tensor.ndim], tensor[(-1,) * tensor.ndim]
    return bool(ends[0] == ends[1] and tensor.min() == tensor.max())
