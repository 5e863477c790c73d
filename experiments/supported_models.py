"""Build a supernet of one model from each family, check it, and write docs/models.md."""

import argparse
import json
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import cafenet
from experiments.cut_check import counted_flops, cut_error, difference, randomise
from experiments.harness import DOCS, generated_page
from flops.budget import format_count

TORCHVISION = """
alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t
mnasnet1_0 mobilenet_v2 mobilenet_v3_large regnet_x_400mf regnet_y_400mf resnet50 resnext50_32x4d
shufflenet_v2_x1_0 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32 wide_resnet50_2
"""
TIMM = """
convmixer_768_32 convnextv2_atto cspresnet50 deit_tiny_patch16_224 densenet121 dla34 dpn68
edgenext_xx_small efficientformer_l1 ese_vovnet19b_dw fastvit_t8 fbnetv3_b ghostnet_100
hgnetv2_b0 hrnet_w18_small inception_next_atto lcnet_100 legacy_xception levit_128s mixer_s32_224
mixnet_s mobilenetv4_conv_small mobileone_s0 mobilevit_xxs nf_resnet26 pit_ti_224 poolformer_s12
pvt_v2_b0 regnety_002 repvgg_a0 res2net50_26w_4s resnest14d resnet18 resnetv2_50 rexnet_100
selecsls42b seresnet18 skresnet18 starnet_s1 tf_efficientnet_b0 vit_tiny_patch16_224
"""
MODELS = [f"torchvision:{name}" for name in TORCHVISION.split()] + [
    f"timm:{name}" for name in TIMM.split()
]
PAGE = DOCS / "models.md"
TOLERANCE = 1e-6


@torch.no_grad()
def examine(name: str) -> dict[str, Any]:
    model = cafenet.create_model(name, num_classes=1000).eval()
    example = torch.randn(1, 3, *[299 if name.endswith("inception_v3") else 224] * 2)
    net = cafenet.Supernet(model, example)
    whole, widths = net.uniform(1.0), net.sample(seed=0)
    small = net.extract(widths, pattern=1)
    checks = {
        "FLOPs": net.flops(widths) == counted_flops(small, example),
        "parameters": net.params(widths) == sum(p.numel() for p in small.parameters()),
    }
    randomise(net)
    example = example.double()
    small = net.extract(widths, pattern=1)
    checks["outputs"] = difference(net(example, widths, 1), small(example)) < TOLERANCE
    # Zeroing a channel is not dropping it where a layer normalises across channels.
    unmixed = {group.name: widths[group.name] for group in net.groups if not group.mixed}
    checks["cut"] = cut_error(net, example, whole | unmixed, pattern=1) < TOLERANCE
    return {
        "groups": len(net.groups),
        "frozen": len(net.frozen),
        "flops": net.flops(whole),
        "half": net.flops(net.uniform(0.5)) / net.flops(whole),
        "failed": [check for check, passed in checks.items() if not passed],
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchvision", "timm"))
    lines = [
        f"With {versions}:",
        "",
        "| model | FLOPs | groups | frozen layers | FLOPs left by `uniform(0.5)` | checks |",
        "| --- | ---: | ---: | ---: | ---: | --- |",
    ]
    for name in MODELS:
        row = results[name]
        verdict = f"FAIL: {', '.join(row['failed'])}" if row["failed"] else "pass"
        lines.append(
            f"| `{name}` | {format_count(row['flops'])} | {row['groups']} | {row['frozen']} "
            f"| {row['half']:.0%} | {verdict} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="a JSON file of finished models, to resume from")
    cache = parser.parse_args().cache
    results = json.loads(cache.read_text()) if cache and cache.exists() else {}
    for name in MODELS:
        if name not in results:
            results[name] = examine(name)
            print(name, results[name], flush=True)
            if cache:
                cache.write_text(json.dumps(results))
    PAGE.write_text(generated_page(PAGE, "experiments.supported_models", table(results)))
    sys.exit(any(results[name]["failed"] for name in MODELS))


if __name__ == "__main__":
    main()
