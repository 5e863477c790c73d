"""Transformers that are cut without any training: `shrink` beside its greedy cut and its rivals.

    python -m experiments.benchmark.untrained --out DIR --cifar10 ... --sst2 ... --wikitext2 ...

Each cut has a process of its own, for its peak memory. The same command continues after a kill.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from time import process_time
from typing import Any, NamedTuple

import torch
from torch import nn

from experiments.benchmark.peer import prune_and_train
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.rows import add_folder_options, loaded
from experiments.benchmark.running import shrunk
from experiments.benchmark.transformers_to_cut import CUT
from experiments.benchmark.workload import Workload
from experiments.harness import (
    hide_gpus,
    in_own_process,
    is_changed,
    mean_and_deviation,
    peak_gb,
    publish,
    remembered,
)


class Case(NamedTuple):
    model: str
    percent: int
    quantity: str = "flops"

    @property
    def is_searched(self) -> bool:
        return self.percent < 100 / 3


CASES = {
    "smol": Case("smol", 75, "params"),
    "dino-50": Case("dino", 50),
    "dino-25": Case("dino", 25),
    "distilbert": Case("distilbert", 25),
}


def shrunk_untrained(workload: Workload, case: Case, searches: bool = True) -> nn.Module:
    settings = {"device": "cpu", "budget": f"{case.quantity}={case.percent}%", "shrink.epochs": 0}
    return shrunk(workload, settings | ({} if searches else {"shrink.candidates": 0}))


def pruned_by_peer(workload: Workload, case: Case) -> nn.Module:
    """By Taylor importance in ten steps, with the ranking that scores best on validation data."""
    budget = workload.budget(case.percent)
    if case.quantity == "params":
        # It cuts only matrices, each of whose entries costs one FLOP for each token.
        spared = (1 - case.percent / 100) * _parameters(workload.original)
        budget = workload.budget(100) - round(spared * workload.example().shape[1])
    shared: Any = {"importance": "multivariable taylor"}
    models = (
        prune_and_train(workload, budget, 0, 0, PeerSettings(ranking=ranking, **shared))
        for ranking in ("local", "global")
    )
    sign = CUT[case.model].sign
    return max(models, key=lambda each: sign * workload.scores(each, "validation")["validation"])


@torch.no_grad()
def without_layers(workload: Workload, case: Case) -> nn.Module:
    """Those go first that turn the hidden states least, as in ShortGPT (Men et al., 2024)."""
    model = workload.original
    layers = max((each for each in model.modules() if isinstance(each, nn.ModuleList)), key=len)
    similarity = dict.fromkeys(layers, 0.0)

    def note(layer: nn.Module, inputs: Any, result: Any) -> None:
        after = result if torch.is_tensor(result) else result[0]
        similarity[layer] += torch.cosine_similarity(inputs[0], after, dim=-1).mean().item()

    hooks = [layer.register_forward_hook(note) for layer in layers]
    for batch in workload.train:
        model(**batch)
    for hook in hooks:
        hook.remove()
    cost = _parameters if case.quantity == "params" else workload.flops
    budget = cost(model) * case.percent / 100
    while cost(model) > budget:
        del layers[max(range(len(layers)), key=lambda at: similarity[layers[at]])]
    return model


_OURS: dict[str, Callable[[Workload, Case], nn.Module]] = {
    "`shrink`": shrunk_untrained,
    "without evolution": partial(shrunk_untrained, searches=False),
}
METHODS = {
    "original": lambda workload, case: workload.original,
    **_OURS,
    "Torch-Pruning": pruned_by_peer,
    "dropping layers": without_layers,
}


def measured(case: Case, method: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(seed)
    workload, started = loaded(case.model, options, CUT), process_time()
    model = METHODS[method](workload, case)
    costs = {"seconds": process_time() - started, "GB": peak_gb()}
    return workload.scores(model, "test") | costs


def rows(name: str, options: argparse.Namespace) -> Iterator[list[str]]:
    case, row = CASES[name], CUT[CASES[name].model]
    for method in METHODS:
        if method == "without evolution" and not case.is_searched:
            continue
        entries = []
        for seed in options.seeds if method in _OURS and case.is_searched else options.seeds[:1]:
            path = options.out / "untrained" / f"{name}-{method.strip('`')}-{seed}.json"
            job = partial(in_own_process, measured, case, method, seed, options)
            entries.append(remembered(path, job))
            print(name, method, entries[-1], file=sys.stderr)
        scores, seconds, peaks = ([x[key] for x in entries] for key in ("test", "seconds", "GB"))
        costs = [f"{fmean(seconds):.0f}", f"{max(peaks):.1f}"] if method in _OURS else ["", ""]
        title = f"{row.title} at {case.percent}%, {row.metric}" if method == "original" else ""
        yield [title, method, mean_and_deviation(scores), *costs]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_folder_options(parser)
    parser.add_argument("--only", nargs="+", choices=CASES, help="these; then it only prints")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    hide_gpus()
    table = [row for name in options.only or CASES for row in rows(name, options)]
    header = ["model", "method", "score", "CPU seconds", "peak GB"]
    publish(
        "experiments.benchmark.untrained", header, table, only_print=is_changed(parser, options)
    )


def _parameters(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters())


if __name__ == "__main__":
    main()
