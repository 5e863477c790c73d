"""fvcore's count of a real forward pass: the independent check on our arithmetic."""

import warnings

import torch
from torch import nn

# fvcore also counts norms, pooling and resizing, which are not multiply-adds of a product.
_PRODUCTS = ("conv", "linear", "addmm", "matmul", "mm", "bmm", "einsum")


def fvcore_flops(model: nn.Module, example: torch.Tensor) -> int:
    """Multiply-adds per example. fvcore misses `padding="same"` and fused attention."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from fvcore.nn import FlopCountAnalysis

        analysis = FlopCountAnalysis(model, example)
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        counts = analysis.by_operator()
    return sum(int(counts[operator]) for operator in _PRODUCTS) // len(example)
