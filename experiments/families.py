"""Small width searches on CIFAR-10: a NASNet at half its FLOPs, and B0 at its own."""

import cafenet
from cafenet.cli.process import tune_process
from experiments.harness import cifar_subset, save_result, study_parser, summary_of

TRAINING = {"optimizer": "muon", "lr": 0.2, "warmup": 0.1, "decay": "linear"}
ADAMW = {"optimizer": "adamw", "lr": 2e-3, "weight_decay": 0.01, "warmup": 0.1}
SHARED = {
    "supernet": TRAINING | {"epochs": 2},
    "search": {"stages": 1, "population": 10, "generations": 4, "finalists": 3},
    "retrain": TRAINING | {"epochs": 3, "seeds": 2},
    "space.min_ratio": 0.25,
}
SEARCHES: dict[str, dict[str, object]] = {
    "nasnet@n=1,p=192,resolution=16": {"budget": "50%"},
    "efficientnet_b0": {
        "budget": "100%",
        "space": {"widen": 1.25, "min_ratio": 0.5},
        # At Muon's recipe, SGD's steps on the 1,280 features of the classifier diverge.
        "supernet": ADAMW | {"epochs": 2},
        "retrain": ADAMW | {"epochs": 4},
    },
}


def main() -> None:
    options = study_parser(__doc__).parse_args()
    tune_process()
    data = cifar_subset(options.data, options.work, train=10_000)
    for model, settings in SEARCHES.items():
        out = options.work / model.partition("@")[0]
        result = cafenet.run(model=model, data=data, out=out, settings=SHARED | settings)
        networks = {role: summary_of(result[role]) for role in ("base", "uniform", "searched")}
        save_result("families", {model: networks})


if __name__ == "__main__":
    main()
