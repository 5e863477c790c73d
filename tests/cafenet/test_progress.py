"""The clock is made up, so nothing here depends on the machine's speed."""

from types import SimpleNamespace

import pytest

from cafenet.progress import Progress, duration


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("cafenet.progress.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_log_gets_the_time_left_and_few_plain_lines(clock, capsys):
    progress = Progress()
    with progress.task("Training a", 120) as advance:
        for step in range(1, 121):
            clock.now += 1
            advance(step, "[loss]")
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Training a: 30/120, 1 min 30 s left  [loss]"
    assert lines[4:] == ["Training a: done in 2 min 0 s  [loss]"]


def test_a_notebook_gets_a_bar_in_which_titles_stay_text(clock, monkeypatch):
    frames = []

    def display(frame, **_):
        frames.append(frame.get("text/html"))
        return SimpleNamespace(update=display)

    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr(
        "cafenet.progress.import_module", lambda _: SimpleNamespace(display=display)
    )
    with Progress().task("<b>", 10) as advance:
        clock.now += 4
        advance(4, "")
    assert frames[1] == '&lt;b&gt; <progress value="4" max="10"></progress> 4/10, 6 s left'


def test_durations():
    assert [duration(each) for each in (9.6, 75, 3725)] == ["10 s", "1 min 15 s", "1 h 2 min"]
