import errno
import random
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock

import cafenet
from cafenet.runs.tensor_files import load_tensors
from experiments.kills import SIGNALS, kill, outcome_of, work_done
from tests.support import TINY, chain, file_contents


def test_real_kills_change_nothing(finished, stripes, tmp_path):
    rng, run = random.Random(0), tmp_path / "killed"
    moments = [0, rng.randrange(3, 12), work_done(finished) - rng.randrange(2, 5)]
    for after, how in zip(moments, SIGNALS, strict=True):
        assert kill([str(TINY), "--data", str(stripes)], run, after, rng.random() / 50, how)
    cafenet.run(TINY, data=stripes, out=run, quiet=True)
    assert outcome_of(run) == outcome_of(finished)


def test_a_disk_that_fills_at_every_other_write_loses_nothing(
    cli, finished, stripes, tmp_path, monkeypatch
):
    write, failed = Path.write_bytes, set()

    def write_half_once(path, content):
        if path.name in failed:
            return write(path, content)
        failed.add(path.name)
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half_once)
    while (outcome := cli("run", TINY, "--data", stripes, "--out", "full")).status:
        assert outcome.status == 1
        assert "No space left on device: 'full/" in outcome.err
    assert len(failed) >= 10
    assert outcome_of(tmp_path / "full") == outcome_of(finished)
    assert (tmp_path / "full" / "report.html").read_text().endswith("</html>")


def unfinish(run):
    for name in ("result.json", "stages.json", "widths.json"):
        (run / name).unlink()
    shutil.rmtree(run / "networks")


def test_half_a_logged_candidate_is_scored_again(finished, run_copy, stripes):
    unfinish(run_copy)
    log = run_copy / "candidates.jsonl"
    log.write_bytes(log.read_bytes()[:-700])
    cafenet.run(TINY, data=stripes, out=run_copy, quiet=True)
    assert outcome_of(run_copy) == outcome_of(finished)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + b"overwrite"])
def test_a_damaged_checkpoint_is_named(cli, run_copy, damage):
    unfinish(run_copy)
    path = run_copy / "checkpoints" / "supernet-1.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert cli("search", run_copy).refuses(path, "damaged")


def test_two_processes_cannot_write_one_folder(cli, run_copy):
    with FileLock(run_copy / ".lock"):
        assert cli("search", run_copy).refuses("Another process")


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(stripes, tmp_path):
    checkpoint = tmp_path / "a" / "checkpoints" / "supernet-1.safetensors"

    def loss(outputs, labels):
        return F.cross_entropy(outputs, labels) * (float("nan") if checkpoint.exists() else 1)

    with pytest.raises(cafenet.TrainingDiverged, match=r"step 4 .*supernet-1.*learning rate"):
        cafenet.run(TINY, data=stripes, out="a", loss=loss, quiet=True)
    tensors, facts = load_tensors(checkpoint)
    assert facts["epochs"] == 1
    assert all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize(
    ("option", "causes"),
    [
        ("--budget=40%", ["budget", "50%", "40%"]),
        ("--seed=3", ["seed (there: 0; here: 3)"]),
        ("--model=resnet20", ["model", "vgg11", "resnet20"]),
        ("--data=digits", ["data", "digits"]),
        ("--set=retrain.epochs=9", ["retrain.epochs (there: 3; here: 9)"]),
    ],
)
def test_another_run_in_the_same_folder_is_refused(cli, run_copy, stripes, option, causes):
    before = file_contents(run_copy)
    assert cli("run", TINY, "--data", stripes, "--out", run_copy, option).refuses(*causes)
    assert file_contents(run_copy) == before


def test_a_model_that_differs_only_in_a_dropout_rate_is_refused(stripes):
    def run(rate):
        model = chain(3, 16).insert(1, torch.nn.Dropout(rate))
        return cafenet.run(
            TINY, model=model, data=stripes, out="a", settings={"search.stages": 1}, quiet=True
        )

    run(0.1)
    with pytest.raises(cafenet.InputError, match="the model"):
        run(0.2)


def test_settings_may_change_until_their_phase_has_stored_something(cli, stripes, tmp_path):
    assert cli("train", TINY, "--data", stripes, "--out", "a").status == 0
    assert cli("search", "a", "--set", "search.generations=1").status == 0
    assert cli("search", "a", "--set", "search.generations=2").refuses("search.generations")
    shutil.rmtree(tmp_path / "a" / "checkpoints")
    assert cli("search", "a", "--set", "supernet.lr=0.01").refuses("supernet.lr")


def test_a_run_never_returns_another_budgets_network(cli, stripes):
    assert cli("train", TINY, "--data", stripes, "--out", "a").status == 0
    assert list(cafenet.search("a", budget="80%", quiet=True)) == ["flops-80pct"]
    assert cafenet.retrain("a", quiet=True)["name"] == "flops-80pct"
    assert cli("run", TINY, "--data", stripes, "--out", "a").refuses("flops-80pct")


def test_a_folder_with_other_files_is_left_alone(cli, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    assert cli("run", "--out", tmp_path).refuses("thesis.tex")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
