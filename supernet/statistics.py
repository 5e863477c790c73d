"""Run a model on the batch-norm statistics of its input, and otherwise as in eval mode."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from supernet.tensors import Inputs, tensors_in

SetModes = Callable[[nn.Module], object]


@contextmanager
def own_statistics(model: nn.Module, eval_mode: SetModes | None = None) -> Iterator[list[Any]]:
    """Yields the norm layers. Modes and momenta are restored afterwards.

    `eval_mode` sets the other modules' modes, where eval mode would feed the norms other things
    than training does: a detector's head learns on sampled regions, and not on all proposals.
    """
    modes = {module: module.training for module in model.modules()}
    momenta = {module: module.momentum for module in modes if isinstance(module, _NormBase)}
    if eval_mode:
        eval_mode(model)
    for module in momenta if eval_mode else modes:
        module.training = module in momenta
    try:
        yield list(momenta)
    finally:
        for module, training in modes.items():
            module.training = training
        for norm, momentum in momenta.items():
            norm.momentum = momentum


@torch.no_grad()
def recalibrate(
    model: nn.Module, batches: Iterable[Any], eval_mode: SetModes | None = None
) -> None:
    """Replace the running statistics with their mean over `batches`, weighted by size."""
    size = seen = 0
    weights = Counter[nn.Module]()

    def weigh(norm: Any, args: Any) -> None:
        """Each call counts: a head runs on every level of a pyramid, an expert only at times."""
        if all(each.numel() for each in tensors_in(args)):
            weights[norm] += size
            norm.momentum = size / weights[norm]

    with own_statistics(model, eval_mode) as norms, ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(weigh))
        for inputs in map(Inputs.of, batches):
            size = inputs.batch_size()
            seen += size
            for norm in norms:
                norm.momentum = size / seen  # A direct call of `forward` runs no hook.
            inputs.feed(model)
    if not seen:
        raise ValueError("Calibration needs at least one batch, and got none.")
