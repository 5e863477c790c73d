"""The clock is made up, so nothing here depends on the machine's speed."""

from types import SimpleNamespace

import pytest
from cafenet.forecast import Forecast, Phase, duration

from cafenet.progress import Progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("cafenet.progress.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_log_gets_an_early_estimate_and_few_plain_lines(clock, capsys):
    progress = Progress()
    progress.expect({"Training": Phase(1, work=1), "Searching": Phase(2, work=3)})
    with progress.task("Training a", 120) as advance:
        for step in range(1, 121):
            clock.now += 1
            advance(step, "[loss]")
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Estimated time: about 14 min in all, 14 min left."
    assert lines[1] == "Training a: 30/120, 1 min 30 s left  [loss]"
    assert lines[5:] == ["Training a: done in 2 min 0 s  [loss]"]


def test_a_slow_first_step_does_not_count_and_a_part_counts_as_its_share():
    forecast = Forecast({"Training": Phase(1, steps=100)})
    forecast.begin("Training stage 3", total=25, done=0, now=0)
    forecast.advance(1, now=50)
    assert forecast.seconds_left() is None
    forecast.advance(5, now=58)
    assert forecast.seconds_left() == pytest.approx(2 * 95)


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
