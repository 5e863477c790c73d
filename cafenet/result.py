"""What `shrink`, `run` and `retrain` return."""

import copy
import html
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from cafenet.errors import InputError
from cafenet.exporting.export import Export, Exportable, export_network
from cafenet.exporting.int8 import Int8Data, check_quantize, export_int8
from cafenet.files import user_path
from cafenet.report.summary import as_html, as_text, files_table
from cafenet.runs.folder import network_name
from cafenet.runs.result import Comparison, ResultFile
from cafenet.tasks.data_file import UserData


@dataclass
class _Networks:
    """Loads each on first use. It is apart from `Result`, so that no cycle keeps weights alive."""

    load: Callable[[str], Exportable]
    has_trained_original: bool
    int8_data: Int8Data | None
    loaded: dict[str, Exportable] = field(default_factory=dict)
    int8_tables: dict[str, str] = field(default_factory=dict)

    def get(self, name: str) -> Exportable:
        if name not in self.loaded:
            self.loaded[name] = self.load(name)
        return self.loaded[name]

    def export(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        example: Any = None,
        quantize: str | None = None,
        data: Any = None,
        **functions: Any,
    ) -> Export:
        path, own = user_path(path), self.int8_data
        given = (own.measuring if own else UserData()).with_functions(functions)
        check_quantize(quantize, [path], data is not None or bool(functions))
        if not quantize:
            return export_network(self.get(name), path, example)
        if own and data is None:
            own = replace(own, measuring=given)
        else:
            own = Int8Data.given(data, given, self.get(name))
        original = self.get("base") if self.has_trained_original else None
        export = export_int8(self.get(name), original, own, path, example)
        self.int8_tables[name] = f"{path}:\n\n{files_table(export.rows, export.timed_in)}"
        return export

    def __getstate__(self) -> dict[str, Any]:
        """The user's loader and functions may not be picklable, and are no part of a result."""
        return vars(self) | {"int8_data": None}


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
    _networks: _Networks = field(repr=False, compare=False)
    _name: str = field(repr=False, compare=False)

    @property
    def model(self) -> nn.Module:
        return self._networks.get(self._name).handed_out()

    def export(self, path: str | os.PathLike[str], **options: Any) -> Export:
        """As `Result.export`, for this network."""
        return self._networks.export(self._name, path, **options)


class Result(dict[str, Any]):
    """The `original`, `small` and `uniform` networks, and as a dict the contents of `result.json`.

    `load` gives the network of a role ("base", "searched" or "uniform") or of a name in `others`.
    It is called once for each, when that is first needed. `small` and `uniform` are those of the
    comparison that it is `about`, by default the first.
    """

    def __init__(
        self,
        record: ResultFile,
        load: Callable[[str], Exportable],
        int8_data: Int8Data | None = None,
        about: str | None = None,
    ) -> None:
        super().__init__(copy.deepcopy(record.contents()))
        self._record = record
        self._networks = _Networks(load, record.base.val_metric is not None, int8_data)
        self._about = about if about in record.others else None
        sizes = [record.others[self._about]] if self._about else record.sizes
        self.original = self._measured(sizes[-1], "base")
        self.sizes = [self._measured(each, "searched") for each in sizes]
        """From the largest down to `small`."""
        self.small = self.sizes[-1]
        self.uniform = self._measured(sizes[-1], "uniform") if sizes[-1].uniform else None
        self.curve = [point.model_dump() for point in record.curve]
        self.stopped_by: str = record.stopped_by

    @property
    def model(self) -> nn.Module:
        """Of the user's own class, smaller and trained, in eval mode."""
        return self.small.model

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        network: str = "searched",
        example: Any = None,
        quantize: str | None = None,
        data: Any = None,
        **functions: Any,
    ) -> Export:
        """Write the small model to a file, and check that file against PyTorch.

        Args:
            path: Its ending chooses the format: .onnx, .pt2 or .safetensors.
            network: "searched" for the small model, "uniform" for the baseline, a size such as
                "25%", or the name of a network that was retrained later.
            example: Inputs to trace in place of those of the training: a tensor, a tuple of
                arguments or a dict of keyword arguments.
            quantize: "int8" for an ONNX file that is calibrated on `train`. It is measured on `val`
                beside the original, in a table that the export and this result then print.
            data: With `quantize`, a pair in place of (train, val). A pickled result needs it.
            functions: With `quantize`: `loss`, `metric`, `batch_loss` or `evaluate`, likewise.
        """
        if network in ("searched", "uniform"):
            network = network_name(network, self._about)
        network = "searched" if network in (self._record.name, self._record.size) else network
        known = self._record.network_names
        if network not in known:
            way_out = ' A "uniform" one needs baseline=True.' if network == "uniform" else ""
            raise InputError(
                f"The result has no network {network!r}. It has {', '.join(map(repr, known))}."
                + way_out
            )
        return self._networks.export(
            network, path, example=example, quantize=quantize, data=data, **functions
        )

    def __repr__(self) -> str:
        return "\n\n".join([as_text(self._record), *self._networks.int8_tables.values()])

    def _repr_html_(self) -> str:
        tables = self._networks.int8_tables.values()
        return as_html(self._record) + "".join(f"<pre>{html.escape(each)}</pre>" for each in tables)

    def _measured(self, record: Comparison, role: str) -> Measured:
        own = record.networks[role]
        name = network_name(role, None if record is self._record else record.name)
        return Measured(
            getattr(own, record.judged_by) if own.val_metric is None else own.val_metric,
            own.flops,
            own.params,
            record.latency_ms[role],
            dict(own.widths),
            tuple(own.input_shape),
            self._networks,
            name,
        )
