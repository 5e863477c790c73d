"""What differs between devices: their number formats, their layouts, kernels and generators."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import psutil
import torch
from torch import nn


@cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def in_float64(tensor: torch.Tensor) -> torch.Tensor:
    """On its own device, if that has the type."""
    return (tensor if has_float64(tensor.device) else tensor.cpu()).double()


def free_bytes(device: torch.device) -> int:
    """That this process can still get. On the host, other processes can give way."""
    if device.type != "cuda":
        whole = psutil.virtual_memory().total + psutil.swap_memory().total
        return whole - psutil.Process().memory_info().rss
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def takes_strides(device: torch.device) -> bool:
    """Whether its kernels are known to be right for tensors that are not contiguous.

    On MPS, some releases silently get a convolution wrong if its weight is a slice, and batch
    norm's gradients if it is channels-last (pytorch/pytorch#192212 and #175189).
    """
    return device.type in ("cpu", "cuda")


def has_recurrence(modules: Iterable[nn.Module]) -> bool:
    return any(isinstance(module, nn.RNNBase) for module in modules)


@contextmanager
def plain_recurrence(modules: Iterable[nn.Module]) -> Iterator[None]:
    """cuDNN's recurrent kernel has no backward pass in eval mode, and no count of its FLOPs.

    It also packs weights that were swapped in, in place, which breaks their gradients.
    """
    with without(torch.backends.cudnn) if has_recurrence(modules) else nullcontext():
        yield


@contextmanager
def without(backend: Any) -> Iterator[None]:
    """Its own `flags` would also reset its other flags, and pin those that are inherited."""
    before, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = before


def pack_recurrence(model: nn.Module) -> None:
    """A copy's weights lie apart, so cuDNN would warn, and pack them anew at every call."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


@contextmanager
def plain_encoders() -> Iterator[None]:
    """Without gradients, torch's transformer layers run fused, and pass on nested tensors."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def forked_generators() -> Iterator[None]:
    """Afterwards, torch's generators on the CPU and on the accelerator are where they were."""
    with ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if backend := _started_backend():
            undo.callback(backend.set_rng_state, backend.get_rng_state())
        yield


def seed_generators(seed: int) -> None:
    """`torch.manual_seed` takes milliseconds, and leaves a seed waiting for CUDA to start."""
    torch.default_generator.manual_seed(seed)
    if backend := _started_backend():
        backend.manual_seed(seed)


def _started_backend() -> Any:
    accelerator = torch.accelerator.current_accelerator()
    backend = accelerator and torch.get_device_module(accelerator)
    # MPS needs no start.
    is_started = backend and getattr(backend, "is_initialized", backend.is_available)()
    return backend if is_started else None
