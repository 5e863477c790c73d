import torch
from torch import nn

from cafenet.methods.pruning import Pruning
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
