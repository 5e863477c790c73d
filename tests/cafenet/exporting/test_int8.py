import gc
import pickle
import weakref
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cafenet
from cafenet.engine.deployment import onnx_session, traced_onnx
from cafenet.engine.quantization import Scheme, quantize, quantize_faithfully
from cafenet.exporting.formats import open_export
from supernet.tensors import Inputs
from tests.support import batches_of, blobs, chain, file_contents, mlp, shrink

# Models this small may lose much.
pytestmark = pytest.mark.filterwarnings("ignore:int8 takes")


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr("cafenet.exporting.int8._TIMING_SECONDS", 0.0)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_a_cnn_is_calibrated_on_train_and_measured_on_val_beside_the_original(tmp_path):
    def spread(outputs, labels):
        return outputs.std()

    model, labels = chain(3, 64, 64).eval(), torch.arange(32) % 3
    train, val = (batches_of(torch.rand(32, 3, 6, 6) * top, labels, 8) for top in (2.55, 2))
    result = shrink(model, train, val, epochs=0, metric=spread)
    file = result.export("small.onnx", quantize="int8")

    original, rough_original, small, rough = file.rows
    assert (original.metric, small.metric) == pytest.approx(
        (result.original.metric, result.small.metric), rel=1e-4
    )
    assert rough.metric == cafenet.evaluate(file, val, metric=spread) != small.metric
    assert rough.metric == pytest.approx(small.metric, rel=0.05)
    assert rough.file_bytes == file.path.stat().st_size < small.file_bytes / 2
    assert rough.file_bytes < rough_original.file_bytes < original.file_bytes / 2
    assert "original, int8" in str(file)
    assert "original, int8" in str(result)

    graph = onnx.load(file.path).graph
    (first,) = (node for node in graph.node if "input" in node.input)
    (step,) = (each for each in graph.initializer if each.name == first.input[1])
    assert onnx.numpy_helper.to_array(step) == pytest.approx(2.55 / 255, rel=0.01)
    # Two products with activations of up to 255 must fit in 16 bits, whatever CPU runs this.
    weights = [each for each in graph.initializer if each.data_type == onnx.TensorProto.INT8]
    assert max(abs(onnx.numpy_helper.to_array(each).astype(int)).max() for each in weights) == 64

    assert file.inputs == {"input": ["batch", 3, 6, 6]}
    assert open_export(file.path, None)[1].int8 == "static"
    content = file.path.read_bytes()
    assert not [each for each in (tmp_path.name, ".py", "/tmp") if each.encode() in content]
    assert list(Path().iterdir()) == [file.path]


def test_a_language_model_is_quantised_dynamically_and_measured_by_its_loss():
    sizes = {"vocab_size": 40, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False)).eval()
    batches = [{"input_ids": each, "labels": each} for each in torch.randint(40, (2, 4, 6))]
    result = shrink(model, batches, epochs=0, budget="70%")
    file = result.original.export("a.onnx", quantize="int8")
    assert [row.name for row in file.rows] == ["original", "original, int8"]
    exact, rough = (row.metric for row in file.rows)
    assert exact == pytest.approx(result.original.metric, rel=1e-5)
    assert rough == pytest.approx(exact, rel=0.01)
    # The block's four, and the head, which shares the embedding's weight.
    assert operators(file.path).count("MatMulInteger") == 5
    tokens = torch.randint(40, (3, 11))
    logits = open_export(file.path, None)[0](input_ids=tokens).logits
    assert F.cosine_similarity(logits, model(tokens).logits, dim=-1).min() > 0.99


def test_a_result_keeps_no_training_loader_and_its_pickle_no_data():
    inputs, labels = blobs()[0]
    # A column of years leaves the others no digits.
    inputs, model = F.pad(inputs, (0, 1), value=2000), mlp(9, 32, 3)
    model[0].weight.data[:, -1] = 0
    labels = model(inputs).argmax(dim=1)
    train, val = (DataLoader(TensorDataset(inputs, labels), 8) for _ in range(2))
    kept = weakref.ref(train.dataset)
    result = shrink(model, train, val, epochs=0, loss=lambda out, y: F.cross_entropy(out, y))
    del train
    gc.collect()
    assert kept() is None

    again = pickle.loads(pickle.dumps(result))
    with pytest.raises(cafenet.InputError, match=r"data=\(train, val\)"):
        again.export("a.onnx", quantize="int8")
    with pytest.warns(UserWarning, match="int8 takes the accuracy"):
        again.original.export("a.onnx", quantize="int8", data=(iter(val), iter(val)))


def test_a_folder_of_own_loaders_needs_them_again_and_knows_its_original():
    model, train = mlp(8, 32, 3), blobs()
    shrink(model, train, epochs=0, out="run")
    with pytest.raises(cafenet.InputError, match="int8 needs data"):
        cafenet.export("run", "a.onnx", model=model, quantize="int8")
    for given, rows in ((model, 4), (mlp(8, 32, 3), 2)):
        file = cafenet.export("run", "a.onnx", model=given, quantize="int8", data=(train, train))
        assert len(file.rows) == rows


def test_the_command_takes_the_images_that_a_run_knows(cli, run_copy, stripes):
    printed = cli("export", run_copy, "--quantize", "int8").out
    accuracy = cli("evaluate", run_copy / "searched-int8.onnx", "--data", stripes).out
    assert accuracy.split()[1] in printed.partition("small, int8")[2]
    assert "QuantizeLinear" in operators(run_copy / "searched-int8.onnx")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--quantize=int8",), "--export"),
        (("--quantize=int8", "--export=a.pt2"), "must end in .onnx"),
        (("--quantize=int4", "--export=a.onnx"), "int4"),
    ],
)
def test_what_cannot_be_quantised_is_refused_before_any_training(cli, finished, options, cause):
    assert cli("shrink", "--model", finished, "--budget=50%", *options).refuses(cause)
    assert not file_contents(".")


class Boxes(nn.Module):
    """As a detector's head, it joins pixels and probabilities."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 4, 1)

    def forward(self, images):
        found = self.layer(images).sigmoid()
        return torch.cat([found[:, :2] * 640, found[:, 2:]], dim=1)


@pytest.fixture
def boxes():
    model, images, path = Boxes(), torch.randn(4, 3, 4, 4), Path("boxes.onnx")
    path.write_bytes(traced_onnx(model, Inputs.of(images), input_names=["input"]))
    return path, [{"input": images.numpy()}], model(images).detach().numpy()


def test_what_follows_the_last_layer_keeps_its_digits(boxes):
    path, feeds, expected = boxes
    quantize(path, Path("a.onnx"), Scheme(is_static=True), feeds)
    (found,) = onnx_session(Path("a.onnx")).run(None, feeds[0])
    assert 0 < abs(found - expected)[:, 2:].max() < 0.02


def test_a_scheme_that_spoils_the_outputs_gives_way_to_the_next():
    model = nn.Sequential(nn.ConstantPad2d(1, 1e4), nn.MaxPool2d(1), nn.Tanh(), nn.Conv2d(3, 4, 1))
    images, path = torch.randn(4, 3, 32, 32), Path("exact.onnx")
    path.write_bytes(traced_onnx(model, Inputs.of(images), input_names=["input"]))
    bold, careful = Scheme(True, ("Pad", "MaxPool", "Conv")), Scheme(True, ("Conv",))
    feeds = [{"input": images.numpy()}]
    assert quantize_faithfully(path, Path("a.onnx"), [bold, careful], feeds) == careful
    assert quantize_faithfully(path, Path("a.onnx"), [careful, bold], feeds) == careful


def test_a_metric_for_the_file_replaces_the_calls_evaluate():
    def evaluate(model, batches):
        return -sum(F.cross_entropy(model(inputs), labels).item() for inputs, labels in batches)

    result = shrink(mlp(8, 64, 3), blobs(), blobs(64), epochs=0, evaluate=evaluate)
    file = result.export("small.onnx", quantize="int8", metric=lambda outputs, labels: len(labels))
    assert [row.metric for row in file.rows] == [64] * 4
