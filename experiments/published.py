"""ResNet-20 or ResNet-56 at the FLOPs of a published result, by its recipe, shortened."""

import cafenet
from experiments.harness import save_result, study_parser, summary_of

SHORTER = {"supernet.epochs": 10, "supernet.later_epochs": 4, "search.generations": 8}
RETRAINING_EPOCHS = {"resnet20": 80, "resnet56": 120}


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("model", choices=RETRAINING_EPOCHS)
    options = parser.parse_args()
    recipe = f"cifar10-{options.model}"
    settings = SHORTER | {"retrain.epochs": RETRAINING_EPOCHS[options.model]}
    result = cafenet.run(recipe, data=options.data, out=options.work / recipe, settings=settings)
    save_result(options.model, {role: summary_of(result[role]) for role in ("uniform", "searched")})


if __name__ == "__main__":
    main()
