"""The figures that the project states: a file of them, and the manual's tables and plot."""

from cafenet.files import write_bytes, write_json
from experiments.benchmark.plot import draw
from experiments.benchmark.table import PUBLISHED, Summary, as_markdown, published
from experiments.harness import DOCS, generated_page

PAGE = DOCS / "benchmark.md"


def publish(rows: dict[str, Summary]) -> None:
    """A row is replaced whole, so that all its methods are of one machine. Other rows stay."""
    write_json(PUBLISHED, dict(sorted((published() | rows).items())))
    write_bytes(PAGE, page().encode())
    draw(published(), PAGE.with_suffix(".png"))


def page() -> str:
    tables = "\n".join(as_markdown(name, row) for name, row in published().items())
    return generated_page(PAGE, "experiments.benchmark table --publish", tables.strip())
