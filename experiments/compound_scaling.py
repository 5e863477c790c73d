"""Compound scaling beside depth, width and resolution alone, at equal FLOPs, on CIFAR-10."""

from cafenet.cli.process import tune_process
from cafenet.design.scaling import Bases, scale
from cafenet.design.trials import open_trials
from cafenet.pipeline.setup import Request
from cafenet.recipes.reading import read_recipe
from cafenet.runs.folder import RunFolder
from experiments.harness import save_result, study_parser
from flops.budget import parse_budget

BUDGET = "410%"
ALONE = {"depth": Bases(2, 1, 1), "width": Bases(1, 2**0.5, 1), "resolution": Bases(1, 1, 2**0.5)}


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    tune_process()
    request = Request(read_recipe("cifar10-scale") | {"data": options.data})
    with open_trials("scale", request, RunFolder(options.work / "cifar10-scale")) as trials:
        budget = parse_budget(BUDGET)
        members = {
            name: scale(trials, bases, [], budget, None)["largest"] for name, bases in ALONE.items()
        }
        found = scale(trials, None, [0], budget, None)
        save_result("compound_scaling", {"bases": found["bases"], "grid": found["grid"]})
        for name, member in {
            "base": found["family"][0],
            "compound": found["largest"],
            **members,
        }.items():
            data = trials.data_for(member["model"])
            accuracies = [
                trials.accuracy(member["model"], data.train, data.test, seed)
                for seed in range(options.seeds)
            ]
            save_result("compound_scaling", {name: member | {"test_accuracy": accuracies}})


if __name__ == "__main__":
    main()
