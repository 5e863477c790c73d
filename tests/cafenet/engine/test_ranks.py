"""Two gloo processes under torchrun, on the loopback interface. They share no folder.

Starting them takes longer than their work, so all cases share two launches: one that is killed,
and one that goes on from there.
"""

import json
import shutil
from pathlib import Path

import torch

import cafenet
from cafenet.runs.folder import RunFolder
from experiments.kills import outcome_of
from tests.support import ROOT, TINY, mlp, read_json, torchrun

SCRIPT = Path(__file__).with_name("on_two_ranks.py")
ALWAYS_MIN_MIN = "--set=supernet.min_min_share=1"
BRIEF = ("--set=search.population=3", "--set=search.generations=1")


def test_two_ranks(cli, stripes):
    cells = ["cells", str(TINY), "--model=nasnet@n=1,p=48", f"--data={stripes}", *BRIEF]
    commands = {
        "run": ["run", str(TINY), f"--data={stripes}", "--out=run", ALWAYS_MIN_MIN],
        "cells": [*cells, "--out=cells"],
        "search": ["search", "further", "--budget=30%", *BRIEF],
        "retrain": ["retrain", "further"],
    }
    killed = torchrun(SCRIPT, "killed", json.dumps(commands), PYTHONPATH=str(ROOT))
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert not RunFolder("rank0/run").result()
    ranks_agree_on_each_step(*notes("killed"))

    resumed = torchrun(SCRIPT, "resumed", json.dumps(commands), PYTHONPATH=str(ROOT))
    assert resumed.returncode == 0, resumed.stderr
    assert not [each for each in Path("rank1").iterdir() if each.is_dir()]
    the_run_goes_on_and_searches_as_one_process(stripes)
    further = (cafenet.load("rank0/further", network=each) for each in ("flops-30pct", "searched"))
    assert len({sum(each.numel() for each in one.parameters()) for one in further}) == 2
    assert cli(*cells, "--out=cells").status == 0
    assert outcome_of(Path("rank0/cells")) == outcome_of(Path("cells"))
    shrink_shares_the_batches_and_ends_with_one_model(*notes("shrinking"))
    first, second = notes("capturing")
    assert first == second
    assert first["replays"]
    for own in notes("averaging"):
        gradients_are_those_of_one_process(own)


def notes(name):
    return [read_json(f"rank{rank}/{name}.json") for rank in (0, 1)]


def ranks_agree_on_each_step(first, second):
    assert first["steps"] == second["steps"]
    assert len({pattern for _, pattern in first["steps"]}) > 1
    assert first["weights"] == second["weights"]
    assert first["inputs"] != second["inputs"]


def the_run_goes_on_and_searches_as_one_process(stripes):
    first, second = (Path(f"rank{rank}/run.out").read_text() for rank in (0, 1))
    assert "Training supernet" not in first
    assert (first.count("The report is"), second) == (1, "")
    assert cafenet.load("rank0/run")(torch.zeros(1, 3, 8, 8)).isfinite().all()

    alone = shutil.copytree(Path("rank0/run"), Path("alone"))
    for name in ("result.json", "stages.json", "candidates.jsonl"):
        (alone / name).unlink()
    cafenet.run(TINY, data=stripes, out=alone, quiet=True)
    assert outcome_of(alone) == outcome_of(Path("rank0/run"))


def shrink_shares_the_batches_and_ends_with_one_model(first, second):
    for name in ("same", "sharded"):
        ours, theirs = first[name].pop("seen"), second[name].pop("seen")
        assert len(ours) == len(theirs) == 128
        assert len({*ours[:64], *theirs[:64]}) == len({*ours[64:], *theirs[64:]}) == 128
        assert set(ours[:64]) != set(ours[64:])
        assert first[name] == second[name]
        stored = cafenet.load(f"rank0/{name}", model=mlp(8, 64, 3))
        assert stored[0].weight.tolist() == first[name]["weights"][0]
    assert "whole set" in first["refusal"]
    assert "at least one" in second["too few"]
    assert first["epoch"] == 0


def gradients_are_those_of_one_process(own):
    for case in own.values():
        assert {key.split(".")[0] for key in case["differences"]} == {"first", "rare", "last"}
        assert max(case["differences"].values()) < 1e-4
