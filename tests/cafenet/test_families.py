import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cafenet
from cafenet.methods.footprint import footprint
from cafenet.seeding import seeded
from cafenet.zoo.cells import DECISIONS, NASNET_A, OPERATIONS, Cells
from tests.reference_flops import fvcore_flops
from tests.support import assert_right_cuts, image_task


def costs(name, side, classes=1000):
    with torch.device("meta"):
        return footprint(cafenet.create_model(name, classes), (3, side, side), batch_size=2)


@pytest.mark.parametrize(
    ("number", "side", "params", "flops"),
    [
        (0, 224, 5_288_548, 0.39e9),
        (1, 240, 7_794_184, 0.70e9),
        (2, 260, 9_109_994, 1.0e9),
        (3, 300, 12_233_232, 1.8e9),
        (4, 380, 19_341_616, 4.2e9),
        (5, 456, 30_389_784, 9.9e9),
        (6, 528, 43_040_704, 19e9),
        (7, 600, 66_347_960, 37e9),
    ],
)
def test_efficientnets_have_torchvisions_parameters_and_the_papers_flops(
    number, side, params, flops
):
    found = costs(f"efficientnet_b{number}", side)
    assert (found["params"], found["flops"]) == (params, pytest.approx(flops, rel=0.05))


def test_scaling_b0_by_name_gives_b3():
    assert costs("efficientnet_b0@depth=1.4,width=1.2", 300)["params"] == 12_233_232


@pytest.mark.parametrize(
    ("name", "side", "classes", "published"),
    [
        ("nasnet_a_cifar", 32, 10, {"params": 3.3e6}),
        ("nasnet_a_mobile", 224, 1000, {"params": 5.3e6, "flops": 564e6}),
        ("nasnet_a_large", 331, 1000, {"params": 88.9e6, "flops": 23.8e9}),
    ],
)
def test_nasnet_a_is_within_two_percent_of_the_published_figures(name, side, classes, published):
    found = costs(name, side, classes)
    assert {key: found[key] for key in published} == pytest.approx(published, rel=0.02)


def test_the_footprint_agrees_with_fvcore_and_with_a_case_by_hand():
    model = cafenet.create_model("resnet20")
    assert (
        fvcore_flops(model, torch.zeros(1, 3, 32, 32)) == footprint(model, (3, 32, 32), 2)["flops"]
    )
    layers = torch.nn.Sequential(
        torch.nn.Linear(10, 20, False), torch.nn.ReLU(), torch.nn.Linear(20, 5, False)
    )
    # The input and the hidden layer are kept for the backward pass.
    assert footprint(layers, (10,), 8)["memory"] == 4 * (8 * (10 + 20) + 3 * 300)


def random_cells(seed):
    return Cells.of(np.random.default_rng(seed).integers(DECISIONS).tolist())


def test_any_cells_stack_for_any_image_size_and_survive_both_forms():
    used = set()
    for seed in range(8):
        cells, stem, side = random_cells(seed), ("cifar", "mobile")[seed % 2], 9 + 5 * seed
        assert Cells.from_json(cells.as_json()) == Cells.from_code(cells.code()) == cells
        model = cafenet.create_model(f"nasnet@n=1,p=192,stem={stem},cells={cells.code()}", 7)
        model(torch.randn(2, 3, side, side)).sum().backward()
        assert model.classifier.out_features == 7
        assert model.stem[0].weight.grad.any()
        used |= {operation for block in cells.reduction.blocks for operation in block.operations}
    assert len(used) == len(OPERATIONS) == 13
    assert len(DECISIONS) == 50


def test_a_network_of_random_cells_is_cut_rightly():
    model = cafenet.create_model(f"nasnet@n=1,p=96,aux=true,cells={random_cells(1).code()}")
    net = assert_right_cuts(model, torch.randn(3, 3, 8, 8), seeds=[0], offset=0)
    assert net.flops(net.uniform(0.5)) < 0.5 * net.flops(net.uniform(1.0))


def test_paths_are_dropped_more_with_time_and_depth_but_never_an_identity(monkeypatch):
    rates = []
    monkeypatch.setattr(
        "cafenet.zoo.cell_layers._drop_path", lambda x, rate: rates.append(rate.item()) or x
    )
    model = cafenet.create_model("nasnet@n=1,p=48,drop_path=0.4")
    model.set_training_progress(0.5)
    model.eval()(torch.randn(2, 3, 8, 8))
    assert not rates
    model.train()(torch.randn(2, 3, 8, 8))
    # Five cells. Of ten branches, two are identities in a normal cell, and one in a reduction cell.
    assert rates == pytest.approx(np.repeat([0.04, 0.08, 0.12, 0.16, 0.2], [8, 9, 8, 9, 8]))


def test_the_auxiliary_head_adds_to_the_training_loss_only():
    model = cafenet.create_model("nasnet@n=1,p=48,aux=true")
    images = torch.randn(2, 3, 8, 8)
    labels = torch.arange(2)
    with seeded(0):
        logits, auxiliary = model(images)
    expected = F.cross_entropy(logits, labels) + 0.4 * F.cross_entropy(auxiliary, labels)
    with seeded(0):
        assert image_task(images, labels).forward(model, (images, labels)).loss == expected
    assert model.eval()(images).shape == (2, 10)


def test_searched_widths_carry_to_other_depths_and_widths():
    found = "resnet20@widths=12-4-8-16-20-40-24-28-48-56-32-72"

    def widths(name):
        blocks = cafenet.create_model(name).features[3:]
        return [block.conv1.out_channels for block in blocks], [
            block.conv2.out_channels for block in blocks
        ]

    inner = [4, 8, 16, 20, 24, 28, 48, 32, 72]
    assert widths(found) == (inner, [12] * 3 + [40] * 3 + [56] * 3)
    assert widths(f"{found}@depth=2,width=2") == (
        (2 * np.repeat(inner, 2)).tolist(),
        [24] * 6 + [80] * 6 + [112] * 6,
    )


def test_searched_widths_keep_the_shortcuts_that_a_narrow_member_gains():
    name, images = "mobilenet_v2_cifar@depth=0.25,width=0.25", torch.zeros(1, 3, 32, 32)
    net = cafenet.Supernet(cafenet.create_model(name), images)
    widths = net.sample(0)
    carried = cafenet.create_model(f"{name}@widths={'-'.join(map(str, widths.values()))}")
    assert fvcore_flops(carried, images) == net.flops(widths)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"b1": {"add": ["sep4(cur)", "sep3(prev)"]}}, "b1 of the normal cell has 'sep4'"),
        ({"b2": {"add": ["sep3(b2)", "sep3(prev)"]}}, "takes cur, prev, b1"),
        ({"b3": "sep3(cur)"}, "must look like"),
        ({"b3": {"add": ["sep3(cur)", "prev"]}}, "must look like"),
        ({"ouput": []}, "Did you mean 'output'"),
        ({"output": ["b1", "b2", "b3", "b5"]}, "nothing reads b4"),
    ],
)
def test_a_faulty_file_of_cells_names_its_fault(tmp_path, change, cause):
    content = NASNET_A.as_json()
    content["normal"] |= change
    (tmp_path / "cells.json").write_text(json.dumps(content))
    with pytest.raises(cafenet.InputError, match=cause):
        cafenet.create_model("cells.json")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("resnet20@dept=2", "Did you mean 'depth'"),
        ("resnet20@n=2", "no option"),
        ("resnet20@depth=0", "above 0"),
        ("resnet20@depth=1,5", "decimals as 1.5"),
        ("nasnet@widths=8-8@p=96", "cannot follow searched widths"),
        ("resnet20@5@5", "at most 16"),
        ("resnet20@widths=8-8", "12 width groups"),
        ("nasnet@n=many", "n should be a valid integer"),
        ("nasnet@cells=abc", "no code of cells"),
    ],
)
def test_a_faulty_name_says_which_part(name, cause):
    with pytest.raises(cafenet.InputError, match=cause):
        cafenet.create_model(name)
