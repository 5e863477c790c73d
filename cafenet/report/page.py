"""Gather what run folders hold into one page that needs no other file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from cafenet.engine.writer import RunWriter
from cafenet.recipes.reading import Flat, flatten
from cafenet.report import figures, summary
from cafenet.report.designs import cells_summary, scaling_summary
from cafenet.report.summary import Table
from cafenet.runs.folder import CANDIDATES, CELLS, METRICS, REPORT, SCALING, RunFolder, search_home
from cafenet.runs.result import Comparison, ResultFile, read_result
from cafenet.zoo.cells import Cells, read_cells
from cafenet.zoo.names import parse_name
from flops.budget import format_costs, format_count

_DIMENSIONS = {
    "resolution": "Height of the images, in pixels",
    "depth": "Blocks",
    "heads": "Attention heads",
    "width": "Channels",
}
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "budget": ("budget", format_costs),
    "bin_size": ("bin size", "{:.3g}".format),
    "flops": ("FLOPs", format_count),
    "params": ("parameters", format_count),
    "score": ("score", "{:.4g}".format),
}


@dataclass
class Section:
    """What the page shows of one run. A table without rows and an empty chart are left out."""

    name: str
    manifest: dict[str, Any]
    recipe: Flat
    result: ResultFile | None
    status: str = "This run is not finished."
    """In place of a result's verdict."""
    tables: dict[str, Table] = field(default_factory=dict)
    charts: dict[str, figures.Charts] = field(default_factory=dict)


@dataclass(frozen=True)
class Bar:
    name: str
    shares: dict[str, float]
    """By role, of the widest network's width."""
    text: str


def draw_report(writer: RunWriter) -> None:
    writer.write_bytes(REPORT, writer.read(lambda folder: report_page([folder])))


def report_page(folders: Sequence[RunFolder]) -> bytes:
    import jinja2  # A call without a folder draws no report.

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["costs"] = format_costs
    environment.globals |= {"summary": summary, "cut_bars": cut_bars, "zip": zip}
    runs = [_section(folder) for folder in folders]
    keys = dict.fromkeys(key for run in runs for key in run.recipe)
    # A key that only one command has is no difference between two runs.
    differing = [
        key for key in keys if len({str(run.recipe[key]) for run in runs if key in run.recipe}) > 1
    ]
    page = environment.get_template("report.html").render(runs=runs, differing=differing)
    return page.encode(errors="replace")


def cut_bars(result: Comparison) -> dict[str, list[Bar]]:
    """By dimension. The page draws them as HTML, so that they fit a phone and stay text."""
    bars: dict[str, list[Bar]] = {title: [] for title in _DIMENSIONS.values()}
    for name in summary.variables_left(result):
        widths = {role: network.widths[name] for role, network in result.networks.items()}
        shares = {role: width / max(1, *widths.values()) for role, width in widths.items()}
        text = summary.format_width(result, result.searched, name)
        if (dimension := result.dimensions[name]) in ("width", "resolution"):
            text += f" of {widths['base']}"
        bars[_DIMENSIONS[dimension]].append(Bar(name, shares, text))
    return {title: each for title, each in bars.items() if each}


def _section(folder: RunFolder) -> Section:
    manifest = folder.manifest()
    recipe = flatten(manifest["recipe"])
    section = Section(folder.path.resolve().name, manifest, recipe, read_result(folder))
    if manifest["identity"]["command"] in ("run", "shrink"):
        _add_search(section, folder)
    else:
        _add_design(section, folder)
    return section


def _add_search(section: Section, folder: RunFolder) -> None:
    """How the widths were found and trained, as far as the folder has records of that."""
    charts, result, stages = section.charts, section.result, folder.stages()
    scored, score = folder.lines(CANDIDATES), _score_name(section.recipe)
    charts["Metric against cost"] = figures.curve(result) if result else {}
    charts["Candidates by FLOPs and score"] = figures.candidates(scored, stages, score)
    if stages and "slopes" in stages[-1]:
        section.tables |= _law_tables(stages[-1], score, result)
    else:
        charts["Progress of the search"] = figures.progress(scored, score)
    found: dict[str, figures.Record] = {}
    for name, search in folder.searches().items():
        networks, score = search["networks"], _score_name(flatten(search["identity"]))
        found |= networks
        if search["identity"]["front"]:
            charts[f"Score against cost: {name}"] = figures.front(networks, score)
        else:
            lines, winners = folder.lines(search_home(name) / CANDIDATES), list(networks.values())
            charts[f"Candidates of {name}"] = figures.candidates(lines, winners, score)
    if (zoo := parse_name(section.recipe.get("model") or "")) and zoo.stack:
        charts["The cells"] = figures.cells(Cells.from_code(zoo.stack.cells))
    charts["Training curves"] = figures.training(folder.lines(METRICS), result)
    won = {str(number): each for number, each in enumerate(stages, start=1) if "score" in each}
    section.tables["Each stage's winner"] = _winners_table("stage", won)
    section.tables["Further searches on the first supernet"] = _winners_table("network", found)


def _add_design(section: Section, folder: RunFolder) -> None:
    trials = folder.lines(CANDIDATES)
    if (folder.path / SCALING).exists():
        section.status, section.tables = scaling_summary(folder.document(SCALING))
    if (folder.path / CELLS).exists():
        cells = read_cells(folder.path / CELLS)
        section.status = cells_summary(cells, trials)
        section.charts["The cells"] = figures.cells(cells)
    section.charts["Trained candidates"] = figures.trials(trials)


def _winners_table(title: str, winners: dict[str, figures.Record]) -> Table:
    columns = {
        key: column
        for key, column in _COLUMNS.items()
        if all(each.get(key) is not None for each in winners.values())
    }
    rows = [
        [name, *(formatted(each[key]) for key, (_, formatted) in columns.items())]
        for name, each in winners.items()
    ]
    return [[title, *(header for header, _ in columns.values())], *rows]


def _law_tables(stage: figures.Record, score: str, result: ResultFile | None) -> dict[str, Table]:
    slopes = [[name, f"{slope:.3g}"] for name, slope in stage["slopes"].items()]
    gains = [["predicted by the law", score, f"{stage['predicted_gain']:+.3g}"]]
    if result and result.uniform and result.searched.widths == stage["widths"]:
        key = result.judged_by
        gain = fmean(result.searched.scores(key)) - fmean(result.uniform.scores(key))
        gains.append(["measured after retraining", key.replace("_", " "), f"{gain:+.3g}"])
    return {
        "What a doubling gains, by the last stage's law": [["group", score], *slopes],
        "The winner's difference from uniform widths": [["", "in", "difference"], *gains],
    }


def _score_name(settings: Flat) -> str:
    is_loss = settings.get("search.metric") == "loss"
    return "minus validation loss" if is_loss else "validation score"
