"""Time CafeNet on this machine's GPU, within 5 minutes; or with `--checks`, compare its results
there with the CPU's. The part `peer` needs Torch-Pruning and CIFAR-10. On a CPU, all runs small."""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from cafenet.engine.hardware import Hardware
from cafenet.files import write_json
from cafenet.runs.manifest import versions
from experiments.accelerator import checks, peer, timings
from experiments.accelerator.checks import failures
from experiments.accelerator.isolation import isolated
from experiments.harness import machine

TIMINGS: dict[str, tuple[Any, int]] = {
    "steps": (timings.steps, 130),
    "minmin": (timings.minmin, 30),
    "peer": (peer.peer, 135),
}
"""Each with the seconds that it may take."""
CHECKS: dict[str, tuple[Any, int]] = {
    "gradients": (checks.gradients, 40),
    "run": (checks.run, 60),
    "shrink": (checks.shrink, 60),
    "graphs": (checks.graphs, 60),
    "precision": (checks.precision, 70),
    "resuming": (checks.resuming, 60),
}
PARTS = TIMINGS | CHECKS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS)
    parser.add_argument("--checks", action="store_true")
    parser.add_argument("--cifar10", default="cifar10", help="its folder; by default it is fetched")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--patience", type=float, default=1.0, help="a factor on the time limits")
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator.json"))
    options = parser.parse_args()
    device = str(Hardware.choose(options.device).device)
    stamp = {"device": device, "machine": machine(), "versions": versions()}
    before = json.loads(options.out.read_text("utf-8")) if options.out.exists() else {}
    found: dict[str, Any] = before if stamp.items() <= before.items() else stamp
    names = options.only or list(CHECKS if options.checks else TIMINGS)
    for name in names:
        (part, seconds), started = PARTS[name], time.perf_counter()
        part = partial(part, cifar10=options.cifar10) if name == "peer" else part
        found[name] = isolated(part, device, seconds * options.patience)
        found[name]["seconds"] = round(time.perf_counter() - started)
        print(json.dumps({name: found[name]}, indent=1), flush=True)
        write_json(options.out, found)
    failed = failures({name: found[name] for name in names})
    timed = {name: found.get(name, {"error": "not run"}) for name in ("steps", "minmin")}
    if device != "cpu" and timed.keys() & names and not failures(timed):
        timings.publish_steps(timed)
    print("\n".join(failed) or f"All parts pass on {device}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
