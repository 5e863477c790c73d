"""Kill real runs at seeded random moments, and check that each ends as an undisturbed one does."""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cafenet.runs.folder import CANDIDATES, MANIFEST, METRICS, RunFolder
from cafenet.runs.tensor_files import checksum, load_tensors

SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGTERM)
SETTINGS = (
    "model=resnet20@0.5 device=cpu supernet.epochs=2 supernet.later_epochs=1 search.population=6 "
    "search.generations=2 retrain.epochs=3 retrain.optimizer=muon augment.cutout=2"
)
_POLL_SECONDS = 0.002


def outcome_of(run: Path) -> dict[str, Any]:
    """All that must not depend on interruptions: the scores, the winners and the weights."""
    folder = RunFolder(run)
    return {
        "stages": folder.stages(),
        "candidates": [line | {"seconds": 0} for line in folder.lines(CANDIDATES)],
        "metrics": [line | {"seconds": 0} for line in folder.lines(METRICS)],
        "weights": {
            path.name: checksum(load_tensors(path)[0])
            for path in sorted(run.glob("*/[!.]*.safetensors"))
        },
    }


def work_done(run: Path) -> int:
    """Epochs and scored candidates so far, and -1 before the run has begun."""
    logs = [run / METRICS, run / CANDIDATES]
    lines = sum(log.read_bytes().count(b"\n") for log in logs if log.exists())
    return lines if (run / MANIFEST).exists() else -1


def start(arguments: Sequence[str], run: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-m", "cafenet", "run", *arguments, "--out", str(run)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


def kill(arguments: Sequence[str], run: Path, after: int, delay: float, how: int) -> bool:
    """Send `how`, `delay` seconds after that much work is done. False if the run ended first."""
    process = start(arguments, run)
    while process.poll() is None and work_done(run) < after:
        time.sleep(_POLL_SECONDS)
    time.sleep(delay)
    process.send_signal(how)
    errors = process.communicate()[1]
    if "Traceback" in errors or process.returncode not in (0, -how, 128 + how):
        raise RuntimeError(f"The run ended with status {process.returncode}:\n{errors}")
    return process.returncode != 0


def finish(arguments: Sequence[str], run: Path) -> None:
    process = start(arguments, run)
    errors = process.communicate()[1]
    if process.returncode:
        raise RuntimeError(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, arguments = random.Random(options.seed), [f"--set={each}" for each in SETTINGS.split()]
    kills: Counter[str] = Counter()
    runs = differing = 0
    with tempfile.TemporaryDirectory() as scratch:
        finish(arguments, reference := Path(scratch, "reference"))
        phases = [line["phase"] for line in RunFolder(reference).lines(METRICS)]
        while kills.total() < options.kills:
            runs, run = runs + 1, Path(scratch, str(runs))
            # Candidates outnumber epochs, so the first and last of the work get draws of their own.
            total, retraining = work_done(reference), sum("retrain" in phase for phase in phases)
            ranges = [(0, 2), *[(2, total - retraining)] * 3, *[(total - retraining, total)] * 2]
            for after in sorted(rng.randint(*ends) for ends in ranges):
                how = rng.choice(SIGNALS)
                kills[how.name] += kill(
                    arguments, run, after, rng.choice([0, rng.random() / 2]), how
                )
            finish(arguments, run)
            differing += outcome_of(run) != outcome_of(reference)
    print(json.dumps({"kills": kills, "runs": runs, "runs that differ": differing}))
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
