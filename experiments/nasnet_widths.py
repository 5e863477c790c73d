"""A small width search on a network of NASNet-A's cells, at half its FLOPs, on CIFAR-10."""

import cafenet
from cafenet.cli.process import tune_process
from experiments.harness import cifar_subset, save_result, study_parser, summary_of

TRAINING = {"optimizer": "muon", "lr": 0.2, "warmup": 0.1, "decay": "linear"}
SETTINGS = {
    "model": "nasnet@n=1,p=192,resolution=16",
    "budget": "50%",
    "space.min_ratio": 0.25,
    "supernet": TRAINING | {"epochs": 2},
    "search": {"stages": 1, "population": 10, "generations": 4, "finalists": 3},
    "retrain": TRAINING | {"epochs": 3, "seeds": 2},
}


def main() -> None:
    options = study_parser(__doc__).parse_args()
    tune_process()
    data = cifar_subset(options.data, options.work, train=10_000)
    result = cafenet.run(data=data, out=options.work / "nasnet", settings=SETTINGS)
    networks = {role: summary_of(result[role]) for role in ("base", "uniform", "searched")}
    save_result("nasnet_widths", networks)


if __name__ == "__main__":
    main()
