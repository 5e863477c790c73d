import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Bernoulli, Categorical, kl_divergence

from cafenet.tasks.distillation import distillation_loss, feature_loss


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim", "void"),
    [((6, 4), 1, -100), ((3, 4, 4), 2, -100), ((3, 4, 4, 5), 1, 255), ((3, 4, 2, 5), 1, 4)],
    ids=["classes", "tokens", "masks", "masks with a void class"],
)
def test_classes_are_compared_wherever_a_label_counts(shape, dim, void, in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr("cafenet.tasks.distillation._MOST_LOGITS", 10)
    outputs, targets = torch.randn(shape, requires_grad=True), torch.randn(shape)
    labels = targets.argmax(dim).where(torch.rand(targets.argmax(dim).shape) < 0.6, void)
    taught, own = (Categorical(logits=each.movedim(dim, -1) / 2) for each in (targets, outputs))
    expected = 4 * kl_divergence(taught, own)[labels != void].mean()
    loss = distillation_loss(outputs, targets, labels, 2.0, dim)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, outputs) for each in (loss, expected)))


def test_a_single_output_is_a_yes_or_no_or_else_a_number():
    outputs, targets = torch.randn(2, 8, 1)
    binary = kl_divergence(Bernoulli(logits=targets), Bernoulli(logits=outputs)).mean()
    torch.testing.assert_close(
        distillation_loss(outputs, targets, torch.arange(8.0) % 2, 1, None), binary
    )
    loss = distillation_loss(outputs, targets, torch.randn(8, 1), 2.0, None)
    torch.testing.assert_close(loss, F.mse_loss(outputs, targets))


def test_features_are_compared_by_direction_wherever_a_label_counts():
    (features, targets), labels = torch.randn(2, 4, 6, 8), torch.randint(3, (4, 6))
    labels[:, 4:], features[:, 4:], targets[:, 4:] = -100, 1e3, -1e6
    expected = 2 - 2 * F.cosine_similarity(features[:, :4], targets[:, :4], dim=-1).mean()
    one_is_strong = torch.tensor([30.0, 1, 1, 1]).view(4, 1, 1)
    for scale in (1e-3, 50, one_is_strong):
        loss = feature_loss(3 * scale * features, scale * targets, labels, classes=3)
        torch.testing.assert_close(loss, expected)


def test_all_features_count_where_labels_have_another_shape():
    features, targets = torch.randn(2, 4, 6, 8)
    loss = feature_loss(features, targets, torch.full((4, 12), -100), classes=3)
    torch.testing.assert_close(loss, 2 - 2 * F.cosine_similarity(features, targets, dim=-1).mean())


@pytest.mark.parametrize(
    ("target", "label"), [(0.0, 0), (1.0, -100)], ids=["dead targets", "only padding"]
)
def test_features_with_nothing_to_follow_are_not_pulled(target, label):
    features = torch.tensor([[0.0, 0], [3, 4]], requires_grad=True)
    feature_loss(features, torch.full((2, 2), target), torch.full((2,), label), 3).backward()
    torch.testing.assert_close(features.grad, torch.zeros(2, 2))


@pytest.mark.parametrize("length", [0.0, 1e-9])
def test_faint_features_get_a_bounded_gradient(length):
    features, targets = torch.tensor([[length, 0]], requires_grad=True), torch.tensor([[0, 1.0]])
    feature_loss(features, targets, torch.tensor([0]), classes=3).backward()
    torch.testing.assert_close(features.grad, torch.tensor([[0, -200.0]]), atol=1e-3, rtol=0)
