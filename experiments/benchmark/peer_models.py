"""The help that Torch-Pruning needs with Hugging Face models."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.models.dinov2.modeling_dinov2 import Dinov2Attention
from transformers.models.distilbert.modeling_distilbert import (
    DistilBertSelfAttention,
    TransformerBlock,
)
from transformers.models.gpt2.modeling_gpt2 import GPT2Attention, GPT2Block
from transformers.pytorch_utils import Conv1D


class _Unfused(nn.ModuleList):
    """Query, key and value apart. Torch-Pruning cannot follow heads through GPT-2's `split`."""

    def forward(self, inputs: torch.Tensor) -> Any:
        return SimpleNamespace(split=lambda size, dim: [layer(inputs) for layer in self])


def with_linear_layers(model: nn.Module) -> nn.Module:
    """It has neither a pruner nor an importance for GPT-2's transposed linear layer."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D) and name.endswith("c_attn"):
            parts = map(_linear, layer.weight.T.chunk(3), layer.bias.chunk(3))
            model.set_submodule(name, _Unfused(parts))
        elif isinstance(layer, Conv1D):
            model.set_submodule(name, _linear(layer.weight.T, layer.bias))
    return model


def _linear(weight: torch.Tensor, bias: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias.clone())
    return layer


def head_sizes(model: nn.Module) -> dict[nn.Module, int]:
    """By each attention's output projection."""
    sizes: dict[nn.Module, int] = {}
    for module in model.modules():
        if isinstance(module, DistilBertSelfAttention):
            sizes[module.out_lin] = module.attention_head_size
        elif isinstance(module, GPT2Attention):
            sizes[module.c_proj] = module.head_dim
        elif isinstance(module, Dinov2Attention):
            sizes[module.o_proj] = module.head_dim
    return sizes


def transformer_blocks(model: nn.Module) -> list[str]:
    kinds = (TransformerBlock, GPT2Block)
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


def last_layer(model: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d]:
    modules = reversed(list(model.named_modules()))
    return next((name, each) for name, each in modules if isinstance(each, nn.Linear | nn.Conv2d))


def ignored_layers(model: nn.Module) -> list[nn.Module]:
    """The last layer, and DistilBERT's one before it, which costs too little to be worth a cut.
    DINOv2 keeps its hidden width, and a Llama its grouped heads. EdgeNeXt keeps the widths of
    stages with attention, whose splits Torch-Pruning follows wrongly."""
    kept = (
        "pre_classifier",
        "patch_embeddings.projection",
        "self_attn.q_proj",
        "xca.qkv",
        "xca.proj",
    )
    return [last_layer(model)[1], *(x for name, x in model.named_modules() if name.endswith(kept))]


def update_attributes(model: Any) -> None:
    """After a cut: the sizes that attention keeps, and the tied embedding."""
    for module in model.modules():
        if isinstance(module, DistilBertSelfAttention):
            module.dim = module.out_lin.in_features
            module.n_heads = module.dim // module.attention_head_size
        elif isinstance(module, GPT2Attention):
            module.split_size = module.c_proj.weight.shape[1]
            module.num_heads = module.split_size // module.head_dim
    if hasattr(model, "lm_head"):
        model.lm_head.weight = model.get_input_embeddings().weight
