import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from cafenet.report import figures
from cafenet.report.page import report_page
from cafenet.report.summary import as_text
from cafenet.runs.folder import WORST, RunFolder
from cafenet.runs.result import read_result
from tests.support import blobs, mlp, read_json, shrink

STORED = Path(__file__).parents[2] / "format_1"


def page_of(*paths):
    return report_page([RunFolder(path) for path in paths]).decode()


def assert_in_order(page, *parts):
    places = [page.index(part) for part in parts]
    assert places == sorted(places)


def test_the_report_is_self_contained_and_starts_with_before_and_after(finished):
    page = (finished / "report.html").read_text()
    accuracy = read_json(finished / "result.json")["searched"]["test_accuracy"]
    assert_in_order(
        page,
        f"{accuracy:.2f}%",
        'class="verdict',
        "What was cut",
        "Candidates by",
        "Training curves",
        "Recipe and",
        "Frozen layers",
    )
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:image"}


def test_the_report_of_max_drop_has_the_curve():
    model = mlp(8, 32, 3)
    model._modules = {f"<i>{key}": layer for key, layer in model._modules.items()}
    shrink(model, blobs(), budget=None, max_drop=60, epochs=0, out="a")
    page = Path("a/report.html").read_text()
    assert_in_order(page, "file size", "What was cut", "Metric against cost")
    assert f"{4 * (9 * 32 + 33 * 3) / 1000:.1f} kB" in page
    assert "<i>" not in page
    assert "&lt;i&gt;0" in page


def test_users_text_stays_text(cli, run_copy):
    text = r"<b>$\frac{$ [/bold] {{ 7 * 7 }}"
    for name in ("run.json", "result.json", "stages.json"):
        path, quoted = run_copy / name, json.dumps(text)
        path.write_text(
            re.sub(
                r'"(features\.0|classifier|vgg11@0\.0625|0)"',
                lambda _, quoted=quoted: quoted,
                path.read_text(),
            )
        )
    assert cli("report", run_copy, "--out", run_copy).status == 0
    page = (run_copy / "report.html").read_text()
    assert "<b>" not in page
    assert page.count(text.replace("<b>", "&lt;b&gt;")) >= 4


def test_runs_of_both_commands_are_compared_also_when_one_is_unfinished(cli, tmp_path):
    folders = (STORED / name for name in ("shrink/finished", "shrink/time-limited", "latency-run"))
    assert cli("report", *folders).status == 0
    comparison = (tmp_path / "comparison.html").read_text().partition("</section>")[0]
    assert_in_order(comparison, "3 runs compared", "not finished", "70.00%", "test accuracy 75.00%")


def test_the_report_names_the_preset():
    folder = Path(shutil.copytree(STORED / "shrink" / "finished", "a"))
    result = read_json(folder / "result.json")
    (folder / "result.json").write_text(json.dumps(result | {"preset": "convnet"}))
    assert "with the convnet preset" in page_of(folder)


@pytest.mark.parametrize(("scores", "charts"), [([1], 0), ([1, WORST], 0), ([1, 2], 1)])
def test_a_single_point_gets_no_chart(scores, charts):
    records = [{"stage": 1, "screening": True, "flops": 9, "score": each} for each in scores]
    assert len(figures.candidates(records, [], "score")) == charts
    assert len(figures.progress(records, "score")) == charts


def test_slow_libraries_load_only_when_they_are_needed(monkeypatch):
    def forbid(library):
        for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
            monkeypatch.setitem(sys.modules, name, None)

    forbid("scipy")
    forbid("matplotlib")
    assert "70.00%" in page_of(STORED / "shrink" / "finished")
    forbid("jinja2")
    for path in Path(figures.__file__).parent.glob("*.py"):
        runpy.run_path(path)
    assert "the noise of the test set" in as_text(read_result(RunFolder(STORED / "latency-run")))
