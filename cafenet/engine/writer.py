"""Writing a run folder: by one process at a time, and by the first rank only."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path, PurePath
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from filelock import FileLock, Timeout
from torch import nn

from cafenet.engine.distributed import Ranks
from cafenet.errors import InputError, as_input_error, import_extra
from cafenet.files import write_bytes, write_json
from cafenet.runs.card import ModelCard
from cafenet.runs.examples import save_examples
from cafenet.runs.folder import (
    CANDIDATES,
    EXAMPLES,
    LOCK,
    MANIFEST,
    METRICS,
    PROFILE,
    TIMINGS,
    RunFolder,
)
from cafenet.runs.manifest import refuse_other_run
from cafenet.runs.tensor_files import load_tensors, save_tensors
from cafenet.zoo.network_files import load_network, save_network
from supernet.tensors import Inputs

P = ParamSpec("P")
T = TypeVar("T")
Tensors = dict[str, torch.Tensor]


def _on_leader(
    method: Callable[Concatenate["RunWriter", P], T],
) -> Callable[Concatenate["RunWriter", P], T]:
    @wraps(method)
    def shared(self: "RunWriter", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.ranks.from_leader(lambda: method(self, *args, **kwargs))

    return shared


class RunWriter:
    def __init__(self, folder: RunFolder, ranks: Ranks) -> None:
        self.path, self._folder, self.ranks = folder.path, folder, ranks
        self._lock = FileLock(folder.path / LOCK)
        self._tensorboard: Any = None
        self._open_tensorboard: Any = None

    @_on_leader
    def read(self, reader: Callable[[RunFolder], T]) -> T:
        return reader(self._folder)

    @_on_leader
    def has(self, name: str | PurePath) -> bool:
        return (self.path / name).exists()

    @_on_leader
    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    @_on_leader
    def claim(
        self, manifest: dict[str, Any], tensorboard: bool = False, profile: Any = None
    ) -> None:
        """Lock the folder, and record the run. The lock ends with the process, in any case."""
        module = import_extra("torch.utils.tensorboard", "tensorboard") if tensorboard else None
        with as_input_error(f"Cannot write a run to {self.path}", OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise InputError(
                    f"Another process is using {self.path}. Wait for it to end."
                ) from None
        refuse_other_run(self._folder, manifest)
        if not self._folder.result():
            write_json(self.path / MANIFEST, manifest)
        if profile and not (self.path / PROFILE).exists():
            write_json(self.path / PROFILE, profile)
        self._open_tensorboard = module and (
            lambda: module.SummaryWriter(self.path / "tensorboard")
        )
        for log in (*self.path.rglob(CANDIDATES), *self.path.rglob(TIMINGS)):
            # A kill may have cut the last line short, and the next must not be joined to it.
            if not (content := log.read_bytes()).endswith(b"\n"):
                os.truncate(log, content.rfind(b"\n") + 1)

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()
        self._lock.release()

    @_on_leader
    def write_json(self, name: str | PurePath, content: Any) -> None:
        write_json(self.path / name, content)

    @_on_leader
    def write_bytes(self, name: str | PurePath, content: bytes) -> None:
        write_bytes(self.path / name, content)

    @_on_leader
    def save_network(
        self, name: str, network: nn.Module, card: ModelCard, calls: Sequence[Inputs]
    ) -> None:
        save_network(self._folder.network_path(name), network, card, calls)

    @_on_leader
    def save_examples(self, calls: Sequence[Inputs]) -> None:
        """A run keeps its first ones."""
        if not (self.path / EXAMPLES).exists():
            save_examples(self.path / EXAMPLES, calls)

    @_on_leader
    def has_network(self, name: str) -> bool:
        return self._folder.network_path(name).exists()

    def load_network(self, name: str, original: nn.Module | None) -> tuple[nn.Module, ModelCard]:
        """The other ranks get the file's bytes, since a user's class may not be picklable."""
        path = self._folder.network_path(name)
        if self.ranks.size == 1:
            return load_network(path, original)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            (copied := Path(scratch, path.name)).write_bytes(
                self.ranks.from_leader(path.read_bytes)
            )
            return load_network(copied, original)

    @_on_leader
    def has_checkpoint(self, name: str) -> bool:
        return self._folder.checkpoint_path(name).exists()

    @_on_leader
    def remove_checkpoint(self, name: str) -> None:
        self._folder.checkpoint_path(name).unlink(missing_ok=True)

    @_on_leader
    def load_checkpoint(self, name: str) -> tuple[Tensors, int]:
        """And the epochs that it holds, which are 0 where there is none."""
        path = self._folder.checkpoint_path(name)
        if not path.exists():
            return {}, 0
        tensors, facts = load_tensors(path, " Delete it to train this phase again.")
        return tensors, facts["epochs"]

    @_on_leader
    def save_checkpoint(self, name: str, tensors: Tensors, epochs: int) -> None:
        save_tensors(self._folder.checkpoint_path(name), tensors, {"epochs": epochs})

    @_on_leader
    def log_epoch(self, name: str, epoch: int, metrics: dict[str, float]) -> None:
        # An epoch that was logged, but killed before its checkpoint, is replaced.
        lines = self._folder.lines(METRICS)
        kept = [line for line in lines if line["phase"] != name or line["epoch"] < epoch]
        kept.append({"phase": name, "epoch": epoch, **metrics})
        write_bytes(self.path / METRICS, b"".join(map(_encoded, kept)))
        if self._open_tensorboard:
            self._tensorboard = self._tensorboard or self._open_tensorboard()
            for key, value in metrics.items():
                self._tensorboard.add_scalar(f"{name}/{key}", value, epoch)
            self._tensorboard.flush()

    @_on_leader
    def append_lines(self, name: PurePath, records: list[dict[str, Any]]) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.path / name).open("ab") as log:
            log.write(b"".join(map(_encoded, records)))


def _encoded(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
