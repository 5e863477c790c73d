"""Tensors and plain data in one safetensors file, with a checksum over both and no pickle."""

import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from cafenet.errors import InputError, as_input_error
from cafenet.files import write_bytes

State = Mapping[str, Any]
"""As a state dict: tensors of any layout, and plain data around them."""

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_BUILDERS: dict[str, Callable[..., Any]] = {
    "dict": lambda *items: dict(items),
    "bytes": bytes.fromhex,
    "dtype": lambda name: getattr(torch, name),
    "device": torch.device,
    "array": lambda tensor, is_scalar: tensor.numpy()[()] if is_scalar else tensor.numpy(),
    "complex": torch.view_as_complex,
    "sparse": lambda indices, values, shape, layout, block: (
        torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        .coalesce()
        .to_sparse(layout=getattr(torch, layout), blocksize=block)
    ),
}


def save_tensors(path: Path, state: State, facts: Any) -> None:
    require_storable(state)
    tensors, trees = _flattened(state)
    plain = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    content = {"facts": facts, "crc32": _crc(plain, trees, facts)}
    content |= {"trees": trees} if trees else {}
    # One metadata key, because safetensors writes several in no fixed order.
    write_bytes(path, safetensors.torch.save(plain, {"cafenet": json.dumps(content)}))


def load_tensors(path: Path, advice: str = "") -> tuple[dict[str, Any], Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing.")
    with as_input_error(f"{path} is damaged, or not CafeNet's.{advice} The cause", Exception):
        with safetensors.safe_open(path, "pt") as file:
            content = json.loads((file.metadata() or {})["cafenet"])
            # Copied, or they would keep the file mapped, and Windows could not replace it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        trees = content.get("trees", {})
        if _crc(tensors, trees, content["facts"]) != content["crc32"]:
            raise ValueError("its checksum does not match")
        decoded = {name: decode(tree, tensors.pop) for name, tree in trees.items()}
    return tensors | decoded, content["facts"]


def read_facts(path: Path) -> Any:
    """From the header alone, and unchecked."""
    with safetensors.safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {})["cafenet"])["facts"]


def unstorable(state: State) -> dict[str, str]:
    """The entries that only a pickle could hold, each with what it has."""
    found = {}
    for name, value in state.items():
        try:
            encode(value, id)
        except TypeError as error:
            found[name] = str(error)
    return found


def require_storable(state: State) -> None:
    for name, kind in unstorable(state).items():
        raise InputError(
            f"The state dict's {name} holds {kind}, which cannot be stored without pickling. "
            "Keep only tensors, numbers, strings, lists and dicts there, or use no run folder."
        )


def checksum(state: State, facts: Any = None) -> int:
    """Entries that cannot be stored count by their name and kind alone."""
    return _crc(*_flattened({**state, **unstorable(state)}), facts)


def encode(value: Any, keep: Callable[[torch.Tensor], Any]) -> Any:
    """As JSON, with `keep(tensor)` for each dense tensor. Raises TypeError for other objects."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if _is_dense(value):
        return {"tensor": keep(value)}
    kind, parts = _parts(value)
    return {kind: [encode(part, keep) for part in parts]}


def decode(tree: Any, fetch: Callable[[Any], torch.Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return fetch(content)
    parts = [decode(part, fetch) for part in content]
    return _CONTAINERS[kind](parts) if kind in _CONTAINERS else _BUILDERS[kind](*parts)


def _is_dense(value: Any) -> bool:
    return _is_ordinary(value) and value.layout == torch.strided and not value.is_complex()


def _is_ordinary(value: Any) -> bool:
    return torch.is_tensor(value) and not (value.is_meta or value.is_quantized or value.is_nested)


def _parts(value: Any) -> tuple[str, Any]:
    """The name of its builder, and that builder's arguments."""
    if isinstance(value, Mapping):
        return "dict", value.items()
    if type(value) in _CONTAINERS.values():
        is_set = isinstance(value, set | frozenset)
        return type(value).__name__, sorted(value, key=repr) if is_set else value
    if isinstance(value, bytes):
        return "bytes", [value.hex()]
    if isinstance(value, torch.dtype | torch.device):
        return type(value).__name__, [_torch_name(value)]
    if isinstance(value, np.ndarray | np.generic):
        with suppress(TypeError, ValueError):
            return "array", [torch.from_numpy(np.array(value)), isinstance(value, np.generic)]
    if _is_ordinary(value) and value.layout == torch.strided:
        return "complex", [torch.view_as_real(value.resolve_conj())]
    if _is_ordinary(value) and not value.is_mkldnn:
        has_blocks = value.layout in (torch.sparse_bsr, torch.sparse_bsc)
        block = value.values().shape[1:3] if has_blocks else None
        coo = value.detach().to_sparse_coo().coalesce()
        return "sparse", [coo.indices(), coo.values(), coo.shape, _torch_name(value.layout), block]
    if torch.is_tensor(value):
        raise TypeError("a quantized, nested or offloaded tensor")
    raise TypeError(f"an object of the class {type(value).__name__}")


def _torch_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _flattened(state: State) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Dense tensors keep their names. Any other entry is a tree that names its tensors."""
    tensors = {name: value for name, value in state.items() if _is_dense(value)}

    def keep(tensor: torch.Tensor) -> str:
        tensors[name := f"#{len(tensors)}"] = tensor
        return name

    return tensors, {name: encode(state[name], keep) for name in sorted(state.keys() - tensors)}


def _crc(tensors: Mapping[str, torch.Tensor], trees: dict[str, Any], facts: Any) -> int:
    crc = zlib.crc32(json.dumps([facts, sorted(tensors), *trees.items()]).encode())
    for name in sorted(tensors):
        flat = tensors[name].detach().cpu().resolve_neg().reshape(-1)
        # `contiguous` would leave a single element its stride, which no view as bytes takes.
        flat = flat if flat.stride() == (1,) else flat.new_empty(flat.shape).copy_(flat)
        crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
    return crc
