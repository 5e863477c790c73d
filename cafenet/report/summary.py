"""A result as tables and a verdict, which print, a notebook and the report all show."""

import html
import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

from cafenet.runs.result import MUTE, Comparison, Measurement, ResultFile, ScoreKey
from flops.budget import format_costs, format_count

Table = list[list[str]]
"""Its first row is the header."""

_QUANTILE = 0.975  # Of a two-sided 95% interval.
_LEAST_SPEED_UP = 1.05  # Timings of one network differ by about this much.
_UNITS = {"width": "channels", "heads": "of the heads", "depth": "block", "resolution": "pixels"}
_STOPS = {
    "budget": "It stopped at the budget.",
    "max_drop": "It stopped at max_drop: the next cut lost more than that.",
    "time_limit": "It stopped at the time limit.",
    "narrowest": "It stopped because nothing more can be cut.",
}
_FRUITLESS = {"max_drop": "stayed within max_drop", "time_limit": "was found within the time limit"}


class FileRow(NamedTuple):
    """An ONNX file, as it was measured."""

    name: str
    metric: float | None
    """On `val`. None where the user's function cannot take a file."""
    metric_name: str
    is_accuracy: bool
    latency_ms: float
    file_bytes: int


def files_table(rows: Sequence[FileRow], timed_in: str) -> str:
    table = [["", rows[0].metric_name, "latency", "file size"]]
    for name, metric, _, is_accuracy, latency, size in rows:
        score = (
            "unknown" if metric is None else f"{metric:.2f}%" if is_accuracy else f"{metric:.4g}"
        )
        table.append([name, score, format_costs({"latency": latency}), _format_bytes(size)])
    return f"{_aligned(table)}\n\nThese files were timed in {timed_in}."


def comparison_table(result: Comparison) -> Table:
    """A row for each network."""
    networks = result.networks
    columns = {"": [label(result, role) for role in networks]}
    for key, title in _score_titles(result).items():
        columns[title] = [_format_scores(result, key, each) for each in networks.values()]
    if result.is_token_loss and all(each.scores(result.judged_by) for each in networks.values()):
        means = (fmean(each.scores(result.judged_by)) for each in networks.values())
        columns["perplexity"] = [f"{math.exp(min(abs(each), 700)):.4g}" for each in means]
    columns["FLOPs"] = [format_count(each.flops) for each in networks.values()]
    columns["parameters"] = [format_count(each.params) for each in networks.values()]
    columns["latency"] = [format_costs({"latency": result.latency_ms[role]}) for role in networks]
    if result.file_bytes:
        columns["file size"] = [_format_bytes(result.file_bytes[role]) for role in networks]
    if result.searched.input_shape != result.base.input_shape:
        columns["input"] = [_format_shape(each.input_shape) for each in networks.values()]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def sizes_table(result: ResultFile) -> Table:
    """As the comparison, with rows for each size of a descent."""
    if not result.sizes[1:]:
        return comparison_table(result)
    # Where only the smaller ones want another input, the larger ones have no such column.
    header, original, *_ = comparison_table(result)
    rows = []
    for size in result.sizes:
        for role, *cells in comparison_table(size)[2:]:
            name = f"{size.size}, uniform" if role == "uniform" else str(size.size)
            rows.append([name, *cells, *original[1 + len(cells) :]])
    return [header, original, *rows]


def curve_table(result: Comparison) -> Table:
    """It has no rows where only the two ends were measured, which the comparison shows."""
    rows = [
        [
            format_count(point.flops),
            f"{point.flops / max(1, result.base.flops):.0%}",
            _format_score(result, "val_metric", point.metric),
        ]
        for point in result.curve
    ]
    return [["FLOPs", "share", result.metric], *(rows if len(rows) > 2 else [])]


def cut_table(result: Comparison) -> Table:
    """A row for each variable that a network has changed."""
    rows = []
    for name in variables_left(result):
        cells = [format_width(result, each, name) for each in result.networks.values()]
        if len(set(cells)) > 1:
            rows.append([name, *cells, _UNITS[result.dimensions[name]]])
    return [["layer", *(label(result, role) for role in result.networks), ""], *rows]


def generations_table(result: Comparison) -> Table:
    rows = [[each.prompt, each.original, each.small] for each in result.generations]
    return [["prompt", "original", "small"], *rows]


def variables_left(result: Comparison) -> list[str]:
    """All but the widths inside the blocks that the small network dropped."""
    return [name for name in result.base.widths if not _is_dropped(result, result.searched, name)]


def verdict(result: Comparison) -> str:
    if result.searched.widths == result.base.widths and result.stopped_by in _FRUITLESS:
        return f"No smaller model {_FRUITLESS[result.stopped_by]}, so the result is the original."
    small, share = label(result, "searched"), result.searched.flops / max(1, result.base.flops)
    sentences = [
        *_failures(result),
        f"The {small} model has {share:.0%} of the FLOPs.",
        *_against_original(result),
        _speed(result),
        *_other_cuts(result),
        *([] if result.max_drop is None else [_STOPS[result.stopped_by]]),
        *_limits(result),
        *_against_uniform(result),
    ]
    return " ".join(sentences)


def _failures(result: Comparison) -> list[str]:
    sentences = []
    if result.is_mute:
        sentences.append(MUTE)
    elif result.collapsed:
        sentences.append(
            "The result has collapsed: on the training data, it does no better than a model that "
            "has learnt nothing. Give it a larger budget or more training."
        )
    if result.training_discarded:
        sentences.append("Training made the model worse, so it has the weights from before that.")
    return sentences


def _against_original(result: Comparison) -> list[str]:
    key = result.judged_by
    if not result.base.scores(key):
        return []
    before, after = (fmean(each.scores(key)) for each in (result.base, result.searched))
    name, shown = _score_titles(result)[key], _format_score(result, key, after)
    if result.is_agreement:
        return [f"Its {name} with the original is {shown}."]
    if (first := _format_score(result, key, before)) == shown:
        return [f"Its {name} is the original's, {shown}."]
    relation = "better" if _is_better(result, after, before) else "worse"
    return [f"It is {relation} than the original: its {name} went from {first} to {shown}."]


def _speed(result: Comparison) -> str:
    before, after = result.latency_ms["base"], result.latency_ms["searched"]
    if before >= _LEAST_SPEED_UP * after:
        return f"It is {before / after:.2f} times as fast, in {result.timed_in}."
    share = f"{after / before:.0%} of its time"
    sentence = f"It is no faster than the original: it takes {share}, in {result.timed_in}."
    if "latency" in result.budget or result.searched.flops >= result.base.flops:
        return sentence
    return f"{sentence} Fewer FLOPs save no time here, so give a latency budget: latency=70%."


def _other_cuts(result: Comparison) -> list[str]:
    """What changed besides channels."""
    base, small, sentences = result.base, result.searched, []
    blocks, heads = (
        [name for name, dimension in result.dimensions.items() if dimension == wanted]
        for wanted in ("depth", "heads")
    )
    if dropped := sum(not small.widths[name] for name in blocks):
        sentences.append(f"It drops {dropped} of the {len(blocks)} blocks that can go.")
    kept = sum(small.widths[name] for name in heads if not _is_dropped(result, small, name))
    if kept < (total := sum(base.widths[name] for name in heads)):
        sentences.append(f"It keeps {kept / total:.0%} of the attention heads.")
    if small.input_shape != base.input_shape:
        before, after = (_format_shape(each.input_shape[1:]) for each in (base, small))
        sentences.append(f"Give it images of {after} pixels, in place of {before}.")
    return sentences


def _limits(result: Comparison) -> list[str]:
    sentences = [
        f"It takes {share:.1%} of its limit on {name}."
        for name, share in result.budget_used.items()
        if share > 1
    ]
    if result.predicted_for and "latency" in result.budget:
        sentences.append(
            f"The limit of {result.budget['latency']:.4g} ms is for another machine "
            f"({result.predicted_for}), where {result.budget_used['latency']:.1%} of it is "
            "predicted. The times in the table are this machine's."
        )
    return sentences


def _against_uniform(result: Comparison) -> list[str]:
    if not result.uniform:
        return []
    if result.searched.widths == result.uniform.widths:
        return ["Its widths are the uniform ones."]
    ours, theirs = (each.scores(result.judged_by) for each in (result.searched, result.uniform))
    if (gap := abs(fmean(ours) - fmean(theirs))) == 0:
        return ["It is level with the uniform network."]
    relation = "better" if _is_better(result, fmean(ours), fmean(theirs)) else "worse"
    if not math.isfinite(gap):
        return [f"It is {relation} than the uniform network."]
    sentences = [f"It is {relation} than the uniform network, by {_format_gap(result, gap)}."]

    noises = {}
    if result.is_accuracy and result.test_examples:
        data = "the validation set" if result.judged_by == "val_metric" else "the test set"
        noises[data] = _sampling_noise(ours, theirs, result.test_examples)
    if len(ours) > 1:
        noises[f"the {len(ours)} seeds"] = _seed_noise(ours, theirs)
    if noises:
        within = {source: noise for source, noise in noises.items() if gap <= noise}
        sources = " and of ".join(
            f"{source} (±{_format_gap(result, noise)})"
            for source, noise in (within or noises).items()
        )
        sentences.append(f"That is {'within' if within else 'beyond'} the noise of {sources}.")
    if len(ours) == 1:
        way_out = "; retrain.seeds does" if result.searched.seeds else ""
        sentences.append(f"One seed does not show the noise of training{way_out}.")
    return sentences


def _is_better(result: Comparison, score: float, other: float) -> bool:
    """NaN is worse than any number."""
    if math.isnan(other):
        return not math.isnan(score)
    return score > other if result.higher_is_better else score < other


def _sampling_noise(first: list[float], second: list[float], examples: int) -> float:
    """Half of the Agresti-Caffo interval of two proportions. Shared errors make it cautious."""
    shares = [(fmean(each) / 100 * examples + 1) / (examples + 2) for each in (first, second)]
    error = math.sqrt(sum(share * (1 - share) for share in shares) / (examples + 2))
    return 100 * error * NormalDist().inv_cdf(_QUANTILE)


def _seed_noise(first: list[float], second: list[float]) -> float:
    """Half of Student's interval for the difference of two means."""
    from scipy.special import stdtrit  # Slow to load, and most results have one seed.

    error = math.hypot(_deviation(first), _deviation(second)) / math.sqrt(len(first))
    return error * float(stdtrit(2 * len(first) - 2, _QUANTILE))


def _deviation(scores: list[float]) -> float:
    """`statistics.stdev` raises for NaN."""
    return math.dist(scores, [fmean(scores)] * len(scores)) / math.sqrt(len(scores) - 1)


def as_text(result: ResultFile) -> str:
    parts = [_aligned(sizes_table(result)), verdict(result)]
    parts += [
        f"prompt     {each.prompt!r}\noriginal   {each.original!r}\nsmall      {each.small!r}"
        for each in result.generations
    ]
    parts += [_aligned(table) for table in _details(result).values()]
    for name, other in _later(result).items():
        parts += [f"{name}:", _aligned(comparison_table(other)), verdict(other)]
    return "\n\n".join(parts)


def as_html(result: ResultFile) -> str:
    def compared(each: Comparison, table: Table) -> str:
        return f"{_html_table(table)}<p>{html.escape(verdict(each))}</p>"

    parts = [compared(result, sizes_table(result))]
    written = {"What it writes": generations_table(result)} if result.generations else {}
    for title, table in (written | _details(result)).items():
        parts.append(f"<details><summary>{title}</summary>{_html_table(table)}</details>")
    for name, other in _later(result).items():
        parts.append(f"<h4>{html.escape(name)}</h4>{compared(other, comparison_table(other))}")
    return "".join(parts)


def _later(result: ResultFile) -> dict[str, Comparison]:
    """The networks that were retrained after the first."""
    return {name: each for name, each in result.others.items() if not each.size}


def _details(result: ResultFile) -> dict[str, Table]:
    tables = {} if result.sizes[1:] else {"The curve": curve_table(result)}
    tables["What was cut"] = cut_table(result)
    return {title: table for title, table in tables.items() if table[1:]}


def _aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    # Figures go to the right, and the words of a column without a title to the left.
    sides = [str.rjust if place and title else str.ljust for place, title in enumerate(table[0])]
    lines = (zip(sides, row, widths, strict=True) for row in table)
    return "\n".join(
        "   ".join(side(cell, width) for side, cell, width in line).rstrip() for line in lines
    )


def _html_table(table: Table) -> str:
    def line(row: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>"

    body = "".join(line(row, "td") for row in table[1:])
    return f"<table><thead>{line(table[0], 'th')}</thead><tbody>{body}</tbody></table>"


def label(result: Comparison, role: str) -> str:
    small = "edited" if result.widths_from == "file" else "small"
    return {"base": "original", "searched": small, "uniform": "uniform"}[role]


def format_width(result: Comparison, network: Measurement, name: str) -> str:
    width, dimension = network.widths[name], result.dimensions[name]
    if _is_dropped(result, network, name):
        return "dropped"
    if dimension == "depth":
        return "kept" if width else "dropped"
    return f"{width / result.base.widths[name]:.0%}" if dimension == "heads" else str(width)


def _is_dropped(result: Comparison, network: Measurement, name: str) -> bool:
    """Whether the block around `name` is."""
    return name in result.blocks and not network.widths[result.blocks[name]]


def _score_titles(result: Comparison) -> dict[ScoreKey, str]:
    if result.judged_by == "val_metric":
        return {"val_metric": result.metric}
    titles: dict[ScoreKey, str] = {
        "val_metric": f"val {result.metric}",
        "test_accuracy": "test accuracy",
        "test_metric": "test metric",
        "test_loss": "test loss",
    }
    titles[result.judged_by] = f"test {result.metric}"
    return {key: title for key, title in titles.items() if result.searched.scores(key)}


def _format_scores(result: Comparison, key: ScoreKey, network: Measurement) -> str:
    if not (scores := network.scores(key)):
        return "not trained"
    mean = _format_score(result, key, fmean(scores))
    style = ".2f" if mean.endswith("%") else ".4g"
    return f"{mean} ± {_deviation(scores):{style}}" if scores[1:] else mean


def _format_score(result: Comparison, key: ScoreKey, score: float) -> str:
    is_percent = key == "test_accuracy" or (key == "val_metric" and result.is_accuracy)
    return f"{score:.2f}%" if is_percent else f"{score:.4g}"


def _format_gap(result: Comparison, gap: float) -> str:
    return f"{gap:.2f} points" if result.is_accuracy else f"{gap:.3g}"


def _format_bytes(count: int) -> str:
    unit, size = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / size:.1f} {unit}"


def _format_shape(sizes: list[int]) -> str:
    return "x".join(map(str, sizes))
