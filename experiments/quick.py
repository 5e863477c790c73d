"""Run `cifar10-quick` as a user does, record its result, time and memory, and draw its widths."""

import resource
import subprocess
import sys
import time

from cafenet.report.figures import widths_figure
from cafenet.runs.folder import RunFolder
from experiments.harness import DOCS, save_result, study_parser, summary_of


def main() -> None:
    options = study_parser(__doc__).parse_args()
    folder = RunFolder(options.work / "cifar10-quick")
    if folder.path.exists():
        sys.exit(f"Remove {folder.path}: the time of a continued run would say nothing.")
    started = time.perf_counter()
    command = ["cafenet", "run", "cifar10-quick", "--data", options.data, "--out", str(folder.path)]
    subprocess.run([sys.executable, "-m", *command], check=True)
    minutes = (time.perf_counter() - started) / 60
    kilobytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    result = folder.result() or {}
    networks = {role: result[role] for role in ("base", "uniform", "searched")}
    widths_figure(networks).savefig(DOCS / "widths.png", dpi=90)
    costs = {
        "minutes": round(minutes, 1),
        "peak GB": round(kilobytes * 1024 / 1e9, 2),
        "seconds": result["seconds"],
    }
    save_result("quick", {role: summary_of(each) for role, each in networks.items()} | costs)


if __name__ == "__main__":
    main()
