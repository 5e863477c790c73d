"""Run `cifar10-quick` as a user does: with three retraining seeds, or with one and a clock."""

import resource
import subprocess
import sys
import time
from typing import Any

from cafenet.report.figures import widths_figure
from cafenet.runs.folder import RunFolder
from experiments.harness import DOCS, save_result, study_parser, summary_of

SEEDS = 3


def run(data: str, folder: RunFolder, seeds: int) -> dict[str, Any]:
    command = ["run", "cifar10-quick", "--data", data, "--out", str(folder.path)]
    subprocess.run(
        [sys.executable, "-m", "cafenet", *command, f"--set=retrain.seeds={seeds}"], check=True
    )
    return folder.result() or {}


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--timed", action="store_true", help="needs an idle machine")
    options = parser.parse_args()
    if not options.timed:
        result = run(options.data, RunFolder(options.work / "cifar10-quick"), SEEDS)
        networks = {role: result[role] for role in ("base", "uniform", "searched")}
        widths_figure(networks).savefig(DOCS / "widths.png", dpi=90)
        save_result("quick", {role: summary_of(each) for role, each in networks.items()})
        return
    folder, started = RunFolder(options.work / "cifar10-quick-timed"), time.perf_counter()
    if folder.path.exists():
        sys.exit(f"Remove {folder.path}: the time of a continued run would say nothing.")
    result = run(options.data, folder, seeds=1)
    costs = {
        "minutes": round((time.perf_counter() - started) / 60, 1),
        "peak GB": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9, 2),
        "seconds": result["seconds"],
    }
    networks = {role: summary_of(result[role]) for role in ("uniform", "searched")}
    save_result("quick_timed", networks | costs)


if __name__ == "__main__":
    main()
