"""Run a function as a CUDA graph, which launches all of its kernels at once.

A graph runs Python only once. So the function is watched before it is captured, a replay is
compared with a real call, and where either finds a difference, the function just goes on running.
"""

import gc
import pickle
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from cafenet.engine.recording import Operations, PythonState, changes, of_modules, python_state
from supernet.devices import forked_generators
from supernet.tensors import map_tensors, tensors_in

_MOST_GRAPHS = 8
_MOST_SIGNATURES = 1000
_REPLAYS_BETWEEN_AUDITS = 1000
# Of what a call changes. Atomic sums round differently each time, and compiled kernels more so.
_TOLERANCE = 0.05
_COMPILED_TOLERANCE = 0.25
# The gradient of a bias before a norm is nothing but rounding.
_MOST_DIFFERING_SHARE = 0.1

Function = Callable[..., Any]
Tensors = Sequence[torch.Tensor]


class CudaGraphs:
    """All that is CUDA's own. The graphs share their memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _side_stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        # While it captures, the allocator cannot take back what other streams have cached.
        torch.cuda.empty_cache()

    @contextmanager
    def warming(self) -> Iterator[None]:
        """Libraries keep a workspace for each stream, so calls share that of their capture."""
        outer = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """While warming. Computes nothing, and returns the replay and the tensors that it fills.

        Unlike `torch.cuda.graph`, this keeps the cache of the real calls. So where both do not
        fit, it is the capture that runs out of memory, and not a later call.
        """
        graph, pool = torch.cuda.CUDAGraph(), self._graphs[0].pool() if self._graphs else None
        self._stream.synchronize()
        try:
            with _capturing(graph, pool):
                outputs = work()
        except Exception:
            # A broken capture leaves the generator expecting its end. A whole one gives it that.
            with suppress(Exception), _capturing(torch.cuda.CUDAGraph(), None):
                torch.zeros(1, device=self._device)
            raise
        self._graphs.append(graph)
        return graph.replay, outputs


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        if gc.isenabled():
            # To free an older graph in the midst of a capture would break it.
            undo.callback(gc.enable)
            gc.disable()
        # A loader's thread goes on pinning memory meanwhile.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        undo.callback(graph.capture_end)
        # A wait for the device then raises in Python, before it can break the capture.
        undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        yield


GRAPHS: dict[str, Any] = {"cuda": CudaGraphs}
"""By the type of the device."""


@dataclass
class _Graph:
    """For arguments of one signature."""

    watched: list[tuple[Operations, PythonState, PythonState]] = field(default_factory=list)
    inputs: list[torch.Tensor] = field(default_factory=list)
    outputs: Any = None
    replay: Callable[[], None] | None = None

    @property
    def operations(self) -> Operations:
        return self.watched[0][0]


class Captured:
    """Stands in for `function`, which takes and returns tensors and plain values in containers.

    For each signature (the shapes and the plain values), the first call makes what is made lazily,
    the next two are watched, the fourth is captured and checked, and all later ones are replayed.
    `refuse` is told why, if the function cannot be captured. `compiled` does the same as
    `function`, and is captured in its place if it passes the check.
    """

    def __init__(
        self,
        function: Function,
        device: torch.device,
        refuse: Callable[[str], None],
        compiled: Function | None = None,
    ) -> None:
        self._function, self._compiled = function, compiled
        self._device, self._refuse = device, refuse
        self._backend = GRAPHS[device.type](device)
        self._graphs: dict[bytes, _Graph] = {}
        self._calls = Counter[bytes]()
        self.replays = self._audited_at = 0

    def __call__(self, *arguments: Any) -> Any:
        signature = self._backend and self._counted_signature(arguments)
        if not self._backend:
            return self._function(*arguments)
        graph = self._graphs.get(signature)
        if graph and graph.replay and self.replays < self._audited_at + _REPLAYS_BETWEEN_AUDITS:
            self.replays += 1
            _fill(graph.inputs, tensors_in(arguments))
            graph.replay()
            return map_tensors(torch.clone, graph.outputs)
        if not graph and self._calls[signature] > 1 and len(self._graphs) < _MOST_GRAPHS:
            graph = self._graphs[signature] = _Graph()
        with self._backend.warming():
            if not graph:
                return self._function(*arguments)
            if graph.replay:
                return self._audited(graph, arguments)
            if len(graph.watched) < 2:
                return self._watched(graph, arguments)
            return self._checked(graph, arguments)

    def audit(self) -> None:
        """Let Python run in place of the next replay, to see that it still does the same."""
        self._audited_at = self.replays - _REPLAYS_BETWEEN_AUDITS

    def _counted_signature(self, arguments: Any) -> bytes:
        def form(tensor: torch.Tensor) -> str:
            return f"{tensor.shape}{tensor.stride()}{tensor.dtype}{tensor.device}"

        try:
            signature = pickle.dumps(map_tensors(form, arguments))
        except Exception:
            self._give_up("a batch holds more than dense tensors and plain values")
            return b""
        if signature in self._calls or len(self._calls) < _MOST_SIGNATURES:
            self._calls[signature] += 1
        elif not self._graphs:
            self._give_up("no two steps have the same shapes and plain values")
        return signature

    def _logged(self, arguments: Any) -> tuple[Any, Operations]:
        operations = Operations(self._device, arguments)
        with torch.compiler.set_stance("force_eager"), operations:
            return self._function(*arguments), operations

    def _watched(self, graph: _Graph, arguments: Any) -> Any:
        before = python_state(self._function)
        result, operations = self._logged(arguments)
        after = python_state(self._function)
        graph.watched.append((operations, changes(before, after), of_modules(after)))
        if obstacle := operations.obstacle or (len(graph.watched) == 2 and _difference(graph)):
            self._give_up(obstacle)
        return result

    def _audited(self, graph: _Graph, arguments: Any) -> Any:
        self._audited_at = self.replays
        result, operations = self._logged(arguments)
        if operations.obstacle or not operations.agrees_with(graph.operations):
            self._give_up("its work has changed since it was captured")
        return result

    def _checked(self, graph: _Graph, arguments: Any) -> Any:
        """The replay is undone, so whatever comes of it, only the real call counts."""
        state = [_whole(each) for each in graph.operations.lasting.values()]
        try:
            before, inputs = _copied(state), _copied(arguments)
            for warm_up in [self._compiled] * 2 if self._compiled else ():
                # The compiler warns of each place where it leaves the work to Python.
                with _undone(state, before), warnings.catch_warnings(action="ignore"):
                    warm_up(*_copied(arguments))
            with _undone(state, before):
                work = partial(self._compiled or self._function, *inputs)
                replay, outputs = self._backend.record(work)
                replay()
                replayed = _copied(state)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            self._failed("it reads a value from the device" if graph.operations.reads else cause)
        else:
            result = self._function(*arguments)
            returned = tensors_in(result)
            agree = partial(_agree, _COMPILED_TOLERANCE if self._compiled else _TOLERANCE)
            zeros = list(map(torch.zeros_like, returned))
            if agree(before, state, replayed) and agree(zeros, returned, tensors_in(outputs)):
                graph.inputs, graph.outputs, graph.replay = tensors_in(inputs), outputs, replay
            else:
                self._failed("a replay gives another result than a real call")
            return result
        # The capture may have failed for want of memory.
        before = []
        return self._function(*arguments)

    def _failed(self, reason: str) -> None:
        """Without the compiled function, the next call tries again."""
        if not self._compiled:
            self._give_up(reason)
        self._compiled = None

    def _give_up(self, reason: str) -> None:
        self._backend, self._graphs = None, {}
        self._refuse(reason)


def _difference(graph: _Graph) -> str | None:
    (first, first_changes, modules), (second, second_changes, modules_now) = graph.watched
    # What only one call changes may be a cache, or another thread's doing.
    changed = {key: first_changes[key] for key in first_changes if key in second_changes}
    for (_, name), (owner, _) in (changed | changes(modules, modules_now)).items():
        return f"it draws from {name}" if owner is None else f"`{name}` changes in Python"
    return None if second.agrees_with(first) else "its work differs from one step to the next"


def _copied(arguments: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), arguments)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of the memory of which `tensor` may be a slice."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


@torch.no_grad()
def _fill(places: Tensors, tensors: Tensors) -> None:
    for place, tensor in zip(places, tensors, strict=True):
        place.copy_(tensor)


@contextmanager
def _undone(state: Tensors, before: Tensors) -> Iterator[None]:
    try:
        with forked_generators():
            yield
    finally:
        _fill(state, before)


@torch.no_grad()
def _agree(tolerance: float, starts: Tensors, theirs: Tensors, ours: Tensors) -> bool:
    """Whether most numbers lie in tensors that both calls have moved alike from their start."""

    def distance(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        # A mask may hold infinities, and memory beside a slice anything.
        wide = torch.promote_types(one.dtype, torch.float32)
        return (one.to(wide).nan_to_num(0, 0, 0) - other.to(wide).nan_to_num(0, 0, 0)).norm()

    if not ours:
        return True
    misses = torch.stack(list(map(distance, theirs, ours))).tolist()
    moves = torch.stack(list(map(distance, theirs, starts))).tolist()
    rows = list(zip((each.numel() for each in theirs), misses, moves, strict=True))
    changed = sum(size for size, miss, move in rows if miss or move)
    differing = sum(size for size, miss, move in rows if not miss <= tolerance * move)
    return differing <= _MOST_DIFFERING_SHARE * changed
