"""Progress bars on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

_SECONDS_BETWEEN_LINES = 30

Advance = Callable[[int, str], None]
"""Takes how much is done in all, and a status to show."""


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def say(self, message: str) -> None:
        self._console.print(message)

    @contextmanager
    def task(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        started = last_line = time.monotonic()
        latest = ""
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left  {task.fields[status]}", markup=False),
        )
        on_terminal = self._console.is_terminal
        bars = Bars(*columns, console=self._console, transient=True, disable=not on_terminal)
        task = bars.add_task(title, total=total, completed=done, status="")

        def advance(completed: int, status: str) -> None:
            nonlocal last_line, latest
            now, latest, completed = time.monotonic(), status, min(completed, total)
            bars.update(task, completed=completed, status=status)
            if not on_terminal and now - last_line > _SECONDS_BETWEEN_LINES and completed > done:
                last_line = now
                left = timedelta(
                    seconds=round((now - started) / (completed - done) * (total - completed))
                )
                self.say(f"{title}: {completed}/{total}, {left} left  {status}")

        with bars if on_terminal else nullcontext():
            yield advance
        self.say(f"{title}: done in {time.monotonic() - started:.0f} s  {latest}".rstrip())
