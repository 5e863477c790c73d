"""Models with a block or a resolution that can go at no loss. The engine must find it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import cafenet
from cafenet.engine.writer import RunWriter
from tests.cafenet.methods.shrink.test_planted_optima import error, regression_of
from tests.supernet.test_depth import Adding, Stacked, in_turn
from tests.support import batches_of, chain, read_json, shrink

REGRESSION = {"loss": F.mse_loss, "epochs": 0}


def with_an_idle_block(idle):
    model = Stacked(in_turn)
    for parameter in model.blocks[idle].down.parameters():
        parameter.data *= 1e-3
    return model


@pytest.mark.parametrize("idle", [0, 1, 2])
def test_the_block_that_adds_least_goes(idle):
    model, inputs = with_an_idle_block(idle), torch.randn(256, 8)
    options = REGRESSION | {"budget": "71%", "dimensions": ["depth"]}
    result = shrink(model, regression_of(model, inputs), **options)
    assert result.small.widths == {f"blocks.{at}": at != idle for at in range(3)}
    assert len(result.model.blocks) == 2
    assert error(result.model, model, inputs) < 1e-2


@pytest.mark.parametrize("stages", [1, 3])
def test_no_block_goes_that_would_leave_much_of_the_budget_unused(stages, monkeypatch):
    model = Stacked(in_turn, [Adding()])
    monkeypatch.setattr("cafenet.methods.descent.saliency_weights", lambda *_: {"depth": 0})
    train, settings = regression_of(model, torch.randn(256, 8)), {"shrink.stages": stages}
    result = shrink(model, train, budget="45%", settings=settings, loss=F.mse_loss)
    assert 0.4 < result.small.flops / result.original.flops <= 0.45


def test_with_training_a_mild_cut_is_slower_to_drop_a_block():
    def kept_blocks(scale, epochs):
        torch.manual_seed(0)
        model = Stacked(in_turn)
        for parameter in model.blocks[1].down.parameters():
            parameter.data *= scale
        train, settings = regression_of(model, torch.randn(256, 8)), {"shrink.depth_weight": 0.3}
        options = REGRESSION | {"budget": "71%", "epochs": epochs, "settings": settings}
        return len(shrink(model, train, **options).model.blocks)

    scales = [0.6**power for power in range(2, 10)]
    untrained, trained = ([kept_blocks(each, epochs) for each in scales] for epochs in (0, 1))
    assert sum(trained) > sum(untrained)
    assert trained[-1] == 2


def test_a_block_that_dwarfs_its_input_stays_though_a_norm_hides_it_from_the_gradient():
    blocks = [Adding(), Adding()]
    model = Stacked(lambda self, x: F.layer_norm(in_turn(self, x), [8]), blocks)
    for block, scale in zip(blocks, (0.1, 1000), strict=True):
        for parameter in block.down.parameters():
            parameter.data *= scale
    options = REGRESSION | {"budget": "60%", "dimensions": ["depth"]}
    result = shrink(model, regression_of(model, torch.randn(256, 8)), **options)
    assert result.small.widths == {"blocks.0": 0, "blocks.1": 1}


def test_where_every_block_has_dead_channels_those_go_and_no_block():
    model, inputs = Stacked(in_turn), torch.randn(256, 8)
    for block in model.blocks:
        block.down.weight.data[:, ::2] = 0
    result = shrink(model, regression_of(model, inputs), budget="56%", **REGRESSION)
    assert [block.up.out_features for block in result.model.blocks] == [8, 8, 8]
    assert error(result.model, model, inputs) < 1e-4


def test_a_run_that_has_dropped_a_block_resumes_to_the_same_weights(monkeypatch):
    model = with_an_idle_block(1)
    train = regression_of(model, torch.randn(64, 8))
    options = {"loss": F.mse_loss, "budget": "41%", "epochs": 4, "dimensions": ["depth"]}
    whole, save = shrink(model, train, **options), RunWriter.save_checkpoint

    def killed(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "save_checkpoint", killed)
        with pytest.raises(KeyboardInterrupt):
            shrink(model, train, out="run", **options)
    assert_close(
        shrink(model, train, out="run", **options).model.state_dict(), whole.model.state_dict()
    )
    assert_close(cafenet.load("run", model).state_dict(), whole.model.state_dict())
    assert len(whole.model.blocks) == 1


@pytest.mark.parametrize("is_smooth", [True, False])
def test_the_resolution_falls_only_where_the_images_have_no_detail(is_smooth):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)
    )
    model[4].weight.data[:, ::2] *= 1 if is_smooth else 1e-3
    images = torch.randn(64, 3, 1, 1) + (not is_smooth) * 3 * torch.randn(64, 3, 16, 16)
    options = REGRESSION | {"dimensions": ["width", "resolution"], "budget": "60%"}
    result = shrink(model, regression_of(model, images), out="run", **options)
    height = result.small.widths["resolution"]
    assert (height < 16, result.model[0].out_channels) == (is_smooth, 32 if is_smooth else 16)
    assert read_json("run/result.json")["searched"]["input_shape"] == [3, height, height]
    with torch.no_grad():
        assert_close(result.model(images[..., :height, :height]), model(images), atol=0.01, rtol=0)


def test_without_a_request_the_resolution_stays():
    train = batches_of(torch.ones(8, 3, 16, 16) * torch.randn(8, 3, 1, 1), torch.arange(8) % 3)
    assert "resolution" not in shrink(chain(3, 16, 16), train, epochs=0).small.widths


def test_a_result_that_its_user_has_extended_is_shrunk_again_and_read_back():
    model, inputs = Stacked(in_turn), torch.randn(16, 8)
    net = cafenet.Supernet(model, inputs, dimensions=["depth"])
    edited = net.extract(net.uniform(1.0) | {"blocks.0": 0})
    edited.blocks.append(Adding())
    options = REGRESSION | {"budget": "71%", "dimensions": ["depth"], "out": "run"}
    result = shrink(edited, regression_of(edited, inputs), **options)
    assert_close(cafenet.load("run", edited)(inputs), result.model(inputs))
