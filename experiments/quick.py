"""Run `cifar10-quick` as a user does, with three retraining seeds. It needs an idle machine."""

import resource
import subprocess
import sys

from cafenet.report.figures import widths_figure
from cafenet.runs.folder import RunFolder
from experiments.harness import DOCS, save_result, study_parser, summary_of

SEEDS = 3


def main() -> None:
    options = study_parser(__doc__).parse_args()
    folder = RunFolder(options.work / "cifar10-quick")
    command = ["run", "cifar10-quick", "--data", options.data, "--out", str(folder.path)]
    subprocess.run(
        [sys.executable, "-m", "cafenet", *command, f"--set=retrain.seeds={SEEDS}"], check=True
    )
    result = folder.result() or {}
    networks = {role: result[role] for role in ("base", "uniform", "searched")}
    widths_figure(networks).savefig(DOCS / "widths.png", dpi=90)
    costs = {
        "peak GB": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9, 2),
        "seconds": result["seconds"],
    }
    save_result("quick", {role: summary_of(each) for role, each in networks.items()} | costs)


if __name__ == "__main__":
    main()
