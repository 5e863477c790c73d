"""Choose the device, the precision and the memory layout."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from cafenet.engine.capture import GRAPHS, Captured, Function
from cafenet.engine.cpu_kernels import ShortAttentionUnfused, is_depthwise, safe_gradients
from cafenet.engine.distributed import Ranks, is_leader
from cafenet.engine.steps import without_dropout
from cafenet.errors import as_input_error
from cafenet.progress import Progress
from cafenet.seeding import seeded
from supernet.devices import takes_strides
from supernet.tensors import Inputs, aliased, copied, tensors_in

# A loss near zero is the exponential of a margin, and so changes by a tenth from rounding alone.
_MOST_LOSS_ERROR = 0.25
# Of a column's spread. bf16 blurs standardised values by a 500th of it.
_MOST_INPUT_ERROR = 0.05
_LEAST_ROWS = 8

_Loss = Callable[[nn.Module], torch.Tensor]


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool
    memory_format: torch.memory_format = torch.channels_last
    captures: bool = False
    """Whether steps run as graphs."""
    is_precision_free: bool = False
    """Whether the user has left it to `auto`."""
    scales_loss: bool = False
    """For a model that computes in fp16, in which small gradients would round to zero."""

    @classmethod
    def choose(cls, device_name: str = "auto", precision: str = "auto") -> "Hardware":
        if device_name == "auto":
            has_mps = torch.backends.mps.is_available()
            device_name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
        if device_name == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
            device_name = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
        with as_input_error(f"The device {device_name!r} is not available", Exception):
            probe = torch.zeros(1, device=device_name)
            probe.item()
        # Unlike its name, this has the index that all tensors on it will have.
        device = probe.device
        bf16 = computes_in_bf16(device) if precision == "auto" else precision == "bf16"
        layout = torch.channels_last if takes_strides(device) else torch.contiguous_format
        return cls(device, bf16, layout, device.type in GRAPHS, precision == "auto")

    def suited_to(
        self, model: nn.Module, example: Inputs, loss: _Loss | None = None, shares: bool = False
    ) -> "Hardware":
        """The fastest setting that the model runs in, and that does it no harm.

        `view` can fail on channels-last tensors, and bf16 has only three digits. A model that
        `shares` its matrices is never trained, so it is tried without a copy or a gradient.
        """
        is_too_coarse = self.is_precision_free and _needs_more_digits(example)
        fastest = replace(self, bf16=self.bf16 and not is_too_coarse)
        plain = replace(fastest, memory_format=torch.contiguous_format)
        has_images = any(each.ndim == 4 for each in example.tensors())
        # Channels-last, cuDNN takes seconds to build the depthwise kernels of new widths.
        builds_slowly = self.device.type == "cuda" and any(map(is_depthwise, model.modules()))
        options = [fastest, plain] if has_images and not builds_slowly else [plain]
        options += [replace(option, bf16=False) for option in options if fastest.bf16]
        tried = (option._tried(model, example, loss, shares) for option in options)
        return next(filter(None, tried), options[-1])

    def as_current(self) -> AbstractContextManager[Any]:
        """Generators, streams and a user's `.cuda()` all follow CUDA's current device."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def place(self, model: nn.Module) -> Any:
        for parameter in model.to(self.device).parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=self.memory_format)
        return model

    def autocast(self) -> AbstractContextManager[Any]:
        # The cache would keep a copy of every slice of every weight until the block ends.
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    @contextmanager
    def bf16_matmul(self) -> Iterator[None]:
        """Matrix products keep their fp32 tensors, but may round their factors to bf16.

        On a CPU that also takes them from MKL to oneDNN, which is three times as fast on AMD's.
        On CUDA they round to TF32.
        """
        with ExitStack() as undo:
            if self.bf16 and self.device.type in ("cpu", "cuda"):
                undo.enter_context(_medium_matmul_precision())
            if self.bf16 and self.device.type == "cpu":
                undo.enter_context(ShortAttentionUnfused())
            yield

    @contextmanager
    def training(self, model: nn.Module) -> Iterator[None]:
        model.train()
        for norm in filter(_is_frozen_norm, model.modules()):
            norm.eval()
        is_cpu = self.device.type == "cpu"
        with self.as_current(), safe_gradients(model, self.bf16) if is_cpu else nullcontext():
            yield

    def trim_caches(self) -> None:
        """MPS keeps a compiled graph for every shape that it has seen, and each width is one."""
        if self.device.type == "mps" and (
            torch.mps.driver_allocated_memory() > torch.mps.recommended_max_memory() / 2
        ):
            torch.mps.empty_cache()

    def __str__(self) -> str:
        layout = ", channels-last" if self.memory_format == torch.channels_last else ""
        return f"{self.device}, {'bf16' if self.bf16 else 'fp32'}{layout}"

    def _tried(
        self, model: nn.Module, example: Inputs, loss: _Loss | None, shares: bool
    ) -> "Hardware | None":
        """None if a training step fails in this setting, or if bf16 changes its loss."""

        def placed_input(tensor: torch.Tensor) -> torch.Tensor:
            layout = self.memory_format if tensor.ndim == 4 else torch.preserve_format
            return tensor.to(self.device, memory_format=layout, copy=True)

        def note_types(layer: nn.Module, inputs: Any, outputs: Any) -> None:
            types.update(each.dtype for each in tensors_in(outputs))

        placed, types = self.place((aliased if shares else copied)(model)), set[torch.dtype]()
        for layer in placed.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_hook(note_types)
        try:
            with self.training(placed), without_dropout(placed), torch.set_grad_enabled(not shares):
                with seeded(0), self.autocast():
                    outputs = tensors_in(
                        loss(placed) if loss else example.map(placed_input).feed(placed)
                    )
                for output in [each for each in outputs if each.requires_grad][:1]:
                    output.sum().backward()
                if loss and self.bf16 and self.is_precision_free:
                    with seeded(0):
                        exact = loss(placed).item()
                    if abs(outputs[0].item() - exact) > _MOST_LOSS_ERROR * abs(exact) + 1e-6:
                        return None
        except (RuntimeError, TypeError, ValueError):
            return None
        return replace(self, scales_loss=torch.float16 in types)


@dataclass(frozen=True)
class Runtime:
    """Where a training runs, and who sees it. By default, one silent process on its own."""

    hardware: Hardware
    ranks: Ranks = field(default_factory=Ranks)
    progress: Progress = field(default_factory=lambda: Progress(quiet=True))

    @classmethod
    def start(cls, device: str, precision: str, quiet: bool, capture: bool = True) -> "Runtime":
        hardware = Hardware.choose(device, precision)
        hardware = replace(hardware, captures=hardware.captures and capture)
        return cls(hardware, Ranks.joined(), Progress(quiet or not is_leader()))

    def captured(self, function: Function, what: str, compiled: Function | None = None) -> Function:
        """`function` as a graph where the device has those. `what` names it for the user."""

        def refuse(reason: str) -> None:
            self.progress.say(f"{what} runs without a CUDA graph, and so slower: {reason}.")

        if not self.hardware.captures:
            return function
        return Captured(function, self.hardware.device, refuse, compiled)


def to_contiguous(model: nn.Module, device: torch.device | str = "cpu") -> nn.Module:
    """In the usual memory layout, as a user expects it."""
    return Hardware(torch.device(device), False, torch.contiguous_format).place(model)


def is_available(device_name: str) -> bool:
    device = torch.device(device_name)
    backend = torch.get_device_module(device)
    return backend.is_available() and (device.index or 0) < backend.device_count()


def _is_frozen_norm(layer: nn.Module) -> bool:
    """Its statistics are frozen with it."""
    is_affine_norm = isinstance(layer, _NormBase) and layer.affine
    return is_affine_norm and not any(each.requires_grad for each in layer.parameters())


def _needs_more_digits(example: Inputs) -> bool:
    """Whether bf16 would blur a column of the inputs, such as one of years."""
    # Detectors hold boxes in their features' type, and bf16 rounds pixel 600 to a multiple of 4.
    if example.is_listed():
        return True
    for tensor in example.tensors():
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if is_dense and tensor.is_floating_point() and tensor.ndim > 1 and tensor.numel():
            rows = tensor.flatten(0, -2).float()
            spread, error = torch.stack([rows, rows - rows.bfloat16()]).std(1, correction=0)
            if len(rows) >= _LEAST_ROWS and (error > _MOST_INPUT_ERROR * spread).any():
                return True
    return False


@contextmanager
def _medium_matmul_precision() -> Iterator[None]:
    """torch has old and new flags for it, and raises when asked for the old if they disagree."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        for products, parent in (
            (backends.mkldnn.matmul, backends.mkldnn),
            (backends.cuda.matmul, backends.cudnn),
        ):
            # A flag that is unset reads as its parent's, and must go on following it.
            own = products.fp32_precision
            is_inherited = own == parent.fp32_precision
            undo.callback(setattr, products, "fp32_precision", "none" if is_inherited else own)
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("medium")
        backends.mkldnn.matmul.fp32_precision = "bf16"
        yield


def computes_in_bf16(device: torch.device) -> bool:
    """Elsewhere bf16 is emulated, and several times slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu" and hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    # Older releases have no public way to ask.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
