"""Where a training runs: on which hardware, among which ranks, and who sees its progress."""

from dataclasses import dataclass, field

from cafenet.engine.distributed import Ranks, is_leader
from cafenet.engine.hardware import Hardware
from cafenet.progress import Progress


@dataclass(frozen=True)
class Runtime:
    """By default, one silent process on its own."""

    hardware: Hardware
    ranks: Ranks = field(default_factory=Ranks)
    progress: Progress = field(default_factory=lambda: Progress(quiet=True))

    @classmethod
    def start(cls, device: str, precision: str, quiet: bool) -> "Runtime":
        hardware = Hardware.choose(device, precision)
        return cls(hardware, Ranks.joined(hardware.device), Progress(quiet or not is_leader()))
