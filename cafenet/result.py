"""What `shrink`, `run` and `retrain` return."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from cafenet.errors import InputError
from cafenet.exporting.export import Export, Exportable, export_network
from cafenet.files import user_path
from cafenet.report.summary import as_html, as_text
from cafenet.runs.result import Comparison, ResultFile


@dataclass
class _Networks:
    """Loads each on first use. It is apart from `Result`, so that no cycle keeps weights alive."""

    load: Callable[[str], Exportable]
    loaded: dict[str, Exportable] = field(default_factory=dict)

    def get(self, name: str) -> Exportable:
        if name not in self.loaded:
            self.loaded[name] = self.load(name)
        return self.loaded[name]


@dataclass(frozen=True)
class Measured:
    metric: float | None
    """On `val` for `shrink`, and on the test set for `run`. None where it was never trained."""
    flops: int
    """Multiply-adds for one example."""
    params: int
    latency_ms: float
    widths: dict[str, int] = field(repr=False)
    input_shape: tuple[int, ...] = field(repr=False)
    """Of one example. It is smaller than the original's where the resolution was cut."""
    _network: Callable[[], Exportable] = field(repr=False, compare=False)

    @property
    def model(self) -> nn.Module:
        return self._network().network

    def export(self, path: str | os.PathLike[str], **options: Any) -> Export:
        """As `Result.export`, for this network."""
        return export_network(self._network(), user_path(path), **options)


class Result(dict[str, Any]):
    """The `original`, `small` and `uniform` networks, and as a dict the contents of `result.json`.

    `load` gives the network of a role ("base", "searched" or "uniform") or of a name in `others`.
    It is called once for each, when that is first needed.
    """

    def __init__(self, record: ResultFile, load: Callable[[str], Exportable]) -> None:
        super().__init__(copy.deepcopy(record.contents()))
        self._record, self._networks = record, _Networks(load)
        self.original = self._measured(record, "base", "base")
        self.sizes = [
            self._measured(each, "searched", "searched" if each is record else each.name)
            for each in record.sizes
        ]
        """From the largest down to `small`."""
        self.small = self.sizes[-1]
        self.uniform = self._measured(record, "uniform", "uniform") if record.uniform else None
        self.curve = [point.model_dump() for point in record.curve]
        self.stopped_by: str = record.stopped_by

    @property
    def model(self) -> nn.Module:
        """Of the user's own class, smaller and trained, in eval mode."""
        return self.small.model

    def export(
        self, path: str | os.PathLike[str], *, network: str = "searched", example: Any = None
    ) -> Export:
        """Write the small model to a file, and check that file against PyTorch.

        Args:
            path: Its ending chooses the format: .onnx, .pt2 or .safetensors.
            network: "searched" for the small model, "uniform" for the baseline, a size such as
                "25%", or the name of a network that was retrained later.
            example: Inputs to trace in place of those of the training: a tensor, a tuple of
                arguments or a dict of keyword arguments.
        """
        network = "searched" if network in (self._record.name, self._record.size) else network
        known = ["searched", *(["uniform"] if self.uniform else []), *self._record.others]
        if network not in known:
            way_out = ' A "uniform" one needs baseline=True.' if network == "uniform" else ""
            raise InputError(
                f"The result has no network {network!r}. It has {', '.join(map(repr, known))}."
                + way_out
            )
        return export_network(self._networks.get(network), user_path(path), example)

    def __repr__(self) -> str:
        return as_text(self._record)

    def _repr_html_(self) -> str:
        return as_html(self._record)

    def _measured(self, record: Comparison, role: str, name: str) -> Measured:
        own = record.networks[role]
        return Measured(
            getattr(own, record.judged_by) if own.val_metric is None else own.val_metric,
            own.flops,
            own.params,
            record.latency_ms[role],
            dict(own.widths),
            tuple(own.input_shape),
            partial(self._networks.get, name),
        )
