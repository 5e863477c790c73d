import pytest
import torch

import cafenet
from cafenet.zoo.names import FAMILIES
from experiments.channel_bench import BenchNet, widths_of
from experiments.cut_check import difference
from experiments.supported_models import examine
from tests.reference_flops import fvcore_flops


@pytest.mark.parametrize(
    ("name", "side", "classes", "flops", "params"),
    [
        ("resnet20", 32, 10, pytest.approx(40.8e6, abs=0.05e6), 272_474),
        ("resnet56", 32, 10, pytest.approx(125.7e6, abs=0.05e6), 855_770),
        ("vgg16", 32, 10, 313_201_664, 14_724_042),
        ("vgg19", 32, 10, 398_136_320, 20_035_018),
        ("mobilenet_v2_cifar", 32, 10, 296_473_088, 2_236_682),
        ("torchvision:mobilenet_v2", 224, 1000, 300_774_272, 3_504_872),
        ("torchvision:resnet50", 224, 1000, 4_089_184_256, 25_557_032),
    ],
)
def test_base_counts_are_the_published_ones(name, side, classes, flops, params):
    net = cafenet.Supernet(cafenet.create_model(name, classes), torch.zeros(1, 3, side, side))
    assert (net.flops(net.uniform(1.0)), net.params(net.uniform(1.0))) == (flops, params)


@pytest.mark.parametrize(
    "name",
    [*list(FAMILIES)[:6], "efficientnet_cifar", "nasnet@n=1,p=192"],
)
@torch.no_grad()
def test_random_widths_extract_exactly_and_cost_what_fvcore_counts(name):
    images = torch.randn(4, 3, 16, 16)
    net = cafenet.Supernet(cafenet.create_model(name), images).eval()
    assert len(net.frozen) == 1
    widths = net.sample(seed=1)
    for pattern in range(net.patterns):
        net.calibrate([images], widths, pattern)
        small = net.extract(widths, pattern)
        assert difference(small(images), net(images, widths, pattern)) < 1e-3
    assert net.flops(widths) == fvcore_flops(small, images)
    assert net.params(widths) == sum(parameter.numel() for parameter in small.parameters())


def test_the_uniform_network_of_channel_bench_macro_costs_what_its_table_says():
    net = cafenet.Supernet(BenchNet(), torch.zeros(1, 3, 32, 32))
    assert widths_of(net, "2222222") == net.uniform(0.5)
    assert net.flops(net.uniform(0.5)) == 54_260_736


@pytest.mark.parametrize("name", ["torchvision:shufflenet_v2_x0_5", "timm:test_vit"])
def test_hub_models_shrink_and_pass_the_checks(name):
    found = examine(name)
    assert found["failed"] == []
    assert found["least"][0] <= 0.25
