"""A stand-in for CUDA graphs on the CPU. It too runs Python once, and then only the operations."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cafenet.engine import capture

aten = torch.ops.aten
_READS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2)


def is_read(op, args):
    is_masked = op is aten.index.Tensor and any(
        each is not None and each.dtype == torch.bool for each in args[1]
    )
    return is_masked or op.overloadpacket in _READS


class _Tape(TorchDispatchMode):
    """It holds on to every tensor, so that no address is used twice."""

    def __init__(self):
        super().__init__()
        self.calls, self.earlier, self._known = [], [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_read(op, args):
            raise RuntimeError("called a synchronizing CUDA operation")
        for tensor in self._new(tree_leaves((args, kwargs))):
            self.earlier.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
        result = op(*args, **kwargs)
        made = [id(each) for each in self._new(tree_leaves(result))]
        if op.namespace != "profiler" and not op.is_view and torch.Tag.inplace_view not in op.tags:
            # Aliases keep their shapes and strides, whatever is done to the tensors later.
            given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            filled = [each.detach() if id(each) in made else None for each in tree_leaves(result)]
            self.calls.append((op, *given, filled))
        return result

    def _new(self, leaves):
        for tensor in filter(torch.is_tensor, leaves):
            if (address := tensor.untyped_storage().data_ptr()) not in self._known:
                self._known.add(address)
                yield tensor


class TapedGraphs:
    replays = recordings = 0

    def __init__(self, device):
        self.warming = nullcontext

    def record(self, work):
        tape, generator = _Tape(), torch.get_rng_state()
        try:
            with tape, patch("torch.cuda.is_current_stream_capturing", return_value=True):
                outputs = work()
        finally:
            # A capture computes nothing.
            torch.set_rng_state(generator)
            for storage, before in tape.earlier:
                storage.copy_(before)
        type(self).recordings += 1
        return partial(self.replay, tape), outputs

    @torch.no_grad()
    def replay(self, tape):
        type(self).replays += 1
        for op, args, kwargs, filled in tape.calls:
            for place, result in zip(filled, tree_leaves(op(*args, **kwargs)), strict=False):
                if place is not None:
                    place.copy_(result)


@contextmanager
def taped_graphs(base=TapedGraphs):
    """Within the block, the CPU has graphs. Yields their class, which counts for all of them."""
    graphs = type("Graphs", (base,), {})
    with patch.dict(capture.GRAPHS, cpu=graphs):
        yield graphs
