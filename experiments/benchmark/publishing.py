"""The figures that the project states: a file of them, and the manual's tables and plot."""

from cafenet.files import write_bytes, write_json
from experiments.benchmark.plot import draw
from experiments.benchmark.table import PUBLISHED, Summary, as_markdown, published
from experiments.harness import DOCS, generated_page

PAGE = DOCS / "benchmark.md"


def publish(rows: dict[str, Summary]) -> None:
    """A budget is replaced whole, so that its methods are of one machine. Other rows stay."""
    stated = published()
    stated |= {name: _with_other_budgets(row, stated.get(name)) for name, row in rows.items()}
    write_json(PUBLISHED, dict(sorted(stated.items())))
    write_bytes(PAGE, page().encode())
    draw(published(), PAGE.with_suffix(".png"))


def page() -> str:
    tables = "\n".join(map(as_markdown, published().values()))
    return generated_page(PAGE, "experiments.benchmark table --publish", tables.strip())


def _with_other_budgets(row: Summary, stated: Summary | None) -> Summary:
    """Those of another original do not lie on the same curve."""
    if not stated or stated["original"]["scores"] != row["original"]["scores"]:
        return row
    anew = {each["percent"] for each in row["methods"]}
    methods = row["methods"] + [each for each in stated["methods"] if each["percent"] not in anew]
    return row | {"methods": sorted(methods, key=lambda each: -each["percent"])}
