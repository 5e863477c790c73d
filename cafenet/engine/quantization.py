"""An ONNX graph in int8, by ONNX Runtime's own quantiser."""

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from cafenet.engine.deployment import onnx_session, quietly
from cafenet.errors import import_extra
from supernet.tensors import Inputs

Feed = dict[str, np.ndarray]
"""The inputs of one run of a graph."""

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Of the outputs' norm. At a fifth, MobileNetV2 has lost half a point, and at a third nearly three.
_TOLERATED_ERROR = 0.25


class Scheme(NamedTuple):
    is_static: bool
    """Whether the ranges of the activations are calibrated, or else found in each pass."""
    operators: tuple[str, ...] = ()
    """By default, all that the quantiser knows."""


_FOR_CONVOLUTIONS = (
    Scheme(is_static=True),
    Scheme(is_static=True, operators=(*_PRODUCTS, "Relu", "Clip")),
)
# A transformer's activations have outliers, so calibrated ranges leave the others no digits.
_FOR_MATRICES = (Scheme(False, ("MatMul", "Gather", "LSTM")),)


@torch.no_grad()
def schemes_for(network: nn.Module, call: Inputs) -> Sequence[Scheme]:
    """By what carries its FLOPs. The fastest comes first."""
    with FlopCounterMode(display=False) as counter:
        call.map(torch.clone).feed(network)
    flops = counter.get_flop_counts().get("Global", {})
    in_convolutions = sum(count for operator, count in flops.items() if "conv" in str(operator))
    return _FOR_CONVOLUTIONS if 2 * in_convolutions > sum(flops.values()) else _FOR_MATRICES


def quantize_faithfully(
    source: Path, target: Path, schemes: Sequence[Scheme], feeds: Sequence[Feed]
) -> Scheme:
    """By the first scheme that keeps the outputs for the `feeds`, or else by the nearest."""
    errors = dict.fromkeys(schemes, math.inf)
    for scheme in schemes if schemes[1:] else ():
        # The runtime may lack a kernel for what a bolder scheme makes.
        with suppress(Exception):
            quantize(source, target, scheme, feeds)
            errors[scheme] = _error(source, target, feeds)
        if errors[scheme] <= _TOLERATED_ERROR:
            return scheme
    # A detector finds other numbers of boxes by any scheme, and so gets the most careful one.
    nearest = min(reversed(schemes), key=errors.__getitem__)
    quantize(source, target, nearest, feeds)
    return nearest


def quantize(source: Path, target: Path, scheme: Scheme, feeds: Sequence[Feed]) -> None:
    """Where `source` has its weights in a second file, so has `target`."""
    library, model = import_extra("onnxruntime.quantization", "onnx"), _prepared(source)
    options = {
        "op_types_to_quantize": list(scheme.operators),
        "per_channel": True,
        # A file may run on any CPU. Without VNNI, x86 sums two products in 16 bits, which
        # weights of eight bits overflow.
        "reduce_range": True,
        "use_external_data_format": source.with_name(f"{source.name}.data").exists(),
    }
    # It would append to the weights of an earlier trial.
    target.with_name(f"{target.name}.data").unlink(missing_ok=True)
    with quietly():
        if not scheme.is_static:
            library.quantize_dynamic(model, target, **options)
            return
        remaining = iter(feeds)
        library.quantize_static(
            model,
            target,
            SimpleNamespace(get_next=lambda: next(remaining, None)),
            activation_type=library.QuantType.QUInt8,
            nodes_to_exclude=_after_the_last_products(model.graph),
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm"]},
            **options,
        )


def _prepared(source: Path) -> Any:
    optimizer = import_extra("onnxscript.optimizer", "onnx")
    model = import_extra("onnx", "onnx").load(source)
    # A weight that is tied to an embedding is transposed by a node, which hides it.
    optimizer.fold_constants(
        model, should_fold=lambda node: node.op_type == "Transpose", output_size_limit=sys.maxsize
    )
    # The quantiser transposes weights, and then finds that their stated shapes are wrong.
    del model.graph.value_info[:]
    return model


def _after_the_last_products(graph: Any) -> list[str]:
    """These nodes may join boxes of hundreds of pixels and probabilities, which no range suits."""
    read, names = set[str](), []
    for node in reversed(graph.node):
        if node.op_type in _PRODUCTS or read.intersection(node.output):
            read.update(node.input)
        else:
            names.append(node.name)
    return names


def _error(source: Path, target: Path, feeds: Sequence[Feed]) -> float:
    """Of the output that has changed the most, relative to its norm."""
    sessions, squares = [onnx_session(each) for each in (source, target)], []
    for feed in feeds:
        pairs = list(zip(*(each.run(None, feed) for each in sessions), strict=True))
        if any(exact.shape != rough.shape for exact, rough in pairs):
            return math.inf
        pairs = [(exact.astype(float), rough) for exact, rough in pairs]
        squares.append([[((exact - rough) ** 2).sum(), (exact**2).sum()] for exact, rough in pairs])
    errors, norms = np.sqrt(np.sum(squares, axis=0)).T
    return float(np.nan_to_num(errors / norms.clip(min=1e-30), nan=math.inf).max())
