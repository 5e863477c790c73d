"""For a while, let layers on a CPU compute the same by another kernel than torch's choice."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from supernet.routes import routed
from supernet.tensors import Inputs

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
                undo.enter_context(routed(layer, _in_fp32))
            elif bf16 and "attention" in type(layer).__name__.lower():
                undo.enter_context(routed(layer, _attention))
        yield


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
def _in_fp32(forward: Callable[..., Any], input: torch.Tensor, *rest: Any, **named: Any) -> Any:
    return forward(input.float(), *rest, **named).to(input.dtype)


def _attention(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Within the layer, so that a checkpointed block runs the same way for its second time."""
    with _ShortAttentionInFp32():
        return forward(*args, **kwargs)
