"""What the commands print."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from cafenet.methods.loop import Record
from cafenet.recipes.schema import Recipe
from cafenet.report.summary import as_text
from cafenet.runs.card import input_shape
from cafenet.runs.folder import REPORT, RunFolder
from cafenet.runs.result import read_result
from flops.budget import format_costs, format_count
from flops.constraints import Constraints
from supernet.network import Supernet
from supernet.tensors import Inputs

_PIPE_WIDTH = 200


def show_result(folder: RunFolder) -> None:
    if result := read_result(folder):
        print(as_text(result), end="\n\n")
    print(f"FLOPs are multiply-adds. The report is {folder.path / REPORT}")


def show_supernet(net: Supernet, recipe: Recipe, example: Inputs) -> None:
    whole, shape = net.uniform(1.0), input_shape(example)
    least, most = net.space(recipe.space.min_ratio).reach(Constraints(net.cost_models))
    print(
        f"{recipe.model} on input {'x'.join(map(str, shape))}: {format_count(net.flops(whole))} "
        f"FLOPs (multiply-adds), {format_count(net.params(whole))} parameters"
    )
    header = ["group", "dimension", "layers", "width", "max", "step", "bin", "sensitivity"]
    rows = [
        [
            group.name,
            group.dimension,
            len(group.layers),
            group.width,
            group.max_width,
            group.step,
            group.bin,
            format_count(group.sensitivity),
        ]
        for group in net.width.variables
    ]
    if rows:
        print_table([header, *rows])
        print("Sensitivity is the FLOPs that one channel costs. Bins are those of the last stage.")
    if "depth" in recipe.space.dimensions:
        costs = {
            each.name: f"{format_count(each.sensitivity)} FLOPs" for each in net.depth.variables
        }
        _show_list("Blocks that can be dropped", costs)
        _show_list("Blocks that must stay", net.found.fixed_blocks)
    for variable in net.resolution.variables:
        print(
            f"Heights of the images, as {variable.name!r}: {', '.join(map(str, variable.values))}"
        )
    _show_list("Frozen layers", net.frozen)
    fixed, total = net.found.fixed_flops, max(1, net.flops(whole))
    print(f"FLOPs that no width and no block changes: {sum(fixed.values()) / total:.1%}")
    for cause, flops in fixed.items():
        print(f"  {flops / total:.1%}: {cause}")
    ranges = [f"{format_count(least[name])} to {format_costs({name: most[name]})}" for name in most]
    print(f"Reachable range: {', '.join(ranges)}")


def _show_list(title: str, entries: Mapping[str, str]) -> None:
    print(f"{title}: {len(entries)}")
    for name, text in entries.items():
        print(f"  {name}: {text}")


def show_found(networks: dict[str, Record]) -> None:
    rows = [
        [name, format_count(each["flops"]), format_count(each["params"]), f"{each['score']:.4f}"]
        + ([format_costs({"latency": each["latency"]})] if "latency" in each else [])
        for name, each in networks.items()
    ]
    print_table([["network", "FLOPs", "parameters", "score", "latency"][: len(rows[0])], *rows])


def print_table(rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(rows[0]):
        table.add_column(str(title), justify="right" if index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(table)
