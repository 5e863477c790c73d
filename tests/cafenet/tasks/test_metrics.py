import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn.metrics import jaccard_score
from torch import nn
from torchmetrics.classification import MulticlassJaccardIndex

import cafenet
from cafenet.tasks.loader import Loader
from tests.support import batches_of, blobs, conv, mlp, shrink


def mean_iou(outputs, masks):
    return jaccard_score(masks.flatten(), outputs.argmax(1).flatten(), average="macro")


@pytest.mark.parametrize(
    "metric", [mean_iou, MulticlassJaccardIndex(3)], ids=["function", "object"]
)
def test_a_metric_is_of_the_whole_set_and_no_mean_over_batches(metric):
    model, images = nn.Sequential(conv(3, 16), nn.Conv2d(16, 3, 1)).eval(), torch.randn(10, 3, 4, 4)
    masks = (torch.arange(10) // 4)[:, None, None].expand(-1, 4, 4)
    batches = batches_of(images, masks, 4)
    result = shrink(model, batches, metric=metric)
    by_batch = sum(mean_iou(model(x), y) for x, y in batches) / 3
    assert result.original.metric == pytest.approx(mean_iou(model(images), masks))
    assert result.original.metric != pytest.approx(by_batch, rel=0.01)
    assert result.small.metric == pytest.approx(mean_iou(result.model(images), masks))
    assert not getattr(metric, "update_called", False)


def sentences(lengths):
    """Each batch is padded to its own length."""
    for longest in lengths:
        tokens, mask = torch.randint(1, 20, (4, longest)), torch.ones(4, longest, dtype=torch.long)
        mask[0, 2:] = 0
        yield {"input_ids": tokens * mask, "attention_mask": mask}


def language_model():
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def text():
    return [
        each | {"labels": each["input_ids"].where(each["attention_mask"].bool(), -100)}
        for each in sentences([3, 12, 5])
    ]


def test_a_language_models_metric_is_minus_its_loss_for_each_token():
    model, batches = language_model(), text()
    result = shrink(model, batches, budget="70%")
    logits = torch.cat([model(**each).logits[:, :-1].flatten(0, 1) for each in batches])
    labels = torch.cat([each["labels"][:, 1:].flatten() for each in batches])
    assert result.original.metric == pytest.approx(-F.cross_entropy(logits, labels).item())
    assert result.model.generate(
        batches[0]["input_ids"][1:], max_new_tokens=2, min_new_tokens=2
    ).shape == (3, 5)


def test_outputs_that_cannot_be_joined_are_refused_with_the_way_out(monkeypatch):
    with pytest.raises(cafenet.InputError, match=r"cannot be joined.*torchmetrics"):
        shrink(language_model(), text(), budget="70%", metric=lambda *both: 1)
    monkeypatch.setattr("cafenet.tasks.metrics.MOST_HELD_BYTES", 1000)
    with pytest.raises(cafenet.InputError, match=r"exceed.*evaluate="):
        shrink(mlp(8, 32, 3), blobs(), metric=lambda *both: 1)


@pytest.mark.parametrize("logits_of", [lambda outputs: outputs.logits, lambda logits: logits + 0])
def test_a_metric_takes_a_hugging_face_output_or_its_logits(logits_of):
    sizes = {"dim": 16, "hidden_dim": 64, "n_heads": 2, "n_layers": 1, "vocab_size": 20}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    batches = [each | {"labels": torch.arange(4) % 2} for each in sentences([3, 9])]
    result = shrink(model, batches, epochs=0, metric=lambda outputs, _: logits_of(outputs).numel())
    assert result.small.metric == 8 * 2


def test_data_that_is_sorted_by_class_is_sampled_throughout():
    batches = batches_of(torch.zeros(120, 8), torch.arange(120) // 40, 10)
    assert [
        int(labels[0])
        for _, labels in Loader(batches, "train", torch.device("cpu")).sample(3, seed=0)
    ] == [0, 1, 2]
