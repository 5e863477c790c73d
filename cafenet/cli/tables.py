"""What the commands print."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from cafenet.pipeline.spaces import reachable_flops
from cafenet.recipes.schema import Recipe
from cafenet.report.verdict import comparison_table, verdict
from cafenet.runs.folder import REPORT, RunFolder
from flops.budget import format_count
from supernet.network import Supernet

_PIPE_WIDTH = 200


def show_result(folder: RunFolder) -> None:
    result = folder.result() or {}
    for name, comparison in {"": result, **result.get("edited", {})}.items():
        if name:
            print(f"\n{name}:")
        _print_table(comparison_table(comparison))
        print(verdict(comparison, folder.manifest()["test_images"]))
    print(f"FLOPs are multiply-adds. The report is {folder.path / REPORT}")


def show_supernet(net: Supernet, recipe: Recipe, shape: tuple[int, ...]) -> None:
    whole, (least, most) = net.uniform(1.0), reachable_flops(net, recipe.space.min_ratio)
    print(
        f"{recipe.model} on input {'x'.join(map(str, shape))}: {format_count(net.flops(whole))} "
        f"FLOPs (multiply-adds), {format_count(net.params(whole))} parameters"
    )
    header = ["group", "layers", "width", "max", "step", "bin", "sensitivity"]
    rows = [
        [
            group.name,
            len(group.layers),
            group.width,
            group.max_width,
            group.step,
            group.bin,
            format_count(group.sensitivity),
        ]
        for group in net.groups
    ]
    _print_table([header, *rows])
    print("Sensitivity is the FLOPs that one channel costs. Bins are those of the last stage.")
    print(f"Frozen layers: {len(net.frozen)}")
    for layer, reason in net.frozen.items():
        print(f"  {layer}: {reason}")
    print(f"Reachable range: {format_count(least)} to {format_count(most)} FLOPs")


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(rows[0]):
        table.add_column(str(title), justify="right" if index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(table)
