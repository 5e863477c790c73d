"""`run` takes any task that `shrink` does."""

from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cafenet
from cafenet.engine.trainer import Trainer
from cafenet.methods.scoring import Scorer
from tests.support import blobs, mlp

BRIEF = {
    "supernet": {"epochs": 1, "later_epochs": 1},
    "search": {"stages": 2, "population": 3, "generations": 2, "finalists": 2},
    "retrain.epochs": 1,
}


def run(model, data, settings=None, **options):
    settings = BRIEF | (settings or {})
    return cafenet.run(model=model, data=data, out="a", settings=settings, quiet=True, **options)


def bert():
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=12, num_hidden_layers=1, **sizes)
    return transformers.BertForSequenceClassification(config)


def sentences(count):
    """The label tells which half of the vocabulary they are from."""
    labels = torch.arange(count) % 2
    tokens = torch.randint(6, (count, 5)) + 6 * labels[:, None]
    rows = [
        {"input_ids": each, "labels": label} for each, label in zip(tokens, labels, strict=True)
    ]
    return DataLoader(rows, 16, shuffle=True)


def test_a_bert_is_searched_and_retrained_from_new_weights():
    train, test = sentences(160), sentences(32)
    result = run(bert, (train, test), {"retrain.epochs": 4})
    assert result.small.flops <= result.original.flops / 2
    assert result["searched"]["test_accuracy"] == result.small.metric > 90
    assert cafenet.evaluate("a", test, model=bert) == result.small.metric
    result.export("small.safetensors")
    assert run(bert, (train, test), {"retrain.epochs": 4}) == result


def test_its_metric_is_of_the_whole_set_and_may_be_an_error():
    def worst_error(outputs, labels):
        return nn.functional.cross_entropy(outputs, labels, reduction="none").max()

    test = blobs(96, seed=1)
    result = run(lambda: mlp(8, 32, 3), (blobs(320), test), metric=worst_error)
    inputs, labels = map(torch.cat, zip(*test, strict=True))
    wanted = worst_error(result.model(inputs), labels).item()
    assert result["searched"]["test_metric"] == pytest.approx(wanted, abs=1e-4)
    assert not result["higher_is_better"]
    assert all(stage["score"] < 0 for stage in result["stages"])


def test_candidates_are_scored_on_examples_that_the_supernet_never_trained_on(monkeypatch):
    inputs, seen = torch.arange(200.0)[:, None].repeat(1, 8) / 200, {}
    data = DataLoader(TensorDataset(inputs, torch.arange(200) % 3), 20, shuffle=True)

    def noting(phase, method):
        def noted(*arguments, **options):
            seen["now"] = seen.setdefault(phase, set())
            value = method(*arguments, **options)
            seen["now"] = set()
            return value

        return noted

    def batch_loss(model, batch):
        seen.get("now", set()).update(batch[0][:, 0].tolist())
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    monkeypatch.setattr(Trainer, "train", noting("trained", Trainer.train))
    monkeypatch.setattr(Scorer, "score", noting("scored", Scorer.score))
    monkeypatch.setattr("cafenet.methods.pipeline.Pipeline.retrain", lambda *_: pytest.exit("done"))
    with pytest.raises(pytest.exit.Exception):
        run(lambda: mlp(8, 32, 3), (data, data), batch_loss=batch_loss)
    assert (len(seen["trained"]), len(seen["scored"])) == (180, 20)
    assert seen["trained"].isdisjoint(seen["scored"])


def test_a_file_gives_the_loaders_and_no_folder_starts_it(cli):
    Path("own.py").write_text(
        "from tests.support import blobs, mlp\n"
        "def build(): return mlp(8, 32, 3)\n"
        "def loaders(): return blobs(320), blobs(64, seed=1)\n"
    )
    brief = ("--set=supernet.epochs=1", "--set=search.stages=1", "--set=search.generations=1")
    own = ("--model=own.py:build", "--data=own.py:loaders")
    assert cli("train", *own, *brief, "--out=a").status == 0
    assert cli("search", "a", own[0]).refuses("Give it again")
    assert cli("search", "a", *own).status == 0
    assert cli("train", *own, "--set=retrain.batch_size=8").refuses("would go unused")


def test_a_files_val_scores_the_candidates_by_its_metric(cli):
    Path("own.py").write_text(
        "from tests.support import blobs, mlp\n"
        "def build(): return mlp(8, 32, 3)\n"
        "def loaders():\n"
        "    sets = {'train': blobs(320), 'val': blobs(7, seed=1), 'test': blobs(9, seed=2)}\n"
        "    return sets | {'metric': lambda out, y: len(y) + (out.argmax(1) == y).sum() / 100}\n"
    )
    result = run("own.py:build", "own.py:loaders")
    assert (result["stages"][0]["score"], result.small.metric) == pytest.approx((7, 9), abs=0.1)
    assert cli("inspect", "--model=own.py:build", "--data=own.py:loaders").refuses("your loaders")


def test_a_folder_knows_a_files_val_beside_its_test():
    def run_with(seed):
        Path(f"own{seed}.py").write_text(
            "from tests.support import blobs\n"
            "def loaders():\n"
            f"    return dict(train=blobs(64), val=blobs(7, seed={seed}), test=blobs(9, seed=2))\n"
        )
        return run(lambda: mlp(8, 32, 3), f"own{seed}.py:loaders")

    assert run_with(1).small.metric == run_with(1).small.metric
    with pytest.raises(cafenet.InputError, match="differs in the validation data"):
        run_with(3)


@pytest.fixture
def scored_labels(monkeypatch):
    """The classes in each batch that scores the candidates."""
    seen, score = [], Scorer.score

    def watched(scorer, *arguments, **options):
        seen[:] = [labels.unique().tolist() for _, labels in scorer._held_out]
        return score(scorer, *arguments, **options)

    monkeypatch.setattr(Scorer, "score", watched)
    return seen


def test_candidates_are_scored_on_all_classes_of_a_sorted_val(scored_labels):
    Path("own.py").write_text(
        "import torch\n"
        "from tests.support import batches_of, blobs\n"
        "def loaders():\n"
        "    val = batches_of(torch.randn(768, 8), torch.arange(768) // 256, 32)\n"
        "    return dict(train=blobs(64), val=val, test=blobs(9))\n"
    )
    run(lambda: mlp(8, 32, 3), "own.py:loaders", {"images.max_validation": 192})
    assert scored_labels == [[0, 1, 2]] * 6


def test_candidates_are_scored_on_the_batches_that_a_sampler_means(scored_labels):
    examples = TensorDataset(torch.randn(768, 8), torch.arange(768) // 32 % 3)
    of_one_class = DataLoader(examples, batch_sampler=torch.arange(768).view(-1, 32).tolist())
    run(lambda: mlp(8, 32, 3), (of_one_class, blobs(9)), {"images.validation_share": 0.25})
    assert list(map(len, scored_labels)) == [1] * 6


def test_a_tiny_test_score_keeps_its_digits():
    def tiny(outputs, labels):
        return 1e-6 * (outputs.argmax(1) == labels).float().mean()

    result = run(lambda: mlp(8, 32, 3), (blobs(320), blobs(64, seed=1)), metric=tiny)
    assert 0 < result.small.metric <= 1e-6
