"""Without labels, the original's outputs are the target."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cafenet
from cafenet.engine.hardware import Hardware
from cafenet.engine.trainer import Trainer
from tests.cafenet.tasks.support import fitted, task_of
from tests.graphs import taped_graphs
from tests.support import batches_of, blobs, conv, mlp, shrink

TRAIN, VAL = ([inputs for inputs, _ in blobs(*each)] for each in ((512, 0), (80, 1)))
UNSEEN = torch.cat(VAL)
SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 48, "num_attention_heads": 2}


def embedder(outputs=16):
    torch.manual_seed(0)
    return mlp(8, 64, 64, outputs).eval()


def classifier():
    return fitted(embedder(3), blobs(256))


def bert(kind=transformers.BertModel, **options):
    return kind(transformers.BertConfig(num_hidden_layers=2, **SIZES, **options)).eval()


def sentences(padding=0):
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(7) < torch.randint(2, 8, (32, 1), generator=generator)
    tokens = torch.randint(1, 20, (32, 7), generator=generator).where(mask, padding)
    return [{"input_ids": a, "attention_mask": b.long()} for a, b in batches_of(tokens, mask, 12)]


@torch.no_grad()
def cosine(small, model):
    return F.cosine_similarity(small(UNSEEN), model(UNSEEN)).mean().item()


@pytest.mark.parametrize("settings", [{}, {"shrink.distill": 0}], ids=str)
def test_training_restores_the_embeddings_and_their_length(settings):
    model, settings = embedder(), {"shrink.refit_passes": 0} | settings
    cut, trained = (shrink(model, TRAIN, VAL, epochs=n, settings=settings) for n in (0, 6))
    assert trained.original.metric == pytest.approx(1)
    assert trained.small.metric == pytest.approx(cosine(trained.model, model), abs=1e-5)
    before, after = (F.mse_loss(each.model(UNSEEN), model(UNSEEN)) for each in (cut, trained))
    assert after < before / 2
    assert f"Its cosine with the original is {trained.small.metric:.4g}." in repr(trained)


def test_the_cut_keeps_the_channels_that_the_outputs_need():
    model = mlp(8, 32, 16)
    model[2].weight.data[:, ::2] *= 1e-4
    dataset = TensorDataset(torch.cat(TRAIN))
    settings = {"shrink.refit_passes": 0}
    result = shrink(model, dataset, DataLoader(dataset, 100), epochs=0, settings=settings)
    assert cosine(result.model, model) > 0.9999


def test_logits_agree_by_their_top_class_unless_they_are_said_to_be_features():
    model = classifier()
    result = shrink(model, TRAIN, VAL, budget="10%")
    same = result.model(UNSEEN).argmax(1) == model(UNSEEN).argmax(1)
    assert 80 < result.small.metric == pytest.approx(100 * same.float().mean().item())
    assert "Its top-1 agreement with the original is" in repr(result)
    told = shrink(model, TRAIN, VAL, epochs=0, settings={"shrink.outputs": "features"})
    assert told.small.metric == pytest.approx(cosine(told.model, model), abs=1e-5)


def test_single_numbers_agree_by_the_variance_that_is_explained():
    model = embedder(1)
    model[-1].bias.data += 100
    result = shrink(model, TRAIN, VAL, budget="10%", epochs=0)
    own, wanted = (each(UNSEEN).double() for each in (result.model, model))
    explained = 1 - F.mse_loss(own, wanted) / wanted.var(correction=0)
    assert 0.999 > result.small.metric == pytest.approx(explained.item(), abs=1e-3)


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = conv(3, 8), nn.Sequential(conv(8, 32, 3), conv(32, 12, stride=2))

    def forward(self, images):
        return [low := self.first(images), self.second(low)]


def test_feature_maps_agree_by_each_pixel_of_the_worst_one():
    model, images = Pyramid().eval(), torch.randn(24, 3, 6, 6)
    result = shrink(model, list(images.split(10)))
    worst = F.cosine_similarity(result.model(images)[1], model(images)[1]).mean().item()
    assert 0.9999 > result.small.metric == pytest.approx(worst, abs=1e-5)


@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM"])
def test_padding_changes_neither_the_weights_nor_the_metric(kind):
    model = bert(getattr(transformers, kind))
    first, second = (shrink(model, sentences(padding)) for padding in (0, 5))
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict())
    batch = {key: torch.cat([each[key] for each in sentences()]) for key in sentences()[0]}
    own, wanted = (each(**batch)[0][batch["attention_mask"] == 1] for each in (first.model, model))
    if kind == "BertModel":
        pooled = (each(**batch).pooler_output for each in (first.model, model))
        expected = min(F.cosine_similarity(*pair).mean() for pair in ((own, wanted), pooled))
    else:
        expected = 100 * (own.argmax(1) == wanted.argmax(1)).float().mean()
    assert second.small.metric == pytest.approx(expected.item(), abs=1e-5)


def test_bare_tokens_are_padded_with_the_embeddings_own_index():
    model = nn.Sequential(nn.Embedding(20, 8, padding_idx=0), *mlp(8, 32, 16))
    task = task_of(model, [each["input_ids"] for each in sentences()])
    other = nn.Sequential(model[0], *mlp(8, 32, 16))
    tokens = torch.cat([each["input_ids"].flatten() for each in sentences()])
    expected = F.cosine_similarity(other(tokens), model(tokens))[tokens != 0].mean().item()
    assert task.evaluate(other) == pytest.approx(expected, abs=1e-5)


class Decoding(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = classifier()

    def forward(self, inputs):
        return self.layers(inputs) if self.training else self.layers(inputs).softmax(1)


def test_a_head_that_decodes_in_eval_mode_is_taught_what_it_gives_in_train_mode():
    model = Decoding().eval()
    result = shrink(model, TRAIN, VAL, epochs=2)
    assert not result["training_discarded"]
    assert (result.model(UNSEEN) - model(UNSEEN)).abs().mean() < 0.02


def test_max_drop_is_in_the_cosines_units():
    result = shrink(embedder(), TRAIN, VAL, budget=None, max_drop=0.01)
    assert 0.99 <= cosine(result.model, embedder()) < 0.9999


def test_sizes_resume_and_are_evaluated_against_the_original(monkeypatch):
    model, options, take_step = embedder(), {"budget": ["50%", "20%"]}, Trainer.take_step
    whole, steps = shrink(model, TRAIN, VAL, epochs=4, **options), []

    def dying(trainer, *arguments):
        steps.append(trainer)
        if len(steps) == 3 * len(TRAIN) + 2:
            raise KeyboardInterrupt
        return take_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "take_step", dying)
    with pytest.raises(KeyboardInterrupt):
        shrink(model, TRAIN, VAL, epochs=4, out="a", **options)
    resumed = shrink(model, TRAIN, VAL, epochs=4, out="a", **options)
    assert len(steps) == 4 * len(TRAIN) + 2
    for size, wanted in zip(resumed.sizes, whole.sizes, strict=True):
        assert size.metric == pytest.approx(cosine(wanted.model, model), abs=1e-5)
    for target in ("a", resumed.export("a.pt2")):
        assert cafenet.evaluate(target, VAL, model=model) == pytest.approx(resumed.small.metric)
    for target, original in (("a.pt2", None), ("a.pt2", embedder), ("a", mlp(8, 64, 64, 16))):
        with pytest.raises(cafenet.InputError, match="the trained module itself"):
            cafenet.evaluate(target, VAL, model=original)
    with pytest.raises(cafenet.InputError, match="no class scores"):
        cafenet.evaluate("a", blobs(), model=model)


def test_int8_is_measured_against_the_original():
    result = shrink(embedder(), TRAIN, VAL, epochs=0)
    rows = result.export("a.onnx", quantize="int8").rows
    expected = [1, 1, result.small.metric, result.small.metric]
    assert [row.metric for row in rows] == pytest.approx(expected, abs=0.002)


def test_labels_in_val_alone_are_what_is_measured():
    def errors(outputs, labels):
        return (outputs.argmax(1) != labels).float().mean()

    val = [(inputs, labels.where(labels > 0, 1)) for inputs, labels in blobs(80, 1)]
    result = shrink(classifier(), TRAIN, val, out="a")
    error = errors(result.model(UNSEEN), torch.cat([labels for _, labels in val])).item()
    assert 80 > result.small.metric == pytest.approx(100 - 100 * error)
    assert cafenet.evaluate("a", val, model=classifier()) == result.small.metric
    own = shrink(classifier(), TRAIN, val, metric=errors)
    assert (own.small.metric, own["higher_is_better"]) == (pytest.approx(error), False)


class Scored(nn.Module):
    """It has a loss only in train mode."""

    def __init__(self):
        super().__init__()
        self.layers = embedder()

    def forward(self, inputs, wanted):
        outputs = self.layers(inputs)
        return {"out": outputs} | ({"loss": F.mse_loss(outputs, wanted)} if self.training else {})


def test_a_mapping_has_labels_if_the_model_makes_a_loss_of_it():
    batches = [{"inputs": each, "wanted": each.repeat(1, 2)} for each in VAL]
    assert task_of(Scored(), batches).outputs.has_labels
    classes = bert(transformers.BertForSequenceClassification)
    for model, key in ((classes, "label"), (bert(), "labels")):
        batches = [each | {key: each["input_ids"][:, 0] % 2} for each in sentences()]
        with pytest.warns(UserWarning, match=f"'{key}' counts as no labels"):
            assert not task_of(model, batches).outputs.has_labels
    assert task_of(classes, batches).metric_name == "accuracy"


MISTAKES = {
    "`train` has labels, and `val` has none": {"train": blobs()},
    "has labels, and the first one had none": {"train": [*VAL, *blobs()]},
    "no labels, and the first of `train` has": {"train": [*blobs(), *VAL], "val": blobs()},
    "no class scores": {"val": blobs()},
    'needs "labels"': {"loss": F.mse_loss},
    "finds no labels in `val`": {"metric": F.mse_loss},
    "these are examples": {"train": list(UNSEEN)},
    r"make each batch \(mapping,\)": {"train": [{"tokens": UNSEEN}]},
    "limits nothing": {"max_drop": 2},
    "would go unused": {"train": blobs(), "settings": {"shrink.outputs": "logits"}},
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named_before_any_training(cause, monkeypatch):
    monkeypatch.delattr(Trainer, "train")
    with pytest.raises(cafenet.InputError, match=cause):
        shrink(**{"model": embedder(), "train": TRAIN, "val": VAL} | MISTAKES[cause], out="a")
    assert not Path("a").exists()


def test_run_needs_an_original():
    brief = {"supernet.epochs": 1, "supernet.later_epochs": 1, "retrain.epochs": 2}
    brief |= {"search.population": 4, "search.generations": 1}
    options = {"data": (TRAIN, VAL), "budget": "50%", "settings": brief, "quiet": True}
    refusal = pytest.raises(cafenet.InputError, match="from new weights there is no original")
    with pytest.warns(UserWarning, match="weights anew"), refusal:
        cafenet.run(model=embedder, **options)
    result = cafenet.run(model=embedder(), weights="pretrained", **options)
    assert 0.5 < result.small.metric == pytest.approx(cosine(result.model, embedder()), abs=1e-4)


def test_a_graph_holds_the_step(monkeypatch):
    plain, hardware = shrink(embedder(), TRAIN, VAL), replace(Hardware.choose(), captures=True)
    monkeypatch.setattr(Hardware, "choose", lambda *_: hardware)
    with taped_graphs() as graphs:
        captured = shrink(embedder(), TRAIN, VAL)
    assert graphs.replays > len(TRAIN) / 2
    torch.testing.assert_close(captured.model.state_dict(), plain.model.state_dict())
