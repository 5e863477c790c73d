"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009) in their official binary and Python layouts."""

import codecs
import pickle
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from cafenet.errors import InputError, as_input_error
from cafenet.files import read_text
from cafenet.tasks.images.sources import Source, array_source

_PIXELS = 3 * 32 * 32
_TIMEOUT_SECONDS = 10
_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()


@dataclass(frozen=True)
class _Layout:
    folder: str
    train: tuple[str, ...]
    test: str
    names: str
    classes: int


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_LAYOUTS = (
    _Layout(
        "cifar-10-batches-bin",
        tuple(f"{name}.bin" for name in _BATCHES),
        "test_batch.bin",
        "batches.meta.txt",
        10,
    ),
    _Layout("cifar-10-batches-py", _BATCHES, "test_batch", "batches.meta", 10),
    _Layout("cifar-100-binary", ("train.bin",), "test.bin", "fine_label_names.txt", 100),
    _Layout("cifar-100-python", ("train",), "test", "meta", 100),
)


def download_cifar(name: str) -> Path:
    """The folder of `cifar10` or `cifar100` in torch's cache, fetched if it is not there."""
    from torchvision import datasets

    dataset = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    root, timeout = Path(torch.hub.get_dir()).parent / "datasets", socket.getdefaulttimeout()
    # torchvision's download has no timeout of its own, and would hang behind a firewall.
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        root.mkdir(parents=True, exist_ok=True)
        # The ranks of one machine all come here at once.
        with FileLock(root / ".lock"):
            dataset(root, train=False, download=True)
    except Exception as error:
        raise InputError(
            f"Cannot download {name} ({error}). Get {dataset.url} some other way, unpack it, "
            "and give its folder: --data PATH."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    return root / dataset.base_folder


def read_cifar(path: Path) -> tuple[Source, Source, list[str]] | None:
    """None unless `path` is a CIFAR folder or the parent of one."""
    found = [
        (folder, layout)
        for layout in _LAYOUTS
        for folder in (path, path / layout.folder)
        if any((folder / name).is_file() for name in (*layout.train, layout.test))
    ]
    if not found:
        return None
    if len({layout.classes for _, layout in found}) > 1:
        raise InputError(f"{path} holds both CIFAR-10 and CIFAR-100. Give the folder of one.")
    folder, layout = found[0]
    train = [_read_batch(folder / name, layout) for name in layout.train]
    test = _read_batch(folder / layout.test, layout)
    counts = [len(labels) for _, labels in train]
    if min(counts) < max(counts):
        name = layout.train[counts.index(min(counts))]
        raise InputError(
            f"{folder / name} is truncated: it has {min(counts)} of {max(counts)} images."
        )
    pixels, labels = (np.concatenate(parts) for parts in zip(*train, strict=True))
    return array_source(pixels, labels), array_source(*test), _class_names(folder, layout)


def _read_batch(path: Path, layout: _Layout) -> tuple[np.ndarray, np.ndarray]:
    if not path.is_file():
        raise InputError(f"The CIFAR file {path} is missing.")
    with as_input_error(f"The CIFAR file {path} is truncated or damaged", Exception):
        if path.suffix == ".bin":
            # CIFAR-100 puts a coarse label before the fine one.
            label_bytes = 1 if layout.classes == 10 else 2
            records = np.fromfile(path, np.uint8).reshape(-1, label_bytes + _PIXELS)
            pixels, labels = records[:, label_bytes:], records[:, label_bytes - 1]
        else:
            batch = _unpickle(path)
            pixels = np.asarray(batch["data"], np.uint8)
            labels = np.array(batch["labels" if layout.classes == 10 else "fine_labels"])
        if not len(labels) or labels.max() >= layout.classes:
            raise ValueError("it is empty, or has labels that are out of range")
        return pixels.reshape(len(labels), 3, 32, 32), labels


def _class_names(folder: Path, layout: _Layout) -> list[str]:
    if layout.classes == 10:
        return _CIFAR10_CLASSES
    path = folder / layout.names
    with as_input_error(f"Cannot read the class names in {path}", Exception):
        names = read_text(path).split() if path.suffix else _unpickle(path)["fine_label_names"]
    return [_text(name) for name in names]


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


class _ArrayUnpickler(pickle.Unpickler):
    """The Python layout is pickled. This builds arrays and nothing that could run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return codecs.encode
        builders = ("_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype")
        if module.split(".")[0] == "numpy" and name in builders:
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, which is not data")


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _ArrayUnpickler(file, encoding="latin1").load()
    return {_text(key): value for key, value in content.items()}
