"""A device named "second", whose tensors lie in the CPU's memory and use the CPU's kernels.

It refuses what CUDA refuses: tensors of two devices in one call, and NumPy. It also refuses what
MPS lacks or gets wrong in silence. Importing this registers it for good, so use a subprocess.
An error within a backward pass aborts that process, and pytest then prints where it was.
"""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

NAME = "second"

aten = torch.ops.aten
_CPU_KERNELS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_COPIES = (aten.copy_, aten._to_copy)
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)
_METADATA_ONLY = (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.set_)
_CONVOLUTIONS = {aten.convolution: 1, aten.convolution_backward: 2}
"""With the place of the weight."""
_library = torch.library.Library("aten", "IMPL")
_generator = torch.Generator()


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def manual_seed(self, seed):
        _generator.manual_seed(seed)

    manual_seed_all = manual_seed


_setup_privateuseone_for_python_backend(NAME, _Backend())
_DEVICE = torch.device(NAME, 0)


def _register_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and not has_kernel(name, "CompositeImplicitAutograd"):
            packet = getattr(aten, packet)
            if has_kernel(name, "CPU") or packet in (*_COPIES, *_CONVOLUTIONS):
                op = getattr(packet, overload or "default")
                kernel = _in_place_of_cpu if packet in _METADATA_ONLY else _on_cpu
                _library.impl(op, partial(kernel, op), "PrivateUse1")
    # Every call has ended when it returns, and Python cannot register this for a backend.
    torch.accelerator.synchronize = lambda device=None: None
    # Printing would convert to float64.
    torch._tensor_str.tensor_totype = torch.Tensor.float
    # A backend in Python has no allocator, which this would ask for.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _device_storage(clone(storage.host)) if storage.device.type == NAME else clone(storage)
    )


def _in_place_of_cpu(op, *args, **kwargs):
    return op.redispatch(_CPU_KERNELS, *args, **kwargs)


def _on_cpu(op, *args, **kwargs):
    given, stays = {}, (kwargs.get("device") or _DEVICE).type == NAME

    def taken(tensor):
        given[id(host := _as_host(tensor))] = tensor
        return host

    def to_contiguous(host):
        own = given.get(id(host))
        if own is None:
            return _as_device(host) if stays else host
        return own if own.shape == host.shape else _pointed_at(own, host)

    hosts = _mapped(taken, args)
    options = {key: "cpu" if key == "device" else _mapped(taken, kwargs[key]) for key in kwargs}
    _check(op, args, given.values())
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with _own_generator() if is_random else nullcontext():
        return _mapped(to_contiguous, op(*hosts, **options))


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, each) for each in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _check(op, args, tensors):
    packet = op.overloadpacket
    # As on CUDA, numbers and indices may come from the CPU.
    indices = set(map(id, args[1])) if packet in _INDEXING else ()
    has_stray = any(each.is_cpu and each.ndim and id(each) not in indices for each in tensors)
    if has_stray and packet not in _COPIES:
        raise RuntimeError(f"{op} got tensors of two devices, {NAME} and cpu.")
    if packet in _CONVOLUTIONS and not args[_CONVOLUTIONS[packet]].is_contiguous():
        raise AssertionError(f"MPS gets {op} wrong with a weight that is not contiguous.")
    if packet is aten.native_batch_norm_backward and args[1].ndim > 3 and args[1].stride(-1) > 1:
        raise AssertionError(f"MPS gets {op} wrong channels-last.")


@contextmanager
def _own_generator():
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _as_host(tensor):
    if tensor.is_cpu:
        return tensor
    place = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *place)


def _as_device(host):
    if host.dtype == torch.float64:
        raise TypeError(f"{NAME} has no float64, like MPS.")
    return _pointed_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _pointed_at(tensor, host):
    place = (host.storage_offset(), host.shape, host.stride())
    storage = _device_storage(host.untyped_storage())
    return _in_place_of_cpu(aten.set_.source_Storage_storage_offset, tensor, storage, *place)


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), _DEVICE, host.nbytes())
    storage.host = host
    return storage


_register_kernels()
