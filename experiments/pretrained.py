"""Halve the FLOPs of ImageNet's ResNet-18, for 5,000 CIFAR-10 images at 64 pixels."""

import timm
import torch

import cafenet
from experiments.cut_check import difference
from experiments.harness import cifar_subset, save_result, study_parser, summary_of

NAME = "resnet18.a1_in1k"
SETTINGS = {
    "images.size": 64,
    "supernet": {"epochs": 4, "batch_size": 64, "lr": 3e-3},
    "search": {"population": 12, "generations": 4, "screen_batches": 2, "finalists": 4},
    "retrain": {"epochs": 4, "batch_size": 64, "lr": 3e-3, "distill": 0.5},
}


@torch.no_grad()
def change_by_sorting() -> float:
    model, images = timm.create_model(NAME, pretrained=True).eval(), torch.randn(4, 3, 224, 224)
    net = cafenet.Supernet(model, images)
    net.sort_channels([images])
    return difference(model(images), net(images))


def main() -> None:
    options = study_parser(__doc__).parse_args()
    data = cifar_subset(options.data, options.work, train=5000)
    result = cafenet.run(
        model=f"timm:{NAME}",
        weights="pretrained",
        data=data,
        out=options.work / NAME,
        settings=SETTINGS,
    )
    networks = {role: summary_of(result[role]) for role in ("base", "uniform", "searched")}
    save_result("pretrained", {"output_change_by_sorting": change_by_sorting(), **networks})


if __name__ == "__main__":
    main()
