"""Progress as a bar in a terminal or a notebook, and as plain lines in a log."""

import html
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.table import Column

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_FRAMES = 0.5
_SECONDS_WORTH_A_LINE = 1

Advance = Callable[[int, str], None]
"""Takes how much is done in all, and a status to show."""


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._is_quiet = quiet

    def say(self, message: str) -> None:
        if not self._console.is_jupyter:
            self._console.print(message)
        elif not self._is_quiet:
            print(message, flush=True)  # rich would put each line into a block of its own.

    @contextmanager
    def task(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        started = time.monotonic()
        reached, latest = done, ""

        def advance(completed: int, status: str) -> None:
            nonlocal reached, latest
            now, reached, latest = time.monotonic(), min(completed, total), status
            if reached > done:
                left = duration((now - started) / (reached - done) * (total - reached))
                show(reached, f"{reached}/{total}, {left} left  {status}".rstrip())

        with self._shown(title, total, done) as show:
            yield advance
        now = time.monotonic()
        # A training pauses for each cut, and a search may end before its last candidate.
        outcome = f"{reached}/{total}" if done < reached < total else "done"
        if total > 1 or now - started >= _SECONDS_WORTH_A_LINE:
            self.say(f"{title}: {outcome} in {duration(now - started)}  {latest}".rstrip())

    @contextmanager
    def _shown(self, title: str, total: int, done: int) -> Iterator[Advance]:
        if self._console.is_jupyter and not self._is_quiet:
            with _notebook_bar(title, total, done) as show:
                yield show
        elif self._console.is_terminal and not self._console.is_dumb_terminal:
            with _terminal_bar(self._console, title, total, done) as show:
                yield show
        else:
            yield _seldom(lambda _, text: self.say(f"{title}: {text}"), _SECONDS_BETWEEN_LINES)


def duration(seconds: float) -> str:
    """75 is "1 min 15 s"."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _seldom(show: Advance, seconds: float) -> Advance:
    last = time.monotonic()

    def throttled(completed: int, text: str) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= seconds:
            last = now
            show(completed, text)

    return throttled


@contextmanager
def _terminal_bar(console: Console, title: str, total: int, done: int) -> Iterator[Advance]:
    """A task of one step has no share to show, so it gets a spinner and a clock."""
    fixed = Column(no_wrap=True)
    name = TextColumn("{task.description}", markup=False, table_column=fixed)
    status = TextColumn("{task.fields[text]}", markup=False, table_column=fixed.copy())
    rest = (BarColumn(24), status) if total > 1 else (SpinnerColumn("line"), TimeElapsedColumn())
    with Bars(name, *rest, console=console, transient=True) as bars:
        task = bars.add_task(title, total=total, completed=done, text="")
        yield lambda completed, text: bars.update(task, completed=completed, text=text)


@contextmanager
def _notebook_bar(title: str, total: int, done: int) -> Iterator[Advance]:
    """Plain HTML, which needs no widgets."""

    def frame(completed: int, text: str) -> dict[str, str]:
        value = f' value="{completed}" max="{total}"' if total > 1 else ""
        page = f"{html.escape(title)} <progress{value}></progress> {html.escape(text)}"
        return {"text/html": page, "text/plain": f"{title}: {text}"}

    handle = import_module("IPython.display").display(frame(done, ""), raw=True, display_id=True)
    try:
        yield _seldom(lambda *now: handle.update(frame(*now), raw=True), _SECONDS_BETWEEN_FRAMES)
    finally:
        handle.update({"text/plain": ""}, raw=True)
