"""The manual's examples run as they are printed."""

import json
import os
import re
import runpy
import shlex
import shutil
import sys
from functools import partial, partialmethod
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentence_transformers
import timm
import torch
import transformers
from PIL import Image
from torch import nn
from torch.testing import assert_close

import cafenet
from experiments.recipe_reference import PAGE, reference
from tests.stand_ins import (
    chat_model,
    sentence_transformer,
    stand_in_for_sst2,
    write_masks,
    write_squares,
)
from tests.support import ROOT, blobs, mlp, stripe_images


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def commands(block):
    return [shlex.split(line)[1:] for line in block.replace("\\\n", "").splitlines() if line]


def test_the_guide_for_images(cli, capsys, monkeypatch):
    for number, name in enumerate(("red", "lime", "blue") * 15):
        Path("pictures", name).mkdir(parents=True, exist_ok=True)
        picture = Image.new("RGB", (8, 8), name)
        picture.putpixel((0, 0), (number, 0, 0))
        picture.save(f"pictures/{name}/{number}.png")
    tiny = nn.Sequential(nn.AvgPool2d(32), nn.Flatten(), *mlp(12, 64, 3))
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: tiny)
    shrunk, measured = (cli(*each) for each in commands(*blocks("image-classifier.md", "sh")))
    accuracy = re.search(r"^small +([\d.]+)%", shrunk.out, re.MULTILINE)[1]
    assert f"{accuracy}% on 9 images" in measured.out
    exec(*blocks("image-classifier.md", "python"), {})
    assert len(re.findall(r"pictures.(\w+).\d+.png is a \1", capsys.readouterr().out)) == 3


def test_the_guide_for_hugging_face(capsys, monkeypatch):
    stand_in_for_sst2(monkeypatch)
    names = {}
    for block in blocks("hugging-face.md", "python")[:-1]:
        exec(block, names)
    printed = capsys.readouterr().out
    before = re.search(r"^small +([\d.]+)%", printed, re.MULTILINE)[1]
    assert f"{float(re.search(r'Runtime: (.+)', printed)[1]):.2f}" == before
    assert "input_ids (batch, sequence)" in printed
    assert names["small"].num_parameters() == names["result"].small.params
    assert names["result"].small.params < names["result"].original.params
    assert names["plain"].num_parameters() == names["fitted"].small.params


def test_the_guide_for_a_chat_model(capsys):
    chat_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    Path("prompts.txt").write_text("good\nbad\nvery good\nvery bad\nbad good\nvery very")
    names = {"Path": Path, "cafenet": cafenet, "AutoTokenizer": transformers.AutoTokenizer}
    exec(blocks("hugging-face.md", "python")[-1], names)
    assert re.search(r"perplexity.*^prompt +'bad good", capsys.readouterr().out, re.S | re.M)


def test_the_commands_for_hugging_face(cli, monkeypatch):
    """A folder stands in for the hub's model. Once that is gone, the run must do without it."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    stand_in_for_sst2(monkeypatch).save_pretrained(name)
    setup = blocks("hugging-face.md", "python")[0]
    Path("sst2.py").write_text(f"{setup}\ndef loaders(): return train, dev")
    inspect, shrink, evaluate, export = commands(*blocks("hugging-face.md", "sh"))
    assert "ffn.lin1" in cli(*inspect).out
    accuracy = re.search(r"^small +([\d.]+)%", cli(*shrink).out, re.MULTILINE)[1]
    shutil.rmtree("distilbert")
    assert f"{accuracy}% on 3 batches" in cli(*evaluate).out
    assert cli(*export[:-1], "sst2.safetensors").status == 0
    assert str(Path.cwd()).encode() not in Path("sst2.safetensors").read_bytes()
    assert cafenet.load("sst2.safetensors").num_parameters() < 8000 + 512 * 16


def test_the_guide_for_ones_own_loop(capsys, monkeypatch):
    stand_in_for_sst2(monkeypatch)
    embedder, names = sentence_transformer(), {}
    embedder.save_pretrained("sentence-transformers/all-MiniLM-L6-v2", create_model_card=False)
    for block in [blocks("hugging-face.md", "python")[0], *blocks("own-loop.md", "python")]:
        exec(block, names)
    batch, small = next(iter(names["dev"])), names["small"].eval()
    for other in ("again", "loaded"):
        assert_close(names[other](**batch).logits, small(**batch).logits)
    assert "Accuracy: " in capsys.readouterr().out
    ours, loaded = names["result"].model, names["small_embedder"]
    assert_close(loaded.encode(["very good"]), ours.encode(["very good"]))


@pytest.mark.filterwarnings("ignore:The result takes")
def test_the_guide_for_deploying(capsys, monkeypatch):
    def stopwatch(net, *_):
        """Time follows the FLOPs, whatever else the machine does."""
        whole = net.flops(net.uniform(1.0))
        return SimpleNamespace(share=lambda widths, _: net.flops(widths) / whole, base_times=[1.0])

    for module in ("engine.latency", "methods.budgets"):
        monkeypatch.setattr(f"cafenet.{module}.Stopwatch", stopwatch)
    names = {"model": mlp(8, 128, 3), "train": blobs(), "val": blobs(seed=1)}
    for block in blocks("deploying.md", "python"):
        exec(block, names)
    printed = capsys.readouterr().out
    measured = re.findall(r"^small, int8 +([\d.]+)%", printed, re.MULTILINE)
    assert measured[0] == f"{float(re.search(r'The file scores (.+)', printed)[1]):.2f}"
    assert "in ONNX Runtime in int8 at batch size 1, on the CPU with 1 thread" in printed
    assert Path("half.onnx").stat().st_size > Path("quarter.onnx").stat().st_size


def test_the_guide_for_an_embedder(monkeypatch):
    real, tiny, names = sentence_transformers.SentenceTransformer, sentence_transformer(), {}
    monkeypatch.setattr(
        sentence_transformers,
        "SentenceTransformer",
        lambda name, **options: real(name, **options) if Path(name).exists() else tiny,
    )
    lines = (f"{'very ' * (number % 7)}{('good', 'bad')[number % 3 % 2]}" for number in range(40))
    Path("sentences.txt").write_text("\n".join(lines))
    for block in blocks("embedder.md", "python"):
        exec(block, names)
    small, result = names["small"], names["result"]
    cosines = tiny.similarity_pairwise(*(each.encode(names["held_out"]) for each in (small, tiny)))
    assert cosines.mean().item() == pytest.approx(result.small.metric, abs=1e-5)
    assert sum(each.numel() for each in small.parameters()) == result.small.params
    assert result.small.params < result.original.params


def test_the_guide_for_segmentation(cli, monkeypatch, tmp_path):
    write_masks("train", "val")
    monkeypatch.syspath_prepend(tmp_path)
    for name, block in zip(("data", "model"), blocks("segmentation.md", "python"), strict=True):
        Path(f"{name}.py").write_text(block)
    runpy.run_path("model.py", run_name="__main__")
    del sys.modules["data"]
    shrunk, measured = (cli(*each) for each in commands(*blocks("segmentation.md", "sh")))
    before, after = re.findall(r"^(?:original|small) +([\d.]+)", shrunk.out, re.MULTILINE)
    assert float(after) >= float(before) - 0.02 > 0
    assert f": {after} on 1 batches" in measured.out


def test_the_guide_for_yolo(monkeypatch, request, tmp_path):
    # Ultralytics must reach no host, and what it patches at its import is put back.
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(tmp_path)}
    monkeypatch.setattr(os, "environ", {**os.environ, **offline})
    monkeypatch.setattr(torch, "save", torch.save)
    monkeypatch.setattr(Image, "open", Image.open)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    ultralytics = pytest.importorskip("ultralytics")
    ultralytics.settings.update(sync=False)
    (ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # Or it would fetch that font.
    yolo = ultralytics.YOLO
    monkeypatch.setattr(yolo, "train", partialmethod(yolo.train, amp=False, plots=False))
    monkeypatch.setattr(yolo, "val", partialmethod(yolo.val, plots=False))

    write_squares("data.yaml")
    layers = [[-1, 1, "Conv", [16, 3, 2]]] * 3 + [[-1, 1, "C2f", [32]], [-1, 1, "Conv", [16]]]
    design = {"nc": 1, "backbone": layers, "head": [[[4], 1, "Detect", [1]]]}
    Path("tiny.yaml").write_text(json.dumps(design))
    original = yolo("tiny.yaml")
    short = {"epochs": 10, "batch": 2, "nbs": 2, "warmup_epochs": 0, "val": False}
    original.train(data="data.yaml", imgsz=32, optimizer="Adam", **short)
    original.save("best.pt")

    names = {}
    for block in blocks("yolo.md", "python"):
        exec(block, names)
    small, trained = names["result"].small, names["small"].model
    assert names["scores"].box.map == pytest.approx(small.metric, abs=0.02)
    assert small.metric > 0.1
    assert len(yolo("small.onnx")(names["data"]["val"])) == len(names["found"]) == 16
    assert sum(each.numel() for each in trained.parameters()) == small.params
    assert small.params < 0.6 * names["result"].original.params


def test_the_guide_leads_from_a_model_to_an_onnx_file(cli, capsys):
    for number, (pixels, label) in enumerate(zip(*stripe_images(90), strict=True)):
        folder = Path("pictures", ("rows", "columns", "plain")[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    model_file, usage = blocks("width-search.md", "python")
    Path("my_model.py").write_text(model_file)
    outcomes = [cli(*command) for command in commands(*blocks("width-search.md", "sh"))]
    assert [outcome.status for outcome in outcomes] == [0] * 4
    assert float(re.search(r"([\d.]+)% on 18 images", outcomes[-1].out)[1]) > 80
    exec(usage, {})
    assert len(re.findall("rows|columns|plain", capsys.readouterr().out)) == 5


def test_the_search_on_ones_own_loaders_runs():
    names = {}
    exec(blocks("python.md", "python")[0], names)
    result, inputs, targets = names["result"], names["inputs"][768:], names["targets"][768:]
    error = (names["small"](inputs) - targets).abs().mean().item()
    assert result.small.metric == pytest.approx(error, abs=1e-3)
    assert error < targets.abs().mean() / 2
    assert not result["higher_is_better"]


def test_the_loop_of_ones_own_runs(capsys):
    exec(blocks("python.md", "python")[1], {})
    assert "[16, 10]" in capsys.readouterr().out


def test_the_page_on_shrinking_runs(capsys):
    names = {}
    for block in blocks("shrink.md", "python"):
        exec(block, names)
    assert "50% of the FLOPs" in capsys.readouterr().out
    assert names["result"].small.metric > names["result"].original.metric - 2 > 80
    assert names["small"][0].out_features == 128


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_recipe_reference_is_current():
    assert PAGE.read_text() == reference(), "Run python -m experiments.recipe_reference"


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
