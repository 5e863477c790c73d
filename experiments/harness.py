"""What the commands share: where they write, and how they name the machine."""

import argparse
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import torch

from cafenet.files import write_json

DOCS = Path(__file__).parent.parent / "docs"
RESULTS = Path(__file__).parent / "results"


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """Computed once and kept as JSON, so that a command resumes after it."""
    if not path.exists():
        write_json(path, compute())
    return json.loads(path.read_text())


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that it gains nothing from earlier imports, and has a peak memory of its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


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
    """Print a table, and put it into the manual."""
    origin = f"Measured with torch {torch.__version__} on: {machine()}."
    print(content := f"{table_of(header, rows)}\n\n{origin}")
    if not only_print:
        write_section(module, content)


def write_section(module: str, content: str) -> None:
    """On each page that has its command's mark, in place of the table behind that."""
    mark = f"<!-- `python -m {module}` writes this table. -->\n\n"
    old = re.compile(re.escape(mark) + r"((\|.*\n)+(\nMeasured .*\n)?\n?)?")
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        if mark in (text := page.read_text("utf-8")):
            text = old.sub(lambda _: f"{mark}{content}\n\n", text)
            page.write_text(text.rstrip() + "\n", "utf-8")


def is_changed(parser: argparse.ArgumentParser, options: argparse.Namespace) -> bool:
    """Whether more than folders was given, so that the table is not the manual's."""
    given = {key: each for key, each in vars(options).items() if not isinstance(each, Path)}
    return any(each != parser.get_default(key) for key, each in given.items())


def hide_gpus() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def machine() -> str:
    # Not at the top, where it would load CafeNet into the plain process of `memory` too.
    from cafenet.engine.hardware import Hardware

    hardware, cpu_info = Hardware.choose(), Path("/proc/cpuinfo")
    if hardware.device.type == "cuda":
        return f"{torch.cuda.get_device_name()}; {hardware}"
    named = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
    processor = named[1] if named else platform.processor()
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{processor}, {capability}, threads: {torch.get_num_threads()}; {hardware}"


def peak_gb() -> float:
    """The most memory that this process has had."""
    import resource  # Windows lacks it, and the tests import this file.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def mean_and_deviation(values: Sequence[float], sign: str = "") -> str:
    return f"{fmean(values):{sign}.2f}" + (f" ± {stdev(values):.2f}" if values[1:] else "")


def spread(values: Sequence[float]) -> dict[str, float]:
    ends = {"median": median(values), "least": min(values), "most": max(values)}
    return {name: float(f"{value:.3g}") for name, value in ends.items()}


def ratio(above: Sequence[float], below: Sequence[float]) -> dict[str, float]:
    return spread([one / other for one, other in zip(above, below, strict=True)])
