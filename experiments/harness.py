"""What the commands share: where they write, and how they name the machine."""

import json
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F

from cafenet.engine.hardware import Hardware
from cafenet.files import write_json

DOCS = Path(__file__).parent.parent / "docs"
RESULTS = Path(__file__).parent / "results"


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """Computed once and kept as JSON, so that a command resumes after it."""
    if not path.exists():
        write_json(path, compute())
    return json.loads(path.read_text())


def generated_page(page: Path, module: str, content: str) -> str:
    """The page's own introduction, and `content` in place of all that follows it."""
    mark = f"<!-- Below this line, `python -m {module}` writes the page. -->"
    return f"{page.read_text().partition(mark)[0]}{mark}\n\n{content}\n"


def table_of(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def publish(
    module: str, header: Sequence[str], rows: Iterable[Sequence[str]], only_print: bool = False
) -> None:
    """Print a table, and put it between its command's mark and the next heading of results.md."""
    origin = f"Measured with torch {torch.__version__} on: {machine()}."
    content = f"{table_of(header, rows)}\n\n{origin}\n"
    print(content)
    if only_print:
        return
    page, mark = DOCS / "results.md", f"<!-- `python -m {module}` writes this table. -->\n\n"
    before, rest = page.read_text().split(mark)
    _, heading, after = rest.partition("## ")
    page.write_text(f"{before}{mark}{content}\n{heading}{after}")


def machine() -> str:
    hardware, cpu_info = Hardware.choose(), Path("/proc/cpuinfo")
    if hardware.device.type == "cuda":
        return f"{torch.cuda.get_device_name()}; {hardware}"
    named = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
    processor = named[1] if named else platform.processor()
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{processor}, {capability}, threads: {torch.get_num_threads()}; {hardware}"


def cross_entropy(model: Callable[..., Any], batch: Any) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def spread(values: Sequence[float]) -> dict[str, float]:
    ends = {"median": median(values), "least": min(values), "most": max(values)}
    return {name: float(f"{value:.3g}") for name, value in ends.items()}


def ratio(above: Sequence[float], below: Sequence[float]) -> dict[str, float]:
    return spread([one / other for one, other in zip(above, below, strict=True)])
