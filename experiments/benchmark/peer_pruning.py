"""One pruning step, on Torch-Pruning's dependency graph and importances, that ends at a budget.

The channels go in the order of its `BasePruner`. That class takes a ratio of channels, so it
overshoots a budget of FLOPs, and it leaves a layer whole if all its channels rank low. Here the
order is followed just as far as the budget needs, and a layer keeps its best channels.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from math import ceil, lcm
from typing import Any

import torch
import torch_pruning as tp
from torch import nn

from cafenet.errors import InputError
from experiments.benchmark.peer_models import (
    head_sizes,
    ignored_layers,
    last_layer,
    update_attributes,
)
from experiments.benchmark.peer_settings import PeerSettings
from supernet.tensors import Inputs
from supernet.tracing.counting import dispatched_flops

_IMPORTANCES = {
    "magnitude": tp.importance.GroupMagnitudeImportance,
    "taylor": tp.importance.GroupTaylorImportance,
    "multivariable taylor": partial(tp.importance.GroupTaylorImportance, multivariable=True),
}


@dataclass(frozen=True)
class _Ranked:
    """A dependency group, in units that go whole: heads, or `round_to` channels."""

    group: Any
    scope: object
    first_width: int
    units: torch.Tensor
    """Rows of channel indices, the least important first."""
    scores: list[float]
    """Of the units that may go."""
    is_attention: bool


class Pruner:
    def __init__(self, model: nn.Module, example: torch.Tensor, settings: PeerSettings) -> None:
        self._model, self._example, self._settings = model, Inputs.of(example), settings
        self._importance = _IMPORTANCES[settings.importance](normalizer=settings.normalizer)
        self._head_sizes = head_sizes(model)
        self._first_widths: dict[Hashable, int] = {}
        self._head = last_layer(model)[1]
        self.kept_features = torch.arange(self._head.weight.shape[1])
        """Of the channels that the last layer read at first."""
        self._words = next((x for x in model.modules() if isinstance(x, nn.Embedding)), None)
        self.kept_hidden = torch.arange(self._words.embedding_dim if self._words else 0)
        """Of a transformer's hidden channels."""

    def prune_to(self, budget: int) -> None:
        # Traced anew, since the graph remembers the sizes of splits and concatenations.
        graph = tp.DependencyGraph().build_dependency(
            self._model, self._example.args, output_transform=_logits
        )
        ranked = [self._ranked(group) for group in self._groups(graph)]
        order, flops = self._order(ranked), self._flops_after(graph, ranked)
        taken = bisect_left(
            range(len(order) + 1), True, key=lambda count: flops(Counter(order[:count])) <= budget
        )
        if taken > len(order):
            raise InputError(f"Torch-Pruning cannot reach {budget} FLOPs. Raise the budget.")
        # The last unit may save far more than was needed, so those before it return if they fit.
        removed, settled = Counter(order[:taken]), set()
        for index in reversed(order[:taken]):
            if index not in settled and flops(fewer := removed - Counter([index])) <= budget:
                removed = fewer
            else:
                settled.add(index)
        for index, count in removed.items():
            root, channels = ranked[index].group[0].dep, ranked[index].units[:count].flatten()
            for dep, gone in graph.get_pruning_group(root.layer, root.handler, channels.tolist()):
                if dep.layer is self._head and graph.is_in_channel_pruning_fn(dep.handler):
                    self.kept_features = _without(self.kept_features, gone)
                elif dep.layer is self._words:
                    self.kept_hidden = _without(self.kept_hidden, gone)
            ranked[index].group.prune(channels.tolist())
        update_attributes(self._model)

    def _groups(self, graph: Any) -> list[Any]:
        groups = []
        for group in graph.get_all_groups(ignored_layers(self._model)):
            layers = [(dep.layer, dep.handler) for dep, _ in group]
            if not self._settings.hidden and any(
                isinstance(layer, nn.Embedding) for layer, _ in layers
            ):
                continue
            for layer, handler in layers:
                # Heads are numbered at the output projection, where they appear only once.
                if layer in self._head_sizes and graph.is_in_channel_pruning_fn(handler):
                    channels = list(range(graph.get_in_channels(layer)))
                    group = graph.get_pruning_group(layer, handler, channels)
            groups.append(group)
        return groups

    def _ranked(self, group: Any) -> _Ranked:
        root, scores = group[0].dep, self._importance(group).nan_to_num()
        is_attention = (
            root.layer in self._head_sizes and root.handler == tp.prune_linear_in_channels
        )
        if is_attention:
            units = torch.arange(len(scores)).view(-1, self._head_sizes[root.layer])
            units = units[scores[units].mean(dim=1).argsort()]
        else:
            # Its own pruner takes the same positions from all groups of a norm, and scores lower.
            parts = max(getattr(dep.layer, "num_groups", 1) for dep, _ in group)
            units = scores.argsort().view(-1, lcm(parts, self._settings.round_to))
        first_width = self._first_widths.setdefault((root.layer, is_attention), len(scores))
        least = ceil(first_width * (1 - self._settings.max_pruning_ratio) / units.shape[1])
        scope: object = is_attention
        if self._settings.ranking == "local":
            scope = (root.layer, is_attention)
        elif self._settings.ranking == "isomorphic" and not is_attention:
            scope = tuple((type(dep.layer), dep.handler.__name__) for dep, _ in group)
        removable = scores[units[: -max(least, 1)]].mean(dim=1).tolist()
        return _Ranked(group, scope, first_width, units, removable, is_attention)

    def _order(self, ranked: list[_Ranked]) -> list[int]:
        """The group of each unit, as they go when one pruning ratio rises in all scopes."""
        scopes, ratios = defaultdict(list), []
        for index, each in enumerate(ranked):
            scopes[each.scope].append(index)
        for members in scopes.values():
            width = sum(ranked[index].units.numel() for index in members)
            first_width = sum(ranked[index].first_width for index in members)
            units = [(score, index) for index in members for score in ranked[index].scores]
            for _, index in sorted(units):
                size = ranked[index].units.shape[1]
                width -= size
                ratios.append((1 - (width + size / 2) / first_width, index))
        return [index for _, index in sorted(ratios)]

    def _flops_after(self, graph: Any, ranked: list[_Ranked]) -> Callable[[Counter[int]], float]:
        """By the number of units that each group loses. A trial cut would cost the peer time."""
        layer_flops = _layer_flops(self._model, self._example)
        other_flops = dispatched_flops(self._model, self._example) - sum(layer_flops.values())
        heads = {index: len(each.units) for index, each in enumerate(ranked) if each.is_attention}
        shares = []
        for index, each in enumerate(ranked):
            for dep, channels in each.group:
                if dep.layer in layer_flops:
                    is_output = graph.is_out_channel_pruning_fn(dep.handler)
                    width = (graph.get_out_channels if is_output else graph.get_in_channels)(
                        dep.layer
                    )
                    shares.append(
                        (index, (dep.layer, is_output), len(channels) / width / len(each.units))
                    )

        def flops(removed: Counter[int]) -> float:
            left: dict[Hashable, float] = defaultdict(lambda: 1.0)
            for index, side, share in shares:
                left[side] -= removed[index] * share
            # What no layer holds is attention's own products.
            heads_left = 1 - sum(removed[index] for index in heads) / (sum(heads.values()) or 1)
            layers = (
                own * left[each, False] * left[each, True] for each, own in layer_flops.items()
            )
            return round(sum(layers) + other_flops * heads_left)

        return flops


def _without(channels: torch.Tensor, positions: list[int]) -> torch.Tensor:
    return channels[~torch.isin(torch.arange(len(channels)), torch.tensor(positions))]


def _logits(outputs: Any) -> torch.Tensor:
    return getattr(outputs, "logits", outputs)


@torch.no_grad()
def _layer_flops(model: nn.Module, example: Inputs) -> dict[nn.Module, int]:
    flops = {}

    def count(layer: Any, inputs: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
        spread = inputs[0] if isinstance(layer, nn.ConvTranspose2d) else outputs
        flops[layer] = spread.numel() * layer.weight[0].numel()

    kinds = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
    hooks = [
        each.register_forward_hook(count) for each in model.modules() if isinstance(each, kinds)
    ]
    example.feed(model.eval())
    for hook in hooks:
        hook.remove()
    return flops
