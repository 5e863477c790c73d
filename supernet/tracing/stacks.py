"""Check that a model without some blocks computes what it does with them bypassed.

A `forward` may pick children by their index, pair two lists, or tap a block by its place.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from supernet.huggingface import configs
from supernet.recording import Trace, repeatable_randomness
from supernet.removal import Stack, cache_indices, remove_blocks
from supernet.routes import set_route
from supernet.tensors import is_within, tensors_in, throwaway
from supernet.tracing.blocks import Bypass
from supernet.tracing.checking import randomised
from supernet.tracing.heads import cached_outputs
from supernet.tracing.tracer import Pass, TracedModel

Plan = tuple[Stack, list[str]]
"""A stack, and the keys of the children that may go."""


@dataclass(frozen=True)
class Block:
    name: str
    bypass: Bypass
    stack: Stack

    @property
    def key(self) -> str:
        return self.name.rpartition(".")[2]


def removable_blocks(
    traced: TracedModel, bypasses: Mapping[str, Bypass]
) -> tuple[list[Block], dict[str, str]]:
    """And why each of the others must stay."""
    keys = defaultdict(list)
    for name in bypasses:
        container, _, key = name.rpartition(".")
        keys[container].append(key)
    trial, passed = _Trial(traced, bypasses), list[Plan]()
    for names in _rounds(traced.model, list(keys)):
        options = [_options(traced.model, name, keys[name]) for name in names]
        if trial.passes([each[0] for each in options]):
            passed += [each[0] for each in options]
        else:
            for plans in options:
                passed += next(([plan] for plan in plans if trial.passes([plan])), [])
    stacks = {_child(stack.name, key): stack for stack, own in passed for key in own}
    blocks = [Block(name, bypasses[name], stacks[name]) for name in bypasses if name in stacks]
    reason = "the model needs a block in its place"
    return blocks, {name: reason for name in bypasses if name not in stacks}


def _child(container: str, key: str) -> str:
    return f"{container}.{key}".removeprefix(".")


def _rounds(model: nn.Module, containers: Sequence[str]) -> list[list[str]]:
    """Those to try at once. Two lists that may be zipped would hide each other's gaps."""
    rounds, seen = defaultdict(list), Counter[Any]()
    for name in containers:
        parent, container = name.rpartition(".")[0], model.get_submodule(name)
        twins = (parent, len(container._modules)) if isinstance(container, nn.ModuleList) else name
        rounds[seen[twins]].append(name)
        seen[twins] += 1
    return list(rounds.values())


def _options(model: nn.Module, name: str, keys: list[str]) -> list[Plan]:
    """The best comes first."""
    counts = [
        (owner, configs.count_field(model.get_submodule(owner), name.removeprefix(f"{owner}.")))
        for owner in configs.configs_of(model)
        if is_within(name, owner)
    ]
    stack = Stack(name, tuple((owner, field) for owner, field in counts if field))
    container = model.get_submodule(name)
    keys = _without_first_cached(container, keys)
    plans = [(stack, keys), (stack, keys[1:]), (replace(stack, leaves_identity=True), keys)]
    if len(keys) < len(container._modules):
        del plans[1]
    return plans


def _without_first_cached(container: nn.Module, keys: list[str]) -> list[str]:
    """One layer of each cached kind stays, or a cache could not count the tokens it has seen."""
    kinds = {
        key: {type(module) for module, _ in cache_indices(child)}
        for key, child in container.named_children()
    }
    staying = {kind for key in kinds if key not in keys for kind in kinds[key]}
    free = []
    for key in keys:
        free += [key] * (kinds[key] <= staying)
        staying |= kinds[key]
    return free


class _Trial:
    def __init__(self, traced: TracedModel, bypasses: Mapping[str, Bypass]) -> None:
        self._traced, self._bypasses, self._model = traced, bypasses, randomised(traced.model)

    def passes(self, plans: Sequence[Plan]) -> bool:
        """Without every other block, which moves the rest; and without all."""
        halved = [(stack, keys[::2]) for stack, keys in plans]
        in_eval, *others = self._traced.passes
        tries = [(halved, in_eval)] * (halved != plans) + [(list(plans), in_eval)]
        return all(self._agrees(*each) for each in [*tries, *((halved, made) for made in others)])

    def _agrees(self, plans: Sequence[Plan], made: Pass) -> bool:
        names = [_child(stack.name, key) for stack, keys in plans for key in keys]
        shorter, bypassed = throwaway(self._model), self._bypassed(names)
        try:
            remove_all(shorter, plans)
            actual, expected = self._outputs(shorter, made), self._outputs(bypassed, made)
            # In train mode, a block that is dropped at random draws otherwise once it has moved.
            agrees = _are_close(actual, expected) or (
                made.training and not _are_close(self._outputs(bypassed, made, seed=1), expected)
            )
        except Exception:
            return False
        return agrees and (
            bool(made.inputs.through) or self._are_complete(actual, made.trace, names)
        )

    def _bypassed(self, names: Sequence[str]) -> nn.Module:
        model = throwaway(self._model)
        for name in names:
            set_route(model.get_submodule(name), self._bypasses[name])
        return model

    def _outputs(self, model: nn.Module, made: Pass, seed: int = 0) -> list[torch.Tensor]:
        with repeatable_randomness(seed), torch.no_grad():
            return tensors_in(made.inputs.map(torch.clone).feed(model.train(made.training)))

    def _are_complete(
        self, outputs: Sequence[torch.Tensor], trace: Trace, dropped: Sequence[str]
    ) -> bool:
        """Only a cache may lose entries: the keys and values of what is dropped, and scalars."""
        visits = [visit for visit in trace.visits if visit.module in dropped]
        gone = {out for visit in visits for at in visit.calls for out in trace.calls[at].outputs}
        cached = cached_outputs(self._traced.graph, trace)
        left = [value for value in trace.outputs if not (value in gone and value in cached)]
        counts = {sum(bool(each.ndim or not cached) for each in own) for own in (outputs, left)}
        return len(counts) == 1


def remove_all(model: nn.Module, plans: Sequence[Plan]) -> None:
    # Inner stacks first, since a removal renames what lies in the later children.
    for stack, keys in sorted(plans, key=lambda plan: -len(plan[0].name)):
        if keys:
            remove_blocks(model, stack, keys)


def _are_close(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """Apart from single whole numbers, which a cache holds for a bypassed layer too."""
    first, second = (
        [each for each in outputs if each.ndim or each.is_floating_point()]
        for outputs in (first, second)
    )
    return len(first) == len(second) and all(
        one.equal(other)  # As it mostly is, which is far quicker to see.
        or (one.shape == other.shape and torch.allclose(one, other, 1e-4, 1e-6, equal_nan=True))
        for one, other in zip(first, second, strict=True)
    )
