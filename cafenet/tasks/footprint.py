"""The memory that a call needs. Without training, it shares the weights and splits batches."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from cafenet.errors import InputError
from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch, bytes_in, cloned, pieces
from cafenet.tasks.calls import Caller
from supernet.devices import free_bytes
from supernet.tensors import device_of, tensors_in, throwaway
from supernet.widened import as_stored

# Of the layers' outputs in one pass. Its gradient needs about three times as much.
_MOST_OUTPUT_BYTES = 1 << 28
_SHARE_OF_A_GPU = 1 / 16
# The original, the student and its gradients, each in fp32. The optimizer comes on top.
_LEAST_BYTES_TO_TRAIN_A_WEIGHT = 12
# Of the weights, for the tracer's narrower copies and then for the result.
_LEAST_SHARE_WITHOUT_TRAINING = 0.5


def check_memory(model: nn.Module, device: torch.device, trains: bool) -> None:
    """Refuse a model that cannot fit, whatever its budget and its batches."""
    weights = list(model.parameters())
    absent = sum(each.nbytes for each in weights if each.device != device)
    untrained = absent + _LEAST_SHARE_WITHOUT_TRAINING * sum(each.nbytes for each in weights)
    trained = _LEAST_BYTES_TO_TRAIN_A_WEIGHT * sum(each.numel() for each in weights)
    if (needed := trained if trains else untrained) > (free := free_bytes(device)):
        advice = f" With epochs=0 it needs {untrained / 1e9:.1f} GB." * (untrained < free)
        raise InputError(
            f"This model needs at least {needed / 1e9:.1f} GB on {device}, beyond what it takes "
            f"now, and {free / 1e9:.1f} GB are free.{advice}"
        )


def _address(tensor: torch.Tensor) -> int:
    return as_stored(tensor).untyped_storage().data_ptr()


class _ReadOnly(TorchDispatchMode):
    """Raises before a matrix of the model is written to, as `max_norm` or a moving average does."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        matrices = (each for each in model.parameters() if each.ndim == 2)
        self._memory = set(map(_address, matrices))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = tensors_in([args[:1], kwargs.get("out")]) if func._schema.is_mutable else []
        if any(_address(each) in self._memory for each in written):
            raise RuntimeError("The forward pass changes a weight.")
        return func(*args, **kwargs)


@torch.no_grad()
def examples_at_once(model: nn.Module, batch: Batch) -> int | None:
    """How many a pass with gradients may take, in a model whose matrices need no copy.

    None if it writes to them in either mode, or fails on two examples.
    """
    sizes, room, device = [1], _MOST_OUTPUT_BYTES, device_of(model)
    if device.type == "cuda":
        room = max(room, int(_SHARE_OF_A_GPU * torch.cuda.mem_get_info(device)[0]))
    with suppress(Exception), seeded(0), _ReadOnly(model):
        inputs, own = Caller(None, None).inputs(model, pieces(batch, 2)[0]), throwaway(model)
        cloned(inputs).feed(own.train())
        for layer in (each for each in own.modules() if not list(each.children())):
            layer.register_forward_hook(lambda _, args, result: sizes.append(bytes_in(result)))
        cloned(inputs).feed(own.eval())
        return max(1, room * inputs.batch_size() // sum(sizes))
    return None
