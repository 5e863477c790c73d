"""Choose the device, the precision and the memory layout."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from cafenet.engine.cpu_kernels import (
    ShortAttentionUnfused,
    faster_kernels,
    is_depthwise,
    safe_gradients,
)
from cafenet.engine.distributed import Ranks, is_leader
from cafenet.errors import as_input_error
from cafenet.progress import Progress
from cafenet.seeding import seeded
from supernet.devices import takes_strides
from supernet.tensors import Inputs, copied, tensors_in

_Loss = Callable[[nn.Module], torch.Tensor]


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool
    memory_format: torch.memory_format = torch.channels_last
    own_kernels: bool = True
    """Without them, a baseline runs as torch would run it."""
    captures: bool = False
    """Whether steps run as graphs."""

    @classmethod
    def choose(cls, device_name: str = "auto", precision: str = "auto") -> "Hardware":
        if device_name == "auto":
            has_mps = torch.backends.mps.is_available()
            device_name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
        if device_name == "cuda":
            device_name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        with as_input_error(f"The device {device_name!r} is not available", Exception):
            probe = torch.zeros(1, device=device_name)
            probe.item()
        # Unlike its name, this has the index that all tensors on it will have.
        device = probe.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        bf16 = computes_in_bf16(device) if precision == "auto" else precision == "bf16"
        layout = torch.channels_last if takes_strides(device) else torch.contiguous_format
        return cls(device, bf16, layout)

    def suited_to(self, model: nn.Module, example: Inputs, loss: _Loss | None = None) -> "Hardware":
        """The fastest setting that the model runs in: `view` can fail on channels-last tensors."""
        plain = replace(self, memory_format=torch.contiguous_format)
        has_images = any(each.ndim == 4 for each in example.tensors())
        # Channels-last, cuDNN takes seconds to build the depthwise kernels of new widths.
        builds_slowly = self.device.type == "cuda" and any(map(is_depthwise, model.modules()))
        options = [self, plain] if has_images and not builds_slowly else [plain]
        options += [replace(option, bf16=False) for option in options if self.bf16]
        return next(
            (option for option in options[:-1] if option._trains(model, example, loss)), options[-1]
        )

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
        """
        backend: Any = torch.backends.mkldnn
        products = backend.matmul
        before = products.fp32_precision
        if is_quick := self.bf16 and self.device.type == "cpu":
            products.fp32_precision = "bf16"
        try:
            with ShortAttentionUnfused() if is_quick else nullcontext():
                yield
        finally:
            products.fp32_precision = before

    @contextmanager
    def training(self, model: nn.Module) -> Iterator[None]:
        model.train()
        for norm in filter(_is_frozen_norm, model.modules()):
            norm.eval()
        is_cpu = self.device.type == "cpu"
        with safe_gradients(model, self.bf16) if is_cpu else nullcontext(), self.kernels(model):
            yield

    def kernels(self, model: nn.Module) -> AbstractContextManager[None]:
        is_wanted = self.own_kernels and self.device.type == "cpu" and not self.bf16
        return faster_kernels(model) if is_wanted else nullcontext()

    def trim_caches(self) -> None:
        """MPS keeps a compiled graph for every shape that it has seen, and each width is one."""
        if self.device.type == "mps" and (
            torch.mps.driver_allocated_memory() > torch.mps.recommended_max_memory() / 2
        ):
            torch.mps.empty_cache()

    def __str__(self) -> str:
        layout = ", channels-last" if self.memory_format == torch.channels_last else ""
        return f"{self.device}, {'bf16' if self.bf16 else 'fp32'}{layout}"

    def _trains(self, model: nn.Module, example: Inputs, loss: _Loss | None) -> bool:
        def placed_input(tensor: torch.Tensor) -> torch.Tensor:
            layout = self.memory_format if tensor.ndim == 4 else torch.preserve_format
            return tensor.to(self.device, memory_format=layout, copy=True)

        placed = self.place(copied(model))
        try:
            with seeded(0), self.training(placed), torch.enable_grad():
                with self.autocast():
                    outputs = tensors_in(
                        loss(placed) if loss else example.map(placed_input).feed(placed)
                    )
                for output in [each for each in outputs if each.requires_grad][:1]:
                    output.sum().backward()
        except (RuntimeError, TypeError, ValueError):
            return False
        return True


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


def computes_in_bf16(device: torch.device) -> bool:
    """Elsewhere bf16 is emulated, and several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
