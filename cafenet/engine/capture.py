"""Run a function as a CUDA graph, which launches all of its kernels at once.

A graph runs Python only once. So the function is watched before it is captured, a replay is
compared with a real call, and where either finds a difference, the function just goes on running.
"""

import gc
import hashlib
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from cafenet.engine.recording import Operations, PythonState, changes, of_modules, python_state
from supernet.devices import forked_generators
from supernet.tensors import map_tensors, tensors_in

_MOST_GRAPHS = 8
_MOST_SIGNATURES = 1000
_MOST_WATCHES = 8
_REPLAYS_BETWEEN_AUDITS = 1000
# Of what a call changes. Atomic sums round differently each time, and compiled kernels more so.
_TOLERANCE = 0.05
_COMPILED_TOLERANCE = 0.25
# The gradient of a bias before a norm is nothing but rounding.
_MOST_DIFFERING_SHARE = 0.1
_READS = "it reads a value from the device"

Function = Callable[..., Any]
Tensors = Sequence[torch.Tensor]


class CudaGraphs:
    """All that is CUDA's own. The graphs share their memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """To free a graph also frees cuBLAS's workspace for its stream, which others may use.

        So these graphs have a stream of their own, and are freed together, even those that failed.
        """
        # While it captures, the allocator cannot take back what other streams have cached.
        torch.cuda.empty_cache()
        return torch.cuda.Stream(self._device)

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
        self._stream.synchronize()
        try:
            with self._capturing() as graph:
                return graph.replay, work()
        except Exception:
            # After a broken capture, older releases go on allocating from the pool, and the
            # generator still expects the end. A whole capture gives it that.
            with suppress(Exception):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            self._pool = torch.cuda.graph_pool_handle()
            with suppress(Exception), self._capturing():
                torch.zeros(1, device=self._device)
            raise

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with ExitStack() as undo, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
            if gc.isenabled():
                # To free an older graph in the midst of a capture would break it.
                undo.callback(gc.enable)
                gc.disable()
            # A loader's thread goes on pinning memory meanwhile.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            undo.callback(graph.capture_end)
            # A wait for the device then raises in Python, before it can break the capture.
            undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
            yield graph


GRAPHS: dict[str, Any] = {"cuda": CudaGraphs}
"""By the type of the device."""


class _Watch(NamedTuple):
    operations: Operations
    changes: PythonState
    modules: PythonState


@dataclass
class _Graph:
    """For arguments of one signature."""

    watches: list[_Watch] = field(default_factory=list)
    operations: Operations | None = None
    """Once two watched calls in a row have done the same."""
    inputs: list[torch.Tensor] = field(default_factory=list)
    outputs: Any = None
    replay: Callable[[], None] | None = None
    replays_to_audit: int = _REPLAYS_BETWEEN_AUDITS


class Captured:
    """Stands in for `function`, which takes and returns tensors and plain values in containers.

    For each signature (the shapes and the plain values), the first call makes what is made lazily,
    the next two are watched, and from the fourth on, a graph is replayed that has passed a check.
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
        self._seen: set[bytes] = set()
        self.replays = 0

    def __call__(self, *arguments: Any) -> Any:
        graph = self._graph_for(arguments) if self._backend else None
        if graph and graph.operations and not graph.replay:
            self._capture(graph, graph.operations, arguments)
        if not self._backend:
            return self._function(*arguments)
        if graph and graph.replay and graph.replays_to_audit:
            self.replays += 1
            graph.replays_to_audit -= 1
            _fill(graph.inputs, tensors_in(arguments))
            graph.replay()
            return map_tensors(torch.clone, graph.outputs)
        try:
            with self._backend.warming():
                if not graph:
                    return self._function(*arguments)
                return (self._audited if graph.replay else self._watched)(graph, arguments)
        except torch.OutOfMemoryError:
            if not self.replays:
                raise
        # Outside the handler, whose traceback holds the activations.
        del graph
        self._give_up("the graphs leave too little memory for a call without one")
        return self._function(*arguments)

    def audit(self) -> None:
        """Let Python run in place of each graph's next replay, to see that it does the same."""
        for graph in self._graphs.values():
            graph.replays_to_audit = 0

    def _graph_for(self, arguments: Any) -> _Graph | None:
        """None for the first call with a signature, and beyond the most graphs."""

        def form(tensor: torch.Tensor) -> str:
            return f"{tensor.shape}{tensor.stride()}{tensor.dtype}{tensor.device}"

        try:
            # A plain value may be a large array.
            signature = hashlib.sha256(pickle.dumps(map_tensors(form, arguments))).digest()
        except Exception:
            self._give_up("a batch holds more than dense tensors and plain values")
            return None
        if signature in self._seen:
            if signature not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
                self._graphs[signature] = _Graph()
        elif len(self._seen) < _MOST_SIGNATURES:
            self._seen.add(signature)
        elif not self._graphs:
            self._give_up("no two steps have the same shapes and plain values")
        return self._graphs.get(signature)

    def _logged(self, arguments: Any) -> tuple[Any, Operations]:
        operations = Operations(self._device, arguments)
        with torch.compiler.set_stance("force_eager"), operations:
            return self._function(*arguments), operations

    def _watched(self, graph: _Graph, arguments: Any) -> Any:
        before = python_state(self._function)
        result, operations = self._logged(arguments)
        after = python_state(self._function)
        graph.watches.append(_Watch(operations, changes(before, after), of_modules(after)))
        pair = graph.watches[-2:]
        if obstacle := operations.obstacle or (len(pair) == 2 and _change_in_python(*pair)):
            self._give_up(obstacle)
        elif len(pair) == 2 and operations.agrees_with(pair[0].operations):
            graph.operations, graph.watches = operations, []
        # Libraries such as transformers read a value to find a shortcut, unless they are being
        # captured. So their work may differ at times, and a read that stays fails the capture.
        elif len(graph.watches) >= (_MOST_WATCHES if operations.reads else 2):
            self._give_up(
                _READS if operations.reads else "its work differs from one step to the next"
            )
        return result

    def _audited(self, graph: _Graph, arguments: Any) -> Any:
        graph.replays_to_audit = _REPLAYS_BETWEEN_AUDITS
        result, operations = self._logged(arguments)
        if operations.obstacle or not operations.agrees_with(graph.operations):
            if operations.reads and not operations.obstacle:
                # That may be another shortcut, or a real change. New graphs are right for both.
                self._backend, self._graphs = GRAPHS[self._device.type](self._device), {}
            else:
                self._give_up("its work has changed since it was captured")
        return result

    def _capture(self, graph: _Graph, operations: Operations, arguments: Any) -> None:
        """The compiled function, or else the plain one. All that this computes is undone."""
        for function in filter(None, [self._compiled, self._function]):
            try:
                with self._backend.warming():
                    if self._recorded(graph, function, operations, arguments):
                        return
                reason = "a replay gives another result than a real call"
            except Exception as error:
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                if operations.reads and not isinstance(error, torch.OutOfMemoryError):
                    reason = _READS
            self._compiled = None
        self._give_up(reason)

    def _recorded(
        self, graph: _Graph, function: Function, operations: Operations, arguments: Any
    ) -> bool:
        """Whether a replay of `function` agrees with a real call. If so, `graph` has it."""
        state = [_whole(each) for each in operations.lasting.values()]
        before, inputs = _copied(state), _copied(arguments)
        is_compiled = function is self._compiled
        for _ in range(2 if is_compiled else 0):
            # The compiler warns of each place where it leaves the work to Python.
            with _undone(state, before), warnings.catch_warnings(action="ignore"):
                function(*_copied(arguments))
        with _undone(state, before):
            returned, after = tensors_in(self._function(*_copied(arguments))), _copied(state)
        # The compiler waits for the device, so it must not start within the capture.
        with _undone(state, before), torch.compiler.set_stance("eager_on_recompile"):
            replay, outputs = self._backend.record(partial(function, *inputs))
            replay()
            agree = partial(_agree, _COMPILED_TOLERANCE if is_compiled else _TOLERANCE)
            zeros = list(map(torch.zeros_like, returned))
            if not (agree(before, after, state) and agree(zeros, returned, tensors_in(outputs))):
                return False
        graph.inputs, graph.outputs, graph.replay = tensors_in(inputs), outputs, replay
        return True

    def _give_up(self, reason: str) -> None:
        self._backend, self._graphs = None, {}
        self._refuse(reason)


def _change_in_python(first: _Watch, second: _Watch) -> str | None:
    # What only one call changes may be a cache, or another thread's doing.
    changed = {key: first.changes[key] for key in first.changes if key in second.changes}
    for (_, name), (owner, _) in (changed | changes(first.modules, second.modules)).items():
        return f"it draws from {name}" if owner is None else f"`{name}` changes in Python"
    return None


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
