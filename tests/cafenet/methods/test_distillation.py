import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import cafenet
from cafenet.errors import InputError
from cafenet.methods import distillation
from cafenet.methods.distillation import DistillingStep, HiddenState, direction_error, output_error
from cafenet.tasks.batch import Forward
from cafenet.tasks.outputs import Outputs
from tests.supernet.test_transformers import FAMILIES, TOKENS, build, logits
from tests.support import batches_of, blobs, mlp, shrink

ALWAYS = {"shrink.distill_on": "all"}


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def residual_classifier():
    blocks = [Residual(*mlp(16, 32, 16)) for _ in range(2)]
    return nn.Sequential(nn.Linear(8, 16), *blocks, nn.Linear(16, 3)).eval()


def labelled_by(model, count=256):
    inputs = torch.randn(count, 8)
    return batches_of(inputs, model(inputs).argmax(dim=1))


def step_for(student, teacher, loss, states=(), threshold=None, share=0.5):
    """`loss(model, batch)` is the whole task."""
    task = SimpleNamespace(
        forward=lambda model, batch: Forward(loss(model, batch), None), outputs=Outputs("values")
    )
    return DistillingStep(student, teacher, task, share, 2.0, states, threshold)


def block_states(model, inputs, width, weight=1.0):
    found = cafenet.Supernet(model, inputs).found.block_outputs
    return [HiddenState(each.block, False, each.dim, torch.arange(width), weight) for each in found]


@pytest.fixture
def lessons(monkeypatch):
    """Whether each step of the training asked the original."""
    asked, prepare = [], DistillingStep.prepare

    def noting(step, *arguments):
        prepared = prepare(step, *arguments)
        if step.threshold is not None:
            asked.append(prepared[1])
        return prepared

    monkeypatch.setattr(DistillingStep, "prepare", noting)
    return asked


@pytest.fixture
def losses(monkeypatch):
    """Of each step."""
    seen, call = [], DistillingStep.__call__
    monkeypatch.setattr(
        DistillingStep, "__call__", lambda *each: seen.append(call(*each)) or seen[-1]
    )
    return seen


# The outputs


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim", "void"),
    [((6, 4), 1, -100), ((3, 4, 4), 2, -100), ((3, 4, 4, 5), 1, 255), ((3, 4, 2, 5), 1, 4)],
    ids=["classes", "tokens", "masks", "masks with a void class"],
)
def test_classes_are_compared_wherever_a_label_counts(shape, dim, void, in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr("cafenet.tasks.outputs._MOST_LOGITS", 10)
    own, wanted = torch.randn(shape, requires_grad=True), torch.randn(shape)
    labels = wanted.argmax(dim).where(torch.rand(wanted.argmax(dim).shape) < 0.6, void)
    pair = (Categorical(logits=each.movedim(dim, -1) / 2) for each in (wanted, own))
    expected = 4 * kl_divergence(*pair)[labels != void].mean()
    error = output_error(own, wanted, None, (None, labels), Outputs("classes", class_dim=dim), 2.0)
    assert_close(error, expected)
    assert_close(*(torch.autograd.grad(each, own) for each in (error, expected)))


def test_a_class_that_is_ruled_out_adds_nothing():
    (own, wanted), outputs = torch.randn(2, 4, 3), Outputs("classes", class_dim=1)
    masked = [F.pad(each, (0, 1), value=-torch.inf).requires_grad_() for each in (own, wanted)]
    batch = (None, torch.arange(4) % 3)
    error = output_error(masked[0], masked[1].detach(), None, batch, outputs, 2.0)
    assert_close(error, output_error(own, wanted, None, batch, outputs, 2.0))
    assert torch.autograd.grad(error, masked[0])[0].isfinite().all()


def test_other_outputs_are_compared_only_where_the_loss_reads_them():
    own, wanted, labels = torch.randn(8, 5, requires_grad=True), *torch.randn(2, 8, 5)
    read = torch.rand(8, 5) < 0.5

    def error(kind, labels):
        return output_error(own, wanted, own[read].exp().sum(), (None, labels), Outputs(kind), 1.0)

    binary = kl_divergence(Bernoulli(logits=wanted), Bernoulli(logits=own))[read].mean()
    squared = F.mse_loss(own[read], wanted[read])
    assert_close(error("binary", labels > 0), binary)
    assert_close(error("values", labels), squared)
    assert_close(error("values", None), squared / wanted[read].square().mean())


def test_a_causal_model_is_distilled_one_position_before_its_labels():
    transformers, pulled = pytest.importorskip("transformers"), []
    config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)

    def note(layer, args, scores):
        if layer.training and scores.requires_grad:
            scores.register_hook(lambda gradient: pulled.append(gradient.any(dim=2).any(dim=0)))

    model.lm_head.register_forward_hook(note)
    tokens = torch.randint(30, (8, 6))
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(6) != 3, -100)}
    shrink(model, [batch], budget="70%", settings={"shrink.distill": 1.0})
    assert pulled[-1].nonzero().tolist() == [[2]]


def test_the_original_teaches_what_it_gives_in_train_mode_but_without_dropout(losses):
    class Decoding(nn.Sequential):
        def forward(self, inputs):
            offsets = super().forward(inputs)
            return offsets if self.training else 10 * offsets + 5

    def batch_loss(model, batch):
        outputs = model(batch[0])
        return F.mse_loss(outputs if model.training else (outputs - 5) / 10, batch[1])

    original, inputs = Decoding(*mlp(8, 64, 2), nn.Dropout(0.9)).eval(), torch.randn(256, 8)
    train = batches_of(inputs, torch.randn(256, 2))
    settings = {"shrink.distill": 1.0, "precision": "fp32"}
    shrink(original, train, batch_loss=batch_loss, budget="100%", settings=settings)
    # The student is a copy, and this preset trains it without dropout.
    assert losses[0] < 1e-8


@pytest.mark.parametrize("drawn_by", ["the loss", "the model"])
def test_teacher_and_student_see_the_same_noise(drawn_by):
    class Noisy(nn.Sequential):
        def forward(self, inputs):
            noise = torch.randn_like(inputs) if drawn_by == "the model" else 0
            return super().forward(inputs + noise)

    def batch_loss(model, batch):
        noise = torch.randn_like(batch[0]) if drawn_by == "the loss" else 0
        return F.mse_loss(model(batch[0] + noise), batch[1])

    original, train = Noisy(*mlp(8, 32, 2)), batches_of(torch.randn(64, 8), torch.randn(64, 2))
    options = {"settings": {"shrink.distill": 1.0, "precision": "fp32"}, "budget": "100%"}
    sgd = partial(torch.optim.SGD, lr=0.1)
    same = shrink(original, train, batch_loss=batch_loss, optimizer=sgd, **options).model
    # A copy of the teacher has nothing to learn from it.
    assert_close(same.state_dict(), original.state_dict(), atol=1e-4, rtol=0)


# The hidden states


def test_hidden_states_are_compared_by_direction():
    own, wanted = torch.randn(2, 4, 8, 6)
    expected = 2 - 2 * F.cosine_similarity(own, wanted, dim=1).mean()
    for scale in (1e-3, 50, torch.tensor([30.0, 1, 1, 1]).view(4, 1, 1)):
        assert_close(direction_error(3 * scale * own, scale * wanted, 1), expected)


@pytest.mark.parametrize("length", [0.0, 1e-9])
def test_a_faint_state_gets_a_bounded_gradient(length):
    own = torch.tensor([[length, 0]], requires_grad=True)
    direction_error(own, torch.tensor([[0, 1.0]]), 1).backward()
    assert 0 < own.grad.norm() < 1e3


def test_each_feature_that_stays_follows_the_same_one_of_the_original():
    original, inputs = mlp(8, 32, 3), torch.randn(256, 8)
    # The refit and the labels have no use for these, so they go.
    original[2].weight.data[:, ::2] = 0
    train, errors = batches_of(inputs, torch.arange(256) % 3), []
    for weight in (20.0, 0.0):
        settings = ALWAYS | {"shrink.feature_weight": weight, "shrink.lr": 0.02}
        small = shrink(original, train, epochs=4, settings=settings).model
        alike = torch.cosine_similarity(small[:2](inputs), original[:2](inputs)[:, 1::2])
        errors.append(1 - alike.mean())
    assert errors[0] < 0.1 * errors[1]


def test_each_block_that_stays_follows_the_same_channels_of_the_original():
    original, inputs, errors = residual_classifier(), torch.randn(256, 8), []
    # Nothing reads these channels of the stream, so they go.
    for reader in (original[1][0], original[2][0], original[3]):
        reader.weight.data[:, ::2] = 0
    train = batches_of(inputs, torch.arange(256) % 3)
    for weight in (200.0, 0.0):
        settings = ALWAYS | {"shrink.block_weight": weight, "shrink.lr": 0.02}
        settings |= {"space.dimensions": ["width"], "space.freeze": ["1.0", "2.0"]}
        small = shrink(original, train, epochs=4, settings=settings).model
        alike = torch.cosine_similarity(small[:2](inputs), original[:2](inputs)[:, 1::2])
        errors.append(1 - alike.mean())
    assert errors[0] < 0.1 * errors[1]


def test_a_dropped_block_is_not_followed(monkeypatch):
    original, followed = residual_classifier(), []
    for parameter in original[1][2].parameters():
        parameter.data *= 1e-4
    monkeypatch.setattr(DistillingStep, "review", lambda step: followed.append(step.states))
    assert shrink(original, labelled_by(original), budget="55%").small.widths["1"] == 0
    assert [state.layer for state in followed[-1]] == ["2"]


def test_a_weight_for_blocks_is_refused_where_there_are_none():
    with pytest.raises(InputError, match="no residual block"):
        shrink(mlp(8, 32, 3), blobs(), settings={"shrink.block_weight": 1.0})


@pytest.mark.filterwarnings("ignore:No traced call")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_of_a_transformer_is_followed_and_computes_as_before(family):
    model, inputs = build(family), FAMILIES[family][2]
    states = block_states(model, inputs, width=1)
    with distillation.noted(model, states, distillation._forked) as seen:
        noted = logits(model, inputs)
    assert_close(noted, logits(model, inputs))
    assert len(seen) >= model.config.num_hidden_layers


@pytest.mark.parametrize("checkpointing", [False, True])
def test_padding_is_not_followed(checkpointing):
    student, mask = build("bert").eval(), torch.ones_like(TOKENS)
    mask[:, -2:] = 0
    inputs, teacher = {"input_ids": TOKENS, "attention_mask": mask}, copy.deepcopy(student)
    states = block_states(student, inputs, student.config.hidden_size)
    nn.init.normal_(teacher.bert.embeddings.position_embeddings.weight)
    for layer in student.bert.encoder.layer if checkpointing else ():
        layer._call_impl = partial(checkpoint, layer._call_impl, use_reentrant=False)
    gradients = []
    for followed in ([], states):
        step = step_for(student, teacher, lambda *pair: logits(*pair)[:, 0].sum(), followed)
        positions = student.bert.embeddings.position_embeddings.weight
        gradients += torch.autograd.grad(step((inputs, True)), positions)
    assert (gradients[0] != gradients[1]).any(dim=1)[: mask.shape[1]].equal(mask[0].bool())


def test_torchs_own_encoder_teaches_with_its_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    padding = torch.arange(5) > torch.tensor([[4], [2]])
    inputs = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": padding}
    states, student = block_states(encoder.eval(), inputs, width=8), copy.deepcopy(encoder)
    step = step_for(student, encoder, lambda model, each: model(**each).sum(), states, share=1)
    assert len(states) == 2
    assert step((inputs, True)) < 1e-9


def test_a_heavier_weight_on_hidden_states_does_not_lengthen_the_steps_of_sgd():
    teacher, student, inputs = residual_classifier(), residual_classifier(), torch.randn(32, 8)
    lengths = []
    for weight in (100, 10_000):
        states = block_states(teacher, inputs, width=16, weight=weight)
        step = step_for(student, teacher, lambda model, each: model(each).square().mean(), states)
        lengths.append(
            torch.autograd.grad(step((inputs, True)), student[0].weight)[0].norm().item()
        )
    assert lengths[1] == pytest.approx(lengths[0], rel=0.1)


def test_plain_sgd_learns_from_the_blocks_without_clipping(losses):
    original, sgd = residual_classifier(), partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    settings = ALWAYS | {"shrink.clip_norm": None, "shrink.refit_passes": 0}
    shrink(original, labelled_by(original), epochs=4, optimizer=sgd, settings=settings)
    assert losses[-1] < 0.5 * losses[0]


# The gate


@pytest.mark.parametrize("has_learnt", [True, False])
def test_only_an_original_that_is_well_ahead_is_asked(lessons, has_learnt):
    original = mlp(8, 64, 3)
    nn.init.normal_(original[2].weight, std=30 if has_learnt else 0.01)
    train = labelled_by(original) if has_learnt else blobs(256)
    shrink(original, train, budget="15%", settings={"shrink.stages": 1})
    assert lessons == [False] + [has_learnt] * 7


def test_an_original_that_has_learnt_nothing_does_not_hold_its_student_back():
    original, train = residual_classifier(), blobs(256)
    gated, alone, held = (
        shrink(original, train, epochs=10, settings=each).small.metric
        for each in ({}, {"shrink.distill": 0.0}, ALWAYS)
    )
    assert held + 10 < alone <= gated + 1


def test_with_no_share_the_original_is_never_run(monkeypatch):
    monkeypatch.delattr(DistillingStep, "_taught")
    original = residual_classifier()
    settings = ALWAYS | {"shrink.distill": 0.0, "shrink.feature_weight": 20.0}
    result = shrink(original, labelled_by(original), settings=settings)
    assert result.small.flops <= result.original.flops / 2


def test_the_gate_follows_the_recent_losses_and_moves_only_when_reviewed():
    student, teacher = nn.Linear(1, 1), nn.Linear(1, 1)
    step = step_for(student, teacher, lambda model, loss: 0 * model(loss).sum() + loss[0], (), 1.0)

    def teaches_after(*losses):
        before = step.prepare(None, None)[1]
        for loss in losses:
            step(step.prepare(torch.tensor([loss]), None))
        assert step.prepare(None, None)[1] == before
        step.review()
        return step.prepare(None, None)[1]

    assert teaches_after(*[3.0] * 20)
    assert teaches_after(0.0), "One easy batch is no sign that the student has caught up."
    assert not teaches_after(*[0.5] * 60)


def test_a_step_reads_no_value_and_leaves_the_generators_alone(monkeypatch):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert operator is not torch.ops.aten._local_scalar_dense.default
            return operator(*args, **kwargs or {})

    def watched(step, prepared):
        with Reads(), monkeypatch.context() as patch:
            patch.delattr(torch, "get_rng_state")
            steps.append(call(step, prepared))
        return steps[-1]

    steps, call, original = [], DistillingStep.__call__, residual_classifier()
    monkeypatch.setattr(DistillingStep, "__call__", watched)
    original[3].weight.data *= 100
    shrink(original, labelled_by(original), settings={"shrink.feature_weight": 20.0})
    assert len(steps) >= 8
