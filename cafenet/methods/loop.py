"""The one loop: train, choose, narrow and repair, under a budget that falls from stage to stage."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from cafenet.engine.writer import RunWriter
from cafenet.runs import FORMAT
from cafenet.runs.folder import STAGES, RunFolder
from search.stages import Stage
from supernet.layout import Cut
from supernet.network import Supernet

Record = dict[str, Any]
"""What is stored of a stage: its `budget`, the chosen `widths` and their costs, and more."""


class Method(Protocol):
    """What a stage keeps: the paper's search, or pruning."""

    @property
    def spare_bins(self) -> int:
        """Kept beyond the choice, so that a later stage can undo a coarse mistake. With any, all
        blocks and resolutions are kept too."""

    def measure(self, net: Supernet, stage: Stage) -> None:
        """Gather what `select` and `repair` go by."""

    def select(self, net: Supernet, stage: Stage, earlier: Sequence[Record]) -> Record: ...

    def repair(self, wide: Supernet, narrow: Supernet, cut: Cut) -> None: ...


class Plan(Protocol):
    """Which stages there are, and how the network trains between them."""

    def resume(self, net: Supernet, records: Sequence[Record]) -> tuple[Supernet, Iterable[Stage]]:
        """The network to go on with, and the stages that are left."""

    def train(self, net: Supernet, stage: Stage) -> None: ...

    def follow(self, narrow: Supernet, cut: Cut, stage: Stage, record: Record) -> bool:
        """Whether to go on with `narrow`. It may add to the `record`."""


def descend(
    net: Supernet, method: Method, plan: Plan, writer: RunWriter | None
) -> tuple[Supernet, list[Record]]:
    """The last supernet, in which the last choice is pattern 0, and the stages' records.

    A choice that the `writer` has stored is not made again.
    """
    records = writer.read(RunFolder.stages) if writer else []
    net, stages = plan.resume(net, records)
    for stage in stages:
        earlier, stored = records[: stage.number - 1], records[stage.number - 1 : stage.number]
        is_stored = any(each["budget"] == stage.budget for each in stored)
        plan.train(net, stage)
        method.measure(net, stage)
        choice = stored[0] if is_stored else method.select(net, stage, earlier)
        record = {"budget": stage.budget, **choice}
        narrow, cut = narrowed(net, record, method.spare_bins)
        method.repair(net, narrow, cut)
        if plan.follow(narrow, cut, stage, record):
            net = narrow
        if [record] != stored:
            records = [*earlier, record]
            if writer:
                writer.write_json(STAGES, {"format": FORMAT, "stages": records})
    return net, records


def narrowed(net: Supernet, choice: Record, spare_bins: int = 0) -> tuple[Supernet, Cut]:
    # A uniform finalist may be wider than what earlier stages left. It inherits nothing.
    widths = {name: min(choice["widths"][name], most) for name, most in net.widest.items()}
    atoms = net.width.atoms_around(widths, choice.get("pattern", 0), spare_bins)
    return net.narrowed(atoms, {} if spare_bins else widths)


def store(net: Supernet, writer: RunWriter, checkpoint: str) -> None:
    """In the form of a trainer's checkpoint."""
    tensors = {f"model/{key}": each for key, each in net.state_dict().items()}
    writer.save_checkpoint(checkpoint, tensors, 0)


def restored(net: Supernet, writer: RunWriter | None, checkpoint: str) -> Supernet | None:
    """The narrower supernet in that checkpoint, if there is one."""
    if not (tensors := writer and writer.load_checkpoint(checkpoint)[0]):
        return None
    state = {
        key.removeprefix("model/"): each
        for key, each in tensors.items()
        if key.startswith("model/")
    }
    narrow = net.narrowed_as(state["_extra_state"])
    narrow.load_state_dict(state)
    return narrow
