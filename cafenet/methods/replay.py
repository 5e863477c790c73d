"""A log of measurements. Each is taken once, and a resumed search replays them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from cafenet.engine.distributed import Ranks
from cafenet.engine.writer import RunWriter

Record = dict[str, Any]


class ReplayLog:
    """`key` says what a record is about. The ranks take turns at those that are missing."""

    def __init__(
        self,
        writer: RunWriter | None,
        ranks: Ranks,
        file: PurePath,
        key: Callable[[Record], Hashable],
    ) -> None:
        self._writer, self._ranks, self._file, self._key = writer, ranks, file, key
        lines = writer.read(lambda folder: folder.lines(file)) if writer else []
        self.known = {key(line): line for line in lines}

    def records(self, keys: Sequence[Any], measure: Callable[[Any], Record]) -> Iterator[Record]:
        """In the order of `keys`, each as soon as it is known."""
        missing = [key for key in dict.fromkeys(keys) if key not in self.known]
        turns = self._ranks.in_turns(measure, missing)
        for key in keys:
            if key not in self.known:
                turn = next(turns)
                if self._writer:
                    self._writer.append_lines(self._file, turn)
                self.known |= {self._key(record): record for record in turn}
            yield self.known[key]
