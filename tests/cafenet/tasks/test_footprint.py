import pytest
import torch
from torch import nn

import cafenet
from cafenet.errors import InputError
from cafenet.methods.pruning import Pruning
from cafenet.tasks.dry_run import working_copy
from cafenet.tasks.footprint import check_memory
from supernet.widened import as_stored
from tests.support import blobs, mlp, shrink


def seen_by_the_cut(monkeypatch, model, **options):
    """The working model's first matrix, the size of a pass with gradients, and the result."""
    seen, measure = [], Pruning.measure

    def noting(self, net, stage):
        seen.append((net.model[0].weight.data_ptr(), self.task.probes()[0].examples))
        measure(self, net, stage)

    monkeypatch.setattr(Pruning, "measure", noting)
    result = shrink(model, blobs(), **options)
    return *seen[0], result


def test_without_training_weights_are_shared_and_the_result_has_its_own(monkeypatch):
    model = mlp(8, 32, 3)
    before = [each.clone() for each in model.parameters()]
    assert seen_by_the_cut(monkeypatch, model, epochs=1)[0] != model[0].weight.data_ptr()
    address, _, result = seen_by_the_cut(monkeypatch, model, epochs=0)
    assert address == model[0].weight.data_ptr()
    for parameter in result.model.parameters():
        parameter.detach().zero_()
    torch.testing.assert_close(list(model.parameters()), before)


def test_a_model_that_changes_its_weights_in_train_mode_is_copied(monkeypatch):
    class Fading(nn.Linear):
        def forward(self, x):
            if self.training:
                self.weight.data.mul_(0.99)
            return super().forward(x)

    model = nn.Sequential(Fading(8, 32), nn.ReLU(), nn.Linear(32, 3)).eval()
    before = model[0].weight.clone()
    seen_by_the_cut(monkeypatch, model, epochs=0)
    assert model[0].weight.equal(before)


def test_large_batches_are_split_and_give_the_same_cut(monkeypatch):
    model = mlp(8, 32, 32, 3)
    _, whole, usual = seen_by_the_cut(monkeypatch, model, epochs=0)
    monkeypatch.setattr("cafenet.tasks.footprint._MOST_OUTPUT_BYTES", 3000)
    _, piece, split = seen_by_the_cut(monkeypatch, model, epochs=0)
    assert piece < whole / 2
    assert split.small.widths == usual.small.widths


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_without_training_16_bit_weights_are_not_widened_and_lose_nothing_by_that(
    monkeypatch, dtype
):
    model, seen, measure = mlp(8, 64, 64, 3).to(dtype), [], Pruning.measure

    def noting(self, net, stage):
        seen.append(as_stored(net.model[2].weight).data_ptr())
        measure(self, net, stage)

    monkeypatch.setattr(Pruning, "measure", noting)
    train = [(inputs.to(dtype), labels) for inputs, labels in blobs()]
    small = shrink(model, train, epochs=0).model
    assert seen == [model[2].weight.data_ptr()]
    assert {(type(each), each.dtype) for each in small.parameters()} == {(nn.Parameter, dtype)}
    exact = shrink(model.float(), [(x.float(), labels) for x, labels in train], epochs=0).model
    inputs = train[0][0]
    torch.testing.assert_close(small(inputs).float(), exact(inputs.float()), atol=0.02, rtol=0)


def test_a_model_that_cannot_fit_is_refused_before_it_runs_with_what_it_needs(monkeypatch):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(20_000, 25_000, bias=False, device="meta"))
    # Half a billion weights, which take no room here.
    model[1].weight = nn.Parameter(torch.zeros(()).expand(25_000, 20_000))
    monkeypatch.setattr("cafenet.tasks.footprint.free_bytes", lambda device: 2e9)
    with pytest.raises(InputError, match=r"least 6.0 GB .* 2.0 GB are free. With epochs=0 .* 1.0"):
        check_memory(model, torch.device("cpu"), trains=True)
    check_memory(model, torch.device("cpu"), trains=False)
    monkeypatch.setattr("cafenet.tasks.footprint.free_bytes", lambda device: 100)
    with pytest.raises(InputError, match="needs at least"):
        shrink(mlp(8, 32, 3), blobs(), epochs=0)


def test_what_is_extracted_of_widened_weights_is_a_plain_model():
    model = working_copy(mlp(8, 32, 3).bfloat16(), torch.device("cpu"), shares=True)
    net = cafenet.Supernet(model, torch.zeros(2, 8), shares=True)
    small = net.extract(net.uniform(0.5)).bfloat16()
    assert small(torch.zeros(2, 8).bfloat16()).dtype == torch.bfloat16
