"""For a while, let layers on a CPU compute the same by another kernel than torch's choice."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from cafenet.engine.folded_norm import FOLD, folded_batch_norm
from supernet.tensors import Inputs

# A pixel of more fills a cache line, and torch's own kernel is as fast.
_MOST_FOLDED_CHANNELS = 15
# Below this, the calls from Python cost more than the kernel saves.
_LEAST_FOLDED_PIXELS = 16_384
# Below this, oneDNN's convolution is so much faster that it repays being built.
_LEAST_PRODUCT_CHANNELS = 32
# Beyond this, the scores of all pairs of tokens take more memory than the other activations.
_MOST_UNFUSED_TOKENS = 128
# Beyond this, bf16 gains as much in the forward pass as it loses in the backward one.
_MOST_FP32_TOKENS = 256


class ShortAttentionUnfused(TorchFunctionMode):
    """Fused attention takes many tiny products. Rounded to bf16, each is ten times as slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            key = args[1] if len(args) > 1 else kwargs["key"]
            if key.dtype == torch.float32 and key.size(-2) <= _MOST_UNFUSED_TOKENS:
                with sdpa_kernel(SDPBackend.MATH):
                    return func(*args, **kwargs)
        return func(*args, **kwargs)


class _ShortAttentionInFp32(TorchFunctionMode):
    """In bf16, the gradient of fused attention over a few tokens is up to ten times as slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = Inputs(args, kwargs or {})
        if func is F.scaled_dot_product_attention and torch.is_autocast_enabled("cpu"):
            key = args[1] if len(args) > 1 else kwargs["key"]
            if key.requires_grad and key.size(-2) <= _MOST_FP32_TOKENS:
                with torch.autocast("cpu", enabled=False):
                    wide = inputs.map(lambda x: x.float() if x.dtype == torch.bfloat16 else x)
                    return wide.feed(func).bfloat16()
        return inputs.feed(func)


@contextmanager
def safe_gradients(model: nn.Module, bf16: bool) -> Iterator[None]:
    """Steer around gradients that are wrong or slow.

    Strided 1x1 convolutions subsample their input first. With few input channels, the
    channels-last kernel writes past its buffer, and then crashes, hangs or is silently wrong.
    Depthwise ones that are strided or large stay in fp32, which is several times as fast, and so
    does attention over few tokens.
    """
    with ExitStack() as undo:
        for layer in model.modules():
            if _is_pointwise(layer) and layer.stride != (1, 1):
                undo.enter_context(layer.register_forward_pre_hook(_subsampler(layer.stride)))
                undo.callback(setattr, layer, "stride", layer.stride)
                layer.stride = (1, 1)
            elif bf16 and _is_slow_in_bf16(layer):
                _override(layer, "_conv_forward", _in_fp32, undo)
            elif bf16 and "attention" in type(layer).__name__.lower():
                _override(layer, "forward", _attention, undo)
        yield


@contextmanager
def faster_kernels(model: nn.Module) -> Iterator[None]:
    """In fp32 and channels-last. Each call decides, as a supernet's widths change between calls."""
    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d) and type(layer).forward is nn.BatchNorm2d.forward:
                _override(layer, "forward", _batch_norm, undo)
            elif type(layer) is nn.Conv2d and _is_pointwise(layer) and layer.bias is None:
                _override(layer, "_conv_forward", _pointwise, undo)
        yield


def _override(layer: nn.Module, name: str, method: Callable[..., Any], undo: ExitStack) -> None:
    """A method that the user has put on the layer stays."""
    if name not in vars(layer):
        vars(layer)[name] = partial(method, layer)
        undo.callback(delattr, layer, name)


def _is_pointwise(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and layer.padding in ((0, 0), "valid")


def _subsampler(stride: tuple[int, ...]) -> Callable[..., torch.Tensor]:
    # Indexing would take a channels-first gradient back, which slows the layers before it.
    return lambda layer, inputs: F.avg_pool2d(inputs[0], 1, stride)


def is_depthwise(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1


def _is_slow_in_bf16(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return is_depthwise(layer) and (max(layer.stride) > 1 or max(layer.kernel_size) > 3)


@torch.autocast("cpu", enabled=False)
def _in_fp32(layer: nn.Conv2d, inputs: torch.Tensor, *parameters: Any) -> torch.Tensor:
    return type(layer)._conv_forward(layer, inputs.float(), *parameters).to(inputs.dtype)


def _attention(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Within the layer, so that a checkpointed block runs the same way for its second time."""
    with _ShortAttentionInFp32():
        return type(layer).forward(layer, *args, **kwargs)


def _is_usual(inputs: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    is_plain = type(inputs) is torch.Tensor and inputs.ndim == 4 and inputs.dtype == torch.float32
    is_exact = not torch.is_autocast_enabled("cpu")
    return is_plain and is_exact and inputs.is_contiguous(memory_format=torch.channels_last)


def _batch_norm(norm: nn.BatchNorm2d, input: torch.Tensor) -> torch.Tensor:
    is_common = norm.weight is not None and norm.bias is not None and norm.momentum is not None
    if not (norm.training and is_common and _is_usual(input)):
        return type(norm).forward(norm, input)
    batch, channels, height, width = input.shape
    pixels = batch * height * width
    if channels <= _MOST_FOLDED_CHANNELS and pixels >= _LEAST_FOLDED_PIXELS and not pixels % FOLD:
        return folded_batch_norm(norm, input)
    outputs = type(norm).forward(norm, input)
    if outputs.requires_grad:
        # Global pooling hands back a channels-first gradient, for which torch has no fast kernel.
        outputs.register_hook(_channels_last)
    return outputs


def _channels_last(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient.contiguous(memory_format=torch.channels_last)


def _pointwise(
    layer: nn.Conv2d, inputs: torch.Tensor, weight: torch.Tensor, bias: None
) -> torch.Tensor:
    """A matrix product takes a slice of a weight as it lies, and builds no kernel for its shape."""
    is_wide = min(weight.shape[:2]) >= _LEAST_PRODUCT_CHANNELS
    if is_wide and layer.groups == 1 and layer.stride == (1, 1) and _is_usual(inputs):
        return F.linear(inputs.permute(0, 2, 3, 1), weight.flatten(1)).permute(0, 3, 1, 2)
    return nn.Conv2d._conv_forward(layer, inputs, weight, bias)
