"""The FLOPs and the parameters of a traced model, as functions of its variables.

The variables are the width groups, and then the blocks. A block multiplies all that it holds.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from flops.cost import CONSTANT, Cost, Extent
from supernet.graph import Size
from supernet.recording import Call
from supernet.routes import set_route
from supernet.tensors import is_within, throwaway
from supernet.tracing.counting import unfollowed_flops
from supernet.tracing.grouping import Grouping
from supernet.tracing.stacks import Block
from supernet.tracing.tracer import BATCH, TracedModel

_Term = tuple[list[Extent], int]


class Costs:
    def __init__(self, traced: TracedModel, grouping: Grouping, blocks: Sequence[Block]) -> None:
        self._traced, self._grouping, self._blocks = traced, grouping, blocks
        self._units = [tied.unit for tied in grouping.groups] + [1] * len(blocks)
        self._gates = {
            block.name: {len(grouping.groups) + at: 1} for at, block in enumerate(blocks)
        }

    def flops(self, resized: TracedModel | None = None) -> Cost:
        """Of the model, or of its trace on `resized` images. Raises ValueError if those differ."""
        terms = [term for _, _, term in self._products(resized)]
        return Cost([*terms, *self._unfollowed(resized or self._traced)], self._units)

    def params(self) -> Cost:
        terms = []
        for name, _ in self._traced.model.named_parameters():
            gates = [gate for block, gate in self._gates.items() if is_within(name, block)]
            terms.append(([*self._grouping.extents(self._traced.weights[name]), *gates], 1))
        return Cost(terms, self._units)

    def fixed_flops(self) -> dict[str, int]:
        """What no width and no block changes, by its cause, from the dearest."""
        causes, frozen = Counter[str](), self._grouping.frozen_layers()
        for call, sizes, (extents, divisor) in self._products(None):
            cause = frozen.get(call.module) or self._grouping.why_fixed(sizes)
            causes[cause] += prod(each.get(CONSTANT, 0) for each in extents) // divisor
        causes["no rule follows the operation"] += self._unfollowed(self._traced)[-1][0][0][
            CONSTANT
        ]
        return dict((+causes).most_common())

    def _products(self, resized: TracedModel | None) -> Iterator[tuple[Call, list[Size], _Term]]:
        trace, extent = self._traced.traces[False], self._grouping.extent
        gates = {
            trace.calls[at]: [self._gates[visit.module]]
            for visit in trace.visits
            if visit.module in self._gates
            for at in visit.calls
        }
        own, other = (_listed(each) for each in (self._traced, resized or self._traced))
        if list(map(_form, own)) != list(map(_form, other)):
            raise ValueError("the model makes other calls on smaller images")
        for (call, sizes), (_, new_sizes) in zip(own, other, strict=True):
            extents = []
            for size, new in zip(sizes, map(_length, new_sizes), strict=True):
                varies = set(extent(size)) != {CONSTANT}
                if varies and new != _length(size):
                    raise ValueError(f"the width of {call} depends on the images' size")
                extents.append(extent(size if varies else new))
            divisor = BATCH if call.outputs[0].from_input else 1
            yield call, sizes, ([*extents, *gates.get(call, ())], divisor)

    def _unfollowed(self, traced: TracedModel) -> list[_Term]:
        """Each block's share, which only a pass without it can tell; and last, the rest."""
        rest, terms, trace = traced.unfollowed_flops, list[_Term](), traced.traces[False]
        visits = {visit.module: visit.calls for visit in trace.visits}
        for block in self._blocks if rest else ():
            model, inside = throwaway(traced.model), visits[block.name]
            set_route(model.get_submodule(block.name), block.bypass)
            calls = trace.calls[: inside.start] + trace.calls[inside.stop :]
            without = unfollowed_flops(model, traced.inputs, calls, traced.graph) // BATCH
            own = max(0, traced.unfollowed_flops - without)
            terms.append(([{CONSTANT: own}, self._gates[block.name]], 1))
            rest -= own
        return [*terms, ([{CONSTANT: max(rest, 0)}], 1)]


def _listed(traced: TracedModel) -> list[tuple[Call, list[Size]]]:
    calls, products = traced.traces[False].calls, traced.graph.products
    return [(call, sizes) for call in calls for sizes in products.get(call, ())]


def _form(product: tuple[Call, list[Size]]) -> tuple[str, int]:
    return product[0].module, len(product[1])


def _length(size: Size) -> int:
    return size if isinstance(size, int) else len(size)
