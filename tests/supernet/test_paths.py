"""Whatever a model runs, in any call and however it is wrapped, still works after a cut."""

import copy
import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cafenet
from supernet.pruning.importance import Probe
from supernet.pruning.refit import refit
from supernet.pruning.saliency import estimate_saliency
from supernet.routes import routed, set_route
from supernet.tensors import Inputs
from tests.support import shrink

ROWS = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))


class Branching(nn.Module):
    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring, self.trunk, self.head = wiring, nn.Linear(3, 32), nn.Linear(32, 2)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x, *more):
        return self.wiring(self, self.trunk(x), *more)

    def embed(self, x):
        return self.other(self.trunk(x))


def two_heads():
    return Branching(lambda m, x, task: (m.other if task else m.head)(x), other=nn.Linear(32, 5))


def halved(model, example, **options):
    with warnings.catch_warnings(action="error"):
        net = cafenet.Supernet(model.eval(), example, **options)
    return net.extract(net.uniform(0.5))


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_a_head_that_only_a_later_call_takes_is_cut_along(kind):
    calls = [(ROWS, kind(task)) for task in (0, 0, 1)]
    small = halved(two_heads(), calls[0], more_inputs=calls)
    assert small.other.weight.shape == (5, 16)


@pytest.mark.parametrize("kind", [bool, torch.tensor])
def test_a_call_that_skips_a_layer_ties_the_widths_around_it(kind):
    model = Branching(lambda m, x, skips: m.head(x if skips else m.a(x)), a=nn.Linear(32, 32))
    net = cafenet.Supernet(model, (ROWS, kind(False)), more_inputs=[(ROWS, kind(True))])
    assert [group.layers for group in net.groups] == [("trunk", "a")]


def test_a_layer_that_only_some_values_reach_is_found():
    model = Branching(lambda m, x: (m.a if x.abs().max() > 50 else m.head)(x), a=nn.Linear(32, 2))
    calls = [ROWS, ROWS / 2, torch.cat([ROWS[:-1], 1000 * ROWS[-1:]])]
    assert halved(model, ROWS, more_inputs=calls).a.in_features == 16


def test_calls_that_can_take_no_other_path_are_not_run():
    runs = []
    model = Branching(lambda m, x: runs.append(len(x)) or m.head(x))
    cafenet.Supernet(model, ROWS)
    alone = len(runs)
    cafenet.Supernet(model, ROWS, more_inputs=[ROWS] * 5)
    assert len(runs) == 2 * alone


def test_a_method_that_only_the_loss_calls_still_works():
    def batch_loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + model.embed(batch[0]).square().mean()

    layers = {"a": nn.Linear(32, 32), "other": nn.Linear(32, 5)}
    model, data = Branching(lambda m, x: m.head(m.a(x)), **layers), [(ROWS, ROWS[:, :2].argmax(1))]
    result = shrink(model, data, budget="60%", epochs=1, batch_loss=batch_loss)
    assert result.model.embed(ROWS).shape == (64, 5)


def test_a_layer_that_nothing_runs_is_named():
    model = two_heads()
    model.spare = nn.Sequential(nn.Linear(32, 4), nn.Linear(4, 4))
    with pytest.warns(UserWarning, match=r"runs other, spare\."):
        cafenet.Supernet(model, (ROWS, 0))


def refitted(model, calls):
    net = cafenet.Supernet(model.eval(), calls[0], 0, more_inputs=calls)
    probes = [Probe(lambda m, call=call: m(*call).float().square().mean(), 64) for call in calls]
    estimates, widths = estimate_saliency(net, iter(probes)), net.uniform(0.25)
    narrow, cut = net.narrowed(net.width.atoms(widths, 0), widths)
    refit(net, narrow, cut, probes, estimates.importance.counted, passes=1)
    return narrow.model


def test_each_head_is_refitted_on_the_batches_that_take_it():
    model, calls = two_heads(), [(ROWS, 0), (ROWS, 1)]
    small = refitted(model, calls)
    for call in calls:
        assert_close(small(*call), model(*call), atol=0.02, rtol=0)


def test_a_forward_under_its_own_autocast_is_refitted():
    model = two_heads()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    small = refitted(model, [(ROWS, 0), (ROWS, 1)])
    assert_close(small(ROWS, 0), model(ROWS, 0), atol=0.05, rtol=0)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x
        with torch.no_grad():
            return block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            ctx.block(x).backward(gradient)
        return None, x.grad


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "call",
    [
        Recomputed.apply,
        lambda block, x: checkpoint(block, x, use_reentrant=True),
        lambda block, x: checkpoint(block, x, use_reentrant=False),
    ],
)
def test_a_checkpoint_changes_no_channels_importance(call):
    block = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 32), nn.ReLU(inplace=True))
    plain = Branching(lambda m, x: m.head(x + m.block(x)), block=block).eval()
    saving = copy.deepcopy(plain)
    saving.wiring = lambda m, x: m.head(x + call(m.block, x))
    probes = [Probe(lambda model: model(ROWS).square().mean(), 64)] * 2
    expected, actual = (
        estimate_saliency(cafenet.Supernet(each, ROWS), probes).importance.saliency
        for each in (plain, saving)
    )
    assert expected[1:].all()
    assert_close(actual, expected)


def test_routes_nest_and_leave_the_module_as_it_was():
    def marking(mark):
        return lambda forward, text: forward(text + mark)

    module = nn.Identity()
    set_route(module, marking("c"))
    with routed(module, marking("b")):
        earlier = module.forward
        with routed(module, marking("a")):
            assert (module(""), earlier("")) == ("abc", "bc")
            assert list(inspect.signature(module.forward).parameters) == ["input"]
    set_route(module, None)
    assert "forward" not in vars(module)


def test_offloaded_weights_are_refused():
    model = two_heads()
    model.other.to("meta")
    with pytest.raises(ValueError, match=r"other\.weight is offloaded"):
        cafenet.Supernet(model, Inputs((ROWS, 0), {}))
