"""What the outputs and the metric mean is measured, and not taken from shapes or names."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import cafenet
from cafenet.tasks.data_file import UserData
from cafenet.tasks.dry_run import stored_evaluator
from cafenet.tasks.outputs import Outputs
from tests.cafenet.tasks.support import fitted, task_of
from tests.cafenet.tasks.test_metrics import language_model, text
from tests.support import blobs, mlp


def mixup(model, batch):
    (inputs, labels), share = batch, random.random()
    logits = model(share * inputs + (1 - share) * inputs.flip(0))
    return share * F.cross_entropy(logits, labels) + (1 - share) * F.cross_entropy(
        logits, labels.flip(0)
    )


HEAD = nn.Linear(16, 3)
LOSSES = {
    "smoothed": ("classes", 3, nn.CrossEntropyLoss(label_smoothing=0.3)),
    "hinge": ("classes", 3, nn.MultiMarginLoss()),
    "squares": ("classes", 3, lambda out, y: F.mse_loss(out, F.one_hot(y, 3).float())),
    "head in the loss": ("values", 16, lambda out, y: F.cross_entropy(HEAD(out), y)),
    "labels from 1": ("values", 4, lambda out, y: F.cross_entropy(out, y + 1)),
    "pairs": ("values", 16, lambda out, y: (out @ out.T * (y != y[:, None])).mean()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_outputs_are_classes_only_where_the_loss_treats_them_so(name):
    kind, width, loss = LOSSES[name]
    task = task_of(mlp(8, 16, width), blobs(), loss=loss)
    assert (task.outputs.kind, task.is_accuracy) == (kind, kind == "classes")


def test_mixup_still_has_classes():
    with pytest.warns(UserWarning, match="at random"):
        assert task_of(mlp(8, 16, 3), blobs(), batch_loss=mixup).is_accuracy


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("binary", F.binary_cross_entropy_with_logits),
        ("values", F.mse_loss),
        ("values", F.binary_cross_entropy),
    ],
)
def test_labels_of_0_and_1_make_logits_only_under_a_loss_of_logits(kind, loss):
    model = nn.Sequential(mlp(8, 16, 1), nn.Sigmoid())
    train = [(x, (y[:, None] == 0).float()) for x, y in blobs()]
    assert task_of(model, train, loss=loss).outputs.kind == kind


def test_a_class_that_the_loss_ignores_is_not_scored():
    model = fitted(mlp(8, 16, 3), blobs(), loss := nn.CrossEntropyLoss(ignore_index=0))
    inputs, labels = map(torch.cat, zip(*blobs(), strict=True))
    right = (model(inputs).argmax(1) == labels)[labels != 0].float().mean().item()
    assert task_of(model, blobs(), loss=loss).original_metric == pytest.approx(100 * right)


@pytest.mark.parametrize("shift", [0, 1])
def test_the_shift_is_that_of_the_users_loss(shift):
    def loss(logits, labels):
        return F.cross_entropy(logits[:, : 5 - shift].mT, labels[:, shift:])

    tokens = torch.randint(5, (8, 5))
    outputs = task_of(nn.Embedding(5, 5), [(tokens, tokens)], loss=loss).outputs
    assert (outputs.class_dim, outputs.shift) == (2, shift)
    assert torch.equal(outputs.labels((tokens, tokens))[:, : 5 - shift], tokens[:, shift:])
    assert outputs.counted(torch.zeros(8, 5, 5), (tokens, tokens)).sum() == 8 * (5 - shift)


def test_torchmetrics_get_the_next_token_as_each_documents_it():
    model, batches = language_model(), text()
    logits = torch.cat([model(**each).logits[:, :-1].flatten(0, 1) for each in batches])
    labels = torch.cat([each["labels"][:, 1:].flatten() for each in batches])
    perplexity = F.cross_entropy(logits, labels).exp()
    top = (logits.topk(8).indices == labels[:, None]).any(1)[labels != -100].float().mean()
    for metric, expected, is_higher_better in (
        (torchmetrics.text.Perplexity(), perplexity, False),
        (-torchmetrics.text.Perplexity(ignore_index=-100), -perplexity, True),
        (torchmetrics.Accuracy("multiclass", num_classes=20, top_k=8), top, True),
    ):
        task = task_of(model, batches, metric=metric)
        assert task.original_metric == pytest.approx(expected.item(), rel=1e-4)
        assert task.higher_is_better == is_higher_better


def test_a_binary_metric_takes_two_logits_and_may_have_served_in_training():
    model, metric = mlp(8, 16, 2), torchmetrics.AUROC("binary")
    inputs, labels = torch.randn(64, 8), torch.arange(64) % 2
    expected = metric(model(inputs).softmax(1)[:, 1], labels).item()
    assert task_of(model, [(inputs, labels)], metric=metric).original_metric == pytest.approx(
        expected
    )


def test_stored_outputs_give_the_same_metric_without_gradients():
    task = task_of(model := language_model(), text())
    facts = json.loads(json.dumps(task.facts()))
    assert Outputs.from_stored(facts) == task.outputs
    for stored in (facts, {"head": 0, "class_dims": [2], "needs_train_mode": False}):
        evaluator = stored_evaluator(model, task.val, UserData(), stored)
        assert evaluator(model) == pytest.approx(task.original_metric)


class Noisy(nn.Module):
    def forward(self, inputs):
        return inputs + torch.randn_like(inputs) if self.training else inputs


class Decoding(nn.Module):
    def __init__(self, decode):
        super().__init__()
        self.decode, self.body = (
            decode,
            mlp(8, 16, 3).insert(1, Noisy()).insert(1, nn.BatchNorm1d(16)),
        )

    def forward(self, inputs):
        logits = self.body(F.dropout(inputs, 0.5, self.training and not self.decode))
        return logits if self.training or not self.decode else self.decode(logits)


@pytest.mark.parametrize("decode", [None, lambda x: x.softmax(1), lambda x: (x.argmax(1), x)])
def test_the_quiet_mode_gives_the_outputs_of_training_without_its_noise(decode):
    model, (inputs, _) = Decoding(decode), blobs()[0]
    expected = model.eval().body(inputs)

    def loss(outputs, labels):
        return F.cross_entropy(outputs[1] if isinstance(outputs, tuple) else outputs, labels)

    task = task_of(model, blobs(), loss=loss)
    assert task.outputs.mode == ("train" if decode else "eval")
    torch.testing.assert_close(task.outputs.prediction(task.eval_mode(model)(inputs)), expected)


def error_rate(outputs, labels):
    return (outputs.argmax(1) != labels).float().mean()


@pytest.mark.parametrize("sign", [1, -1])
def test_the_direction_of_a_metric_is_found(sign):
    def evaluate(model, batches):
        return sum(sign * error_rate(model(x), y) for x, y in batches)

    def distance(outputs, labels):
        return sign * F.l1_loss(outputs, labels)

    values = [(x, x[:, :3]) for x, _ in blobs()]
    tasks = [
        task_of(fitted(mlp(8, 16, 3), blobs()), blobs(), evaluate=evaluate),
        task_of(
            mlp(8, 16, 3), blobs(), metric=lambda *both: sign * error_rate(*both), is_trained=False
        ),
        task_of(mlp(8, 16, 3), values, loss=F.mse_loss, metric=distance),
        task_of(mlp(8, 16, 3), blobs(), evaluate=evaluate, is_trained=False),
    ]
    assert [each.higher_is_better for each in tasks] == [sign < 0] * 4


def test_the_range_of_a_metric_is_what_the_model_has_learnt():
    task = task_of(fitted(mlp(8, 32, 3), blobs()), blobs(), metric=error_rate)
    assert task.original_metric + 0.3 < task.damaged_metric() <= 1


@pytest.mark.parametrize("is_trained", [False, True])
def test_an_evaluate_that_measures_another_model_is_refused(is_trained):
    model = fitted(mlp(8, 16, 3), blobs()) if is_trained else mlp(8, 16, 3)

    def evaluate(net, batches):
        device = net[0].weight.device if is_trained else "cpu"
        return sum(error_rate(model(x.to(device)), y) for x, y in batches)

    with pytest.raises(cafenet.InputError, match="must measure what it is given"):
        task_of(model, blobs(), evaluate=evaluate, is_trained=is_trained)


def test_a_denoiser_has_its_loss_as_metric_and_all_of_its_calls():
    model = nn.Bilinear(8, 1, 8)

    def batch_loss(model, batch):
        noise, step = torch.randn_like(batch[0]), torch.rand(len(batch[0]), 1)
        return sum(F.mse_loss(model(batch[0] + noise * n, step), noise) for n in (0, 1))

    task = task_of(model, blobs(), batch_loss=batch_loss)
    assert task.metric_name == "negative loss"
    clean, noisy = task.calls(model, blobs()[0])
    assert torch.equal(clean.args[0], blobs()[0][0])
    assert not torch.equal(noisy.args[0], clean.args[0])


def test_values_on_given_batches_are_of_one_set_and_leave_the_modes_alone():
    model, batches = mlp(8, 16, 3), blobs(37)
    inputs, labels = map(torch.cat, zip(*batches, strict=True))
    task = task_of(model, batches).on(label_smoothing=0.2)
    expected = F.cross_entropy(model(inputs), labels, label_smoothing=0.2).item()
    assert task.loss_on(model.train(), batches) == pytest.approx(expected)
    assert task.metric_on(model, batches) == pytest.approx(
        100 - 100 * error_rate(model(inputs), labels).item()
    )
    assert model.training


def test_one_hot_labels_under_a_softmax_are_no_yes_or_no():
    train = [(inputs, F.one_hot(labels, 3).float()) for inputs, labels in blobs()]
    assert task_of(mlp(8, 16, 3), train, loss=F.cross_entropy).outputs.kind == "values"


@pytest.mark.parametrize(("void", "dtype"), [(255, torch.uint8), (0, torch.long), (-1, torch.long)])
def test_a_batch_of_void_pixels_has_no_loss(void, dtype):
    def loss(logits, masks):
        return F.cross_entropy(logits, masks.long(), ignore_index=void)

    images, masks = torch.randn(4, 2, 5, 5), torch.randint(1, 3, (4, 5, 5), dtype=dtype)
    train = [(images, torch.full_like(masks, void)), (images, masks)]
    task = task_of(nn.Conv2d(2, 3, 1), train, loss=loss)
    assert task.outputs.class_dim == 1
    assert task.forward(task.model, train[0]).loss == 0


def test_a_metric_that_one_damage_may_leave_perfect_is_no_constant():
    model = fitted(mlp(8, 16, 3), blobs())
    measured = []

    def miss_rate(own, batches):
        inputs, labels = next(iter(batches))
        measured.append(float((own(inputs).argmax(1) != labels).float().mean()))
        return measured[0] if len(measured) <= 3 else measured[-1]

    assert not task_of(model, blobs(), evaluate=miss_rate).higher_is_better


def test_a_metric_that_ignores_new_weights_is_refused():
    with pytest.raises(cafenet.InputError, match="learnt the answers"):
        task_of(mlp(8, 16, 3), blobs(), is_trained=False, metric=lambda _, y: y.float().mean())


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_nan_is_blamed_on_the_data_unless_the_model_fills_it_in(split):
    model, data = mlp(8, 16, 3), {"train": blobs(), "val": blobs()}
    data[split][0][0][0, 0] = torch.nan
    with pytest.raises(cafenet.InputError, match=f"`{split}` holds a NaN"):
        task_of(model, **data)
    model.register_forward_pre_hook(lambda _, args: args[0].nan_to_num())
    assert task_of(model, **data).original_metric >= 0


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("reads_its_own_set", [False, True])
def test_a_model_with_little_to_lose_still_shows_the_direction(sign, reads_its_own_set):
    train = [(inputs, inputs[:, :1]) for inputs in torch.randn(8, 16, 8)]

    def error(model, batches):
        batches = train if reads_its_own_set else batches
        return sign * sum(F.l1_loss(model(inputs), labels) for inputs, labels in batches)

    task = task_of(mlp(8, 16, 1), train, loss=F.mse_loss, evaluate=error)
    assert task.higher_is_better == (sign < 0)


def test_rows_of_targets_are_mixed_if_a_column_is_sorted():
    inputs = torch.randn(256, 8)
    for rows, is_sorted in ((inputs, False), (inputs[inputs[:, 1].argsort()], True)):
        train = [(each, each[:, :3]) for each in rows.split(16)]
        task = task_of(mlp(8, 16, 3), train, loss=F.mse_loss)
        assert task.calibrator.is_sorted == is_sorted
        assert next(task.training_batches(0, 0, (0, 1)))[1][:, 1].std() > 0.5
