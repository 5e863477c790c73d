"""The multiply-adds that no rule follows: torch's counter sees most, and we name the rest."""

import re
import warnings
from contextlib import nullcontext
from math import prod

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from supernet.devices import (
    forked_generators,
    has_recurrence,
    plain_encoders,
    plain_recurrence,
    without,
)
from supernet.graph import ChannelGraph
from supernet.recording import Call, Trace
from supernet.tensors import Inputs, copied

_UNCOUNTED = re.compile(
    r"bilinear|[cp]dist|(add)?mv|v?dot|addbmm|conv_tbc|(int|grouped|sparse|scaled_grouped)_mm"
    r"|sparse_addmm|fft_i?[rh]?fft[2n]?|i?stft|linalg_(vecdot|inv|solve\w*|svd|eigh?|cholesky|qr)"
)
_NAMED_AS_PRODUCT = re.compile(r"conv(\d|_|ol|$)|(?<!bi)linear|matmul|mm(_|$)|attention|attn|lstm")


def unfollowed_flops(
    model: nn.Module, inputs: Inputs, calls: list[Call], graph: ChannelGraph
) -> int:
    followed = sum(
        prod(size if isinstance(size, int) else len(size) for size in sizes)
        for call in calls
        if call not in graph.unseen
        for sizes in graph.products.get(call, ())
    )
    return max(dispatched_flops(model, inputs) - followed, 0)


def warn_of_uncounted(trace: Trace, graph: ChannelGraph) -> None:
    missed = [call for call in trace.calls if call not in graph.products and _is_uncounted(call)]
    first = {call.target: str(call) for call in reversed(missed)}
    if first:
        warnings.warn(
            f"The multiply-adds of {', '.join(reversed(first.values()))} cannot be counted, so "
            "FLOPs and their budgets leave them out. A budget of latency or parameters does not.",
            stacklevel=4,
        )


def _is_uncounted(call: Call) -> bool:
    if call.target == "matmul":
        return any(value.ndim == 1 for value in call.inputs[1:])
    if isinstance(call.target, str):
        return bool(_UNCOUNTED.fullmatch(call.target))
    if not isinstance(call.name, str) or call.target in flop_registry:
        return False
    library, _, name = call.name.partition("::")
    if library == "aten":
        return bool(_UNCOUNTED.fullmatch(name.strip("_")))
    # Nothing is known of another library's kernel, but for its name and its operands.
    has_matrix = any(value.name and value.ndim > 1 for value in call.inputs)
    return has_matrix or bool(_NAMED_AS_PRODUCT.search(name))


def dispatched_flops(model: nn.Module, inputs: Inputs) -> int:
    return sum(flops_by_operator(model, inputs).values())


def flops_by_operator(model: nn.Module, inputs: Inputs) -> dict[str, int]:
    """Counted below the Python calls, where attention and TorchScript hide their products."""
    # The counter fails on a view of a trainable parameter, such as an expanded class token.
    constants = {id(each): nn.Parameter(each.detach(), False) for each in model.parameters()}
    counted = copied(model, constants)
    counted.eval()
    with (
        torch.no_grad(),
        forked_generators(),
        plain_encoders(),
        plain_recurrence(model.modules()),
        sdpa_kernel(SDPBackend.MATH),
        # oneDNN runs a whole LSTM as one kernel, which the counter cannot see into.
        without(torch.backends.mkldnn) if has_recurrence(model.modules()) else nullcontext(),
        FlopCounterMode(display=False) as counter,
    ):
        inputs.map(torch.clone).feed(counted)
    counts = counter.get_flop_counts().get("Global", {})
    return {str(operator): count // 2 for operator, count in counts.items()}
