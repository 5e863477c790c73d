import io
import json
import shutil
import zipfile
from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import cafenet
from cafenet.exporting.export import Exportable, check_destination, export_network
from cafenet.exporting.formats import open_export
from cafenet.runs.card import ModelCard
from cafenet.zoo.weights import load_weights
from supernet.tensors import Inputs
from tests.support import ROOT, blobs, file_contents, mlp

RELEASED = ROOT / "tests" / "format_1" / "calls" / "budget"


class Around(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.body = wiring, mlp(8, 64, 3)

    def forward(self, inputs):
        return self.wiring(self.body, inputs)


def export(model, name, example=None, model_name="<Net>"):
    card = ModelCard(model=model_name, input={"shape": [8]})
    call = Inputs.of(torch.randn(4, 8) if example is None else example)
    return export_network(Exportable(model, card, [call], model), Path(name))


def in_chunks(size):
    return lambda body, inputs: torch.cat([body(each) for each in inputs.split(size)])


@pytest.mark.parametrize(
    ("name", "wiring"),
    [
        ("a.onnx", in_chunks(8)),
        ("a.pt2", lambda body, inputs: body(inputs) * (2 if inputs.shape[0] == 1 else 1)),
        ("a.pt2", lambda body, inputs: body(inputs) * (1 if inputs.shape[0] % 5 else 2)),
    ],
)
def test_a_batch_size_that_changes_the_graph_is_fixed(name, wiring):
    model, batches = Around(wiring), blobs(8)
    with pytest.warns(UserWarning, match="only the shapes"):
        assert export(model, name).inputs == {"input": [1, 8]}
    inputs = batches[0][0]
    expected = torch.cat([model(each) for each in inputs.split(1)])
    torch.testing.assert_close(open_export(Path(name), None)[0](inputs), expected)


@pytest.mark.parametrize(
    ("name", "traced", "limits", "refused"),
    [("a.onnx", 5, (1, 100), 101), ("a.onnx", 120, (101, None), 100), ("a.pt2", 5, (1, 100), 101)],
)
def test_lengths_that_take_another_branch_are_stated_and_refused(name, traced, limits, refused):
    model = Around(lambda body, inputs: body(inputs) * (2 if inputs.shape[1] > 100 else 1))
    file = export(model, name, torch.randn(4, traced, 8))
    runner, card = open_export(file.path, None)
    assert file.limits == card.limits == {"sequence": limits}
    inputs = torch.randn(2, 201 - refused, 8)
    torch.testing.assert_close(runner(inputs), model(inputs))
    with pytest.raises(Exception, match=r"size_limit|Expected input"):
        runner(torch.randn(2, refused, 8))


@pytest.mark.parametrize("name", ["a.onnx", "a.pt2", "a.safetensors"])
def test_a_file_holds_no_code_path_or_data(name, tmp_path):
    def wiring(body, inputs):
        with torch.no_grad():
            gain = inputs.abs().sqrt()  # A trade secret.
        return body(inputs * gain)  # A trade secret.

    example = torch.randn(4, 8)
    export(Around(wiring), name, example, f"{tmp_path}/models.py:build")
    content = Path(name).read_bytes()
    secrets = [b"trade secret", Path(__file__).name.encode(), tmp_path.name.encode()]
    assert [each for each in (*secrets, example[0].numpy().tobytes()) if each in content] == []


@pytest.mark.parametrize("name", ["a.onnx", "a.pt2", "a.safetensors"])
def test_a_file_holds_no_text_or_number_of_a_batch(name):
    class Told(Around):
        def forward(self, inputs, notes):
            return self.body(inputs)

    export(Told(None), name, {"inputs": torch.randn(2, 8), "notes": ["private", 918273645]})
    assert [each for each in (b"private", b"918273645") if each in Path(name).read_bytes()] == []


def test_a_file_has_no_other_network_to_load():
    export(model := Around(lambda body, inputs: body(inputs)), "a.safetensors")
    with pytest.raises(cafenet.InputError, match="'uniform' would go unused"):
        cafenet.load("a.safetensors", model, network="uniform")


def test_a_model_under_its_own_autocast_becomes_a_graph_in_float32():
    model = Around(torch.autocast("cpu", torch.bfloat16)(lambda body, inputs: body(inputs)))
    export(model, "a.onnx")
    inputs = torch.randn(5, 8)
    torch.testing.assert_close(open_export(Path("a.onnx"), None)[0](inputs), model.body(inputs))
    assert model(inputs).dtype == torch.bfloat16


def test_an_encoder_decoder_takes_its_decoders_tokens_in_place_of_labels():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()}
    config = transformers.M2M100Config(vocab_size=20, d_model=8, **sizes)
    batch = {"input_ids": torch.randint(3, 20, (4, 7)), "labels": torch.randint(3, 20, (4, 5))}
    batch["labels"][0, -1] = -100
    file = export(transformers.M2M100ForConditionalGeneration(config), "a.safetensors", batch)
    assert list(file.inputs) == ["input_ids", "decoder_input_ids"]
    assert "loss" not in file.outputs


def test_an_encoder_decoder_takes_any_two_lengths_and_is_evaluated_with_its_labels():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=20, decoder_start_token_id=2, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    batch = {"input_ids": torch.randint(3, 20, (4, 6)), "labels": torch.randint(3, 20, (4, 6))}
    batch["labels"][0, 2] = -100
    file = export(model, "a.pt2", batch)
    assert file.inputs["input_ids"] != file.inputs["decoder_input_ids"]
    batch["labels"] = batch["labels"][:, :4].contiguous()
    value = cafenet.evaluate("a.pt2", [batch], metric=lambda out, _: out.logits.square().sum())
    assert value == pytest.approx(model(**batch).logits.square().sum().item(), rel=1e-4)


def test_the_weights_of_a_large_onnx_file_lie_beside_it(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 100)
        Path("a.onnx.data").write_text("mine")
        with pytest.raises(cafenet.InputError, match=r"a\.onnx\.data exists"):
            export(mlp(8, 64, 3), "a.onnx")
        assert "b.onnx.data" in str(export(mlp(8, 64, 3), "out/b.onnx"))
    assert sorted(each.name for each in Path("out").iterdir()) == ["b.onnx", "b.onnx.data"]
    onnxruntime.InferenceSession("out/b.onnx")
    export(mlp(8, 64, 3), "out/b.onnx")
    assert list(Path("out").iterdir()) == [Path("out/b.onnx")]


@pytest.mark.parametrize("kind", ["onnx", "pt2", "safetensors"])
def test_only_an_export_or_an_empty_file_may_be_replaced(kind):
    path = Path(f"a.{kind}")
    path.touch()
    check_destination(path)
    shutil.copy(RELEASED / f"small.{kind}", path)
    check_destination(path)
    with pytest.raises(cafenet.InputError, match="original's weights"):
        check_destination(path, keep=[path.absolute()])
    save_file(mlp(8, 3).state_dict(), path)
    before = path.read_bytes()
    with pytest.raises(cafenet.InputError, match="no earlier export"):
        export(mlp(8, 3), path)
    assert path.read_bytes() == before


def test_a_runs_own_files_are_never_replaced():
    before = file_contents(shutil.copytree(RELEASED / "finished", "a"))
    for name in ("networks/searched", "networks/new", "checkpoints/shrink", "examples"):
        with pytest.raises(cafenet.InputError, match="of the run"):
            export(mlp(8, 3), f"a/{name}.safetensors")
    assert file_contents("a") == before
    with pytest.raises(cafenet.InputError, match="of the run"):
        check_destination(Path("new/networks/searched.safetensors"), keep=[Path("new")])
    with pytest.raises(cafenet.InputError, match="no earlier export"):
        check_destination(Path(shutil.copy("a/networks/searched.safetensors", ".")))
    check_destination(Path("a/small.safetensors"))


@pytest.mark.parametrize("place", ["sample_inputs/model.pt", "weights/model.pt", "flagged"])
def test_a_pt2_file_with_a_pickle_is_refused(place):
    torch.save({}, pickled := io.BytesIO())
    with zipfile.ZipFile(RELEASED / "small.pt2") as source:
        entries = {name.partition("/")[2]: source.read(name) for name in source.namelist()}
    if place == "flagged":
        config = json.loads(entries[key := "data/weights/model_weights_config.json"])
        next(iter(config["config"].values()))["use_pickle"] = True
        entries[key] = json.dumps(config)
    else:
        entries[f"data/{place}"] = pickled.getvalue()
    with zipfile.ZipFile("a.pt2", "w") as target:
        for name, content in entries.items():
            target.writestr(f"a/{name}", content)
    with pytest.raises(cafenet.InputError, match="unpickling"):
        cafenet.evaluate("a.pt2", blobs())


def test_load_says_which_formats_it_takes():
    with pytest.raises(cafenet.InputError, match=r"takes a run folder or a \.safetensors"):
        cafenet.load(RELEASED / "small.pt2")


def test_load_refuses_a_class_that_computes_something_else():
    export(Around(lambda body, inputs: body(inputs.relu())), "a.safetensors")
    cafenet.load("a.safetensors", Around(lambda body, inputs: body(inputs.clamp(min=0))))
    with pytest.raises(cafenet.InputError, match="computes something else"):
        cafenet.load("a.safetensors", Around(lambda body, inputs: body(inputs.tanh())))


class Stateful(nn.Sequential):
    def __init__(self, state):
        super().__init__(mlp(8, 3))
        self.state = state
        self.register_buffer("graph", torch.randn(3, 3).relu().to_sparse())

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.filterwarnings("ignore:Validating sparse")
def test_load_restores_extra_state_or_names_it():
    export(model := Stateful({"mean": (3.0, torch.ones(2))}), "a.safetensors")
    loaded = cafenet.load("a.safetensors", Stateful(None))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    torch.save(model.state_dict(), "weights.pt")
    load_weights(loaded := Stateful(None), "own.py:build", "weights.pt", None)
    torch.testing.assert_close(loaded.state, model.state)
    with pytest.warns(UserWarning, match="does not hold _extra_state"):
        export(Stateful(Path("vocabulary")), "b.safetensors")
    with pytest.warns(UserWarning, match="does not hold _extra_state"):
        assert cafenet.load("b.safetensors", Stateful("own")).state == "own"
