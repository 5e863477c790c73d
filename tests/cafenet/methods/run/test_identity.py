"""A run knows what its model, loss and metric compute, and starts as the model's own code does."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import cafenet
from cafenet.zoo.resetting import rebuilt, reset_parameters
from tests.support import TINY, Wired, chain, stripe_sets

BRIEF = {"search.stages": 1, "search.generations": 1, "retrain.epochs": 1, "supernet.epochs": 1}


def run(model, out="a", settings=None, **options):
    return cafenet.run(
        TINY,
        model=model,
        data=stripe_sets(),
        out=out,
        settings=BRIEF | (settings or {}),
        quiet=True,
        **options,
    )


def test_other_code_under_the_same_name_is_refused_and_the_same_under_another_is_not():
    def given(activation=torch.relu, scale=1, shift=0):
        return {
            "model": lambda: Wired(lambda m, x: activation(x)),
            "loss": lambda outputs, labels: F.cross_entropy(scale * outputs, labels),
            "metric": lambda outputs, labels: outputs.mean() + shift,
        }

    first = run(**given())
    assert run(**given(F.relu) | {"loss": F.cross_entropy}) == first
    for role, change in (
        ("model", {"activation": torch.tanh}),
        ("loss", {"scale": 9}),
        ("metric", {"shift": 1}),
    ):
        with pytest.raises(cafenet.InputError, match=f"what the {role} computes"):
            run(**given(**change))


def test_a_deleted_network_comes_back_from_its_checkpoint_and_a_loaded_one_needs_no_file(run_copy):
    before, path = cafenet.load(run_copy), run_copy / "networks" / "searched.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    shutil.rmtree(path.parent)
    cafenet.retrain(run_copy, settings={"device": "cpu"}, quiet=True)
    torch.testing.assert_close(cafenet.load(run_copy).state_dict(), before.state_dict())


def test_retraining_starts_from_the_models_own_initialisation():
    def build():
        model = chain(3, 32, 32)
        nn.init.zeros_(model[1][1].weight)
        nn.init.normal_(model[1][0].weight, std=0.002)
        return model

    run(build, settings={"retrain.lr": 1e-12})
    small = cafenet.load("a", model=build)
    assert small[1][1].weight.abs().max() < 1e-9
    assert small[1][0].weight.std().item() == pytest.approx(0.002, rel=0.1)
    # This one has the usual initialisation, which suits its own, smaller fan-in.
    assert small[-1].weight.abs().max() <= small[-1].in_features ** -0.5


def test_a_hugging_face_module_is_drawn_anew_as_its_config_says():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=99, intermediate_size=8, **sizes)
    )
    embeddings = model.embeddings.word_embeddings.weight
    embeddings.data.fill_(5)
    reset_parameters(model, rebuilt(model))
    assert embeddings.std().item() == pytest.approx(0.02, rel=0.1)


def test_a_frozen_norm_keeps_its_statistics_through_a_run_from_scratch():
    def build():
        model = chain(3, 16, 16)
        model[0].requires_grad_(False)[1].running_var.fill_(4)
        return model

    run(build)
    assert cafenet.load("a", model=build)[0][1].running_var.unique().tolist() == [4]


def test_a_new_classifier_and_another_precision_get_warnings_that_quiet_does_not_hide():
    with pytest.warns(UserWarning, match="classifier head is new|float16") as caught:
        run(Wired(lambda m, x: x).half(), weights="pretrained")
    assert len(caught) == 2


def test_a_loss_that_has_no_gradient_is_refused():
    with pytest.raises(cafenet.InputError, match="no gradient"):
        run("vgg11@0.0625", loss=lambda outputs, y: (outputs.argmax(1) != y).float().mean())
    assert not Path("a").exists()


def test_a_model_with_a_random_buffer_and_a_metric_that_needs_all_classes_continue():
    def metric(outputs, labels):
        assert len(labels.unique()) > 1
        return outputs.mean()

    def model():
        empty = nn.Parameter(torch.empty(0))
        mixed = Wired(lambda m, x: x * m.mix, empty=empty)
        mixed.register_buffer("mix", torch.randn(16, 1, 1))
        return mixed

    with pytest.warns(UserWarning, match="anew"):
        first, again = (run(model(), metric=metric) for _ in range(2))
    assert again == first


def test_what_a_factory_loads_is_no_initialisation():
    trained = chain(3, 16, 16)
    nn.init.uniform_(trained[0][1].weight, 2, 3)
    with pytest.warns(UserWarning, match="anew"):
        run(lambda: trained, settings={"retrain.lr": 1e-12})
    assert cafenet.load("a", model=trained)[0][1].weight.unique().tolist() == [1]
