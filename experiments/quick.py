"""Run `cifar10-quick` as a user does, with three retraining seeds.

It is timed until its first retraining ends, and needs an idle machine for so long.
"""

import subprocess
import sys

from cafenet.report.figures import widths_figure
from cafenet.runs.folder import RunFolder
from experiments.harness import DOCS, save_result, study_parser, summary_of, training_seconds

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
    retraining = training_seconds(folder, result["searched"]["seeds"][0]["phase"])
    seconds = {phase: result["seconds"][phase] for phase in ("supernet", "search")}
    found = {role: summary_of(each) for role, each in networks.items()}
    save_result("quick", found | {"seconds": seconds | {"one retraining": round(retraining, 3)}})


if __name__ == "__main__":
    main()
