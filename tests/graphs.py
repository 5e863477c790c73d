"""A stand-in for CUDA graphs on the CPU. It too runs Python once, and then only the operations."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cafenet.engine import capture

aten = torch.ops.aten
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def is_read(op, args):
    if op.overloadpacket not in (aten.index, aten.index_put_, aten.index_put):
        return bool(_READING & set(op.tags))
    is_masked = any(each is not None and each.dtype == torch.bool for each in args[1])
    # One number is filled in under a mask, which needs no count of its positions.
    return is_masked and (op.overloadpacket is aten.index or args[2].numel() > 1)


def _wait(*arguments):
    raise RuntimeError("called a synchronizing CUDA operation")


def _spoil(tree):
    for tensor in filter(torch.is_tensor, tree_leaves(tree)):
        tensor.detach().fill_(torch.nan if tensor.is_floating_point() else 1)


class _Tape(TorchDispatchMode):
    """It holds on to every tensor, so that no address is used twice."""

    def __init__(self):
        super().__init__()
        self.calls, self.earlier, self._known = [], [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_read(op, args):
            _wait()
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
        self.warming, self._outputs = nullcontext, []

    def record(self, work):
        tape, generator = _Tape(), torch.get_rng_state()
        try:
            with (
                tape,
                patch("torch.cuda.is_current_stream_capturing", return_value=True),
                patch.multiple(torch.Tensor, tolist=_wait, numpy=_wait),
            ):
                outputs = work()
        finally:
            # A capture computes nothing.
            torch.set_rng_state(generator)
            for storage, before in tape.earlier:
                storage.copy_(before)
            _spoil([filled for *_, filled in tape.calls])
        self._outputs.append(outputs)
        type(self).recordings += 1
        return partial(self.replay, tape), outputs

    @torch.no_grad()
    def replay(self, tape):
        type(self).replays += 1
        _spoil(self._outputs)  # The graphs share their memory.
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
