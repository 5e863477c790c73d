import math
import re

import pytest

from cafenet.report.page import cut_bars
from cafenet.report.summary import as_html, as_text, comparison_table, cut_table, verdict
from cafenet.runs.result import Comparison, ResultFile

DIMENSIONS = {
    "stem": "width",
    "a.mlp": "width",
    "a.attention": "heads",
    "b.attention": "heads",
    "a": "depth",
    "b": "depth",
}
ERROR_RATE = {"metric": "error", "is_accuracy": False, "higher_is_better": False}


def network(widths, flops, **scores):
    named = dict(zip(DIMENSIONS, widths, strict=True))
    return {"widths": named, "flops": flops, "params": flops, "input_shape": [8], **scores}


def shrunk(score=88.0, latency=1.0, **changes):
    return ResultFile(
        model="mine",
        input={"shape": [8]},
        base=network((32, 64, 40, 40, 1, 1), 1000, val_metric=90.0),
        searched=network((16, 8, 40, 30, 0, 1), 250, val_metric=score),
        dimensions=DIMENSIONS,
        blocks={"a.mlp": "a", "a.attention": "a", "b.attention": "b"},
        metric="accuracy",
        is_accuracy=True,
        budget={},
        budget_used={},
        latency_ms={"base": 2.0, "searched": latency, "uniform": 1.0},
        timed_in="PyTorch",
    ).changed(**changes)


def retrained(searched, uniform, key="test_accuracy", **changes):
    def trained(stem, scores):
        seeds = [{key: score} for score in scores]
        return network((stem, 8, 40, 40, 1, 1), 250, **seeds[0], seeds=seeds)

    return shrunk(
        base=network((32, 64, 40, 40, 1, 1), 1000),
        searched=trained(8, searched),
        uniform=trained(16, uniform),
        has_test_set=True,
        test_examples=10_000,
        **changes,
    )


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (shrunk(), "worse than the original: its accuracy went from 90.00% to 88.00%"),
        (shrunk(91), "better than the original"),
        (shrunk(91, **ERROR_RATE), "worse than the original: its error went from 90 to 91"),
        (shrunk(88, **ERROR_RATE), "better than the original"),
        (shrunk(math.nan), "worse than the original"),
        (shrunk(math.nan, **ERROR_RATE), "worse than the original"),
        (shrunk(), "2.00 times as fast"),
        (shrunk(latency=1.95), "no faster than the original"),
        (shrunk(), "drops 1 of the 2 blocks"),
        (shrunk(), "keeps 38% of the attention heads"),
        (shrunk(max_drop=3, stopped_by="time_limit"), "stopped at the time limit"),
        (shrunk(budget_used={"flops": 0.99, "latency": 1.04}), "104.0% of its limit on latency"),
        (shrunk(training_discarded=True), "Training made the model worse"),
    ],
)
def test_the_verdict_is_in_plain_words(result, words):
    assert words in verdict(result)


def test_a_latency_budget_is_named_only_where_it_would_help():
    assert "latency=" in verdict(shrunk(latency=2.1))
    assert "latency=" not in verdict(shrunk())
    assert "latency=" not in verdict(shrunk(latency=2.1, budget={"latency": 3.0}))


def test_a_collapse_is_said_first_and_only_where_there_is_one():
    assert verdict(shrunk(collapsed=True, training_discarded=True)).startswith(
        "The result has collapsed"
    )
    assert "collapsed" not in verdict(shrunk())


@pytest.mark.parametrize(
    ("result", "words"),
    [
        # 1.96 * sqrt(2 * 0.9 * 0.1 / 10,000) is 0.83 points.
        (retrained([90.2], [89.8]), r"better.* 0\.40 points.*within .* the test set \(±0\.83"),
        (retrained([88.0], [90.0]), r"worse.* 2\.00 points.*beyond the noise.*One seed"),
        # t(4) = 2.776, times sqrt(2 * 4 / 3), is 4.53.
        (retrained([90, 92, 94], [88, 90, 92]), r"within the noise of the 3 seeds \(±4\.53"),
        (retrained([92, 92.1], [90, 90.1]), r"beyond .* the test set.* and of the 2 seeds"),
        (
            retrained([90, 92, 94], [88, 90, 92], "test_metric", **ERROR_RATE),
            r"worse than the uniform network, by 2\. That is within the noise of the 3 seeds",
        ),
        (retrained([math.nan, 90], [88, 89]), r"worse than the uniform network\.$"),
        (retrained([88, 89], [math.nan, 90]), r"better than the uniform network\.$"),
    ],
)
def test_the_verdict_says_when_a_difference_is_noise(result, words):
    assert re.search(words, verdict(result))


def test_the_table_has_the_mean_and_deviation_of_the_seeds():
    table = comparison_table(retrained([90, 92, 94], [math.nan, 90, 92]))
    assert [row[:2] for row in table] == [
        ["", "test accuracy"],
        ["original", "not trained"],
        ["small", "92.00% ± 2.00"],
        ["uniform", "nan% ± nan"],
    ]


def test_a_test_set_judges_in_place_of_the_validation_set():
    result = shrunk()
    result = result.changed(
        base=result.base.changed(test_accuracy=80),
        searched=result.searched.changed(test_accuracy=81),
    )
    assert "worse than the original" in verdict(result)
    assert "better than the original: its test" in verdict(result.changed(has_test_set=True))


def test_widths_inside_a_dropped_block_are_not_shown():
    assert cut_table(shrunk())[1:] == [
        ["stem", "32", "16", "channels"],
        ["b.attention", "100%", "75%", "of the heads"],
        ["a", "kept", "dropped", "block"],
    ]
    bars = [bar for each in cut_bars(shrunk()).values() for bar in each]
    shares = {bar.name: bar.shares["searched"] for bar in bars}
    assert shares == {"stem": 0.5, "b.attention": 0.75, "a": 0, "b": 1}


def test_a_notebook_shows_what_is_printed_and_names_stay_text():
    other = Comparison(**{key: getattr(shrunk(70), key) for key in Comparison.model_fields})
    result = shrunk(metric="<b>", is_accuracy=False, others={"<b>later": other})
    page, text = as_html(result), as_text(result)
    assert "<b>" not in page
    assert all(f"<td>{cell}" in page for cell in text.splitlines()[2].split()[:4])
    assert "70.00%" in page
    assert "70.00%" in text
