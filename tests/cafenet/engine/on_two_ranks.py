"""What `test_ranks.py` starts under torchrun. Each rank notes what it saw, in its own folder."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import cafenet
from cafenet.cli.commands import run_command_line
from cafenet.engine.distributed import Ranks
from cafenet.engine.trainer import Trainer
from cafenet.methods.supernet_steps import MinMinStep
from cafenet.runs.tensor_files import checksum
from tests.cafenet.engine.trainings import Batches, trained
from tests.graphs import taped_graphs
from tests.support import blobs, mlp

RANK = int(os.environ["RANK"])


def note(name, content):
    Path(f"{name}.json").write_text(json.dumps(content))


def command(name, arguments):
    with open(f"{name}.out", "w") as out, redirect_stdout(out), redirect_stderr(out):
        try:
            run_command_line(arguments)
        except SystemExit as stop:
            status = stop.code
    assert not status, Path(f"{name}.out").read_text()


@contextmanager
def dying_after(phase):
    """Until then, each rank notes its own choices and weights."""
    notes = {"steps": [], "weights": [], "inputs": []}
    sliced_loss, end_epoch = MinMinStep._sliced_loss, Trainer._end_epoch

    def noting_loss(step, batch, widths, pattern):
        loss = sliced_loss(step, batch, widths, pattern)
        loss.register_hook(lambda _: notes["steps"].append([widths, pattern]))
        notes["inputs"].append(batch[0].sum().item())
        return loss

    def noting_end(trainer, *rest):
        end_epoch(trainer, *rest)
        state = trainer._model.state_dict()
        notes["weights"].append(checksum({key: each.contiguous() for key, each in state.items()}))
        note("killed", notes)
        torch.distributed.barrier()
        if RANK == 1 and trainer._name == phase:
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        patch.object(MinMinStep, "_sliced_loss", noting_loss),
        patch.object(Trainer, "_end_epoch", noting_end),
    ):
        yield


def shrinking():
    import torchmetrics

    seen, notes = [], {}
    inputs = torch.randn(128, 8, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, inputs[:, :3].argmax(1))
    torch.manual_seed(RANK)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3))

    def batch_loss(model, batch):
        if model.training and model[0].out_features < 64:
            seen.extend(batch[0][:, 0].tolist())
        return F.cross_entropy(model(batch[0]), batch[1])

    sampler = DistributedSampler(data, 2, RANK)
    loaders = {"same": DataLoader(data, 16, True), "sharded": DataLoader(data, 16, sampler=sampler)}
    right = torchmetrics.classification.MulticlassAccuracy(3, average="micro")
    options = {"budget": "50%", "epochs": 2, "batch_loss": batch_loss, "metric": right}
    for name, train in loaders.items():
        seen.clear()
        result = cafenet.shrink(model, train, data, out=name, **options)
        weights = [each.tolist() for each in result.model.parameters()]
        notes[name] = {"seen": list(seen), "weights": weights, "metric": result.small.metric}
    refused = {"refusal": (data, loaders["sharded"]), "too few": (DataLoader(data, 128), data)}
    for name, (train, val) in refused.items():
        try:
            cafenet.shrink(model, train, val, budget="50%")
        except cafenet.InputError as error:
            notes[name] = str(error)
    note("shrinking", notes | {"epoch": sampler.epoch})


class Uneven(nn.Module):
    """Only the second rank uses `rare`, and none uses `unused`."""

    def __init__(self, recomputes):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.recomputes = nn.Embedding(4, 8, sparse=True), recomputes
        self.unused, self.rare, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, rank, batch):
        x = self.first(torch.tensor([rank, 2 + batch]))
        x = self.rare(x) if rank else x
        # With this, the gradient of `last` arrives twice in one backward pass.
        more = checkpoint(self.last, x, use_reentrant=True) if self.recomputes else 0
        return (self.last(x) + more).square().mean()


def averaging():
    ranks, notes = Ranks.joined(), {}
    for name, recomputes in {"plain": False, "recomputed": True}.items():
        model, alone = Uneven(recomputes), Uneven(recomputes)
        (sum(alone(rank, batch) for rank in (0, 1) for batch in (0, 1)) / 2).backward()
        for batch in (0, 1):
            model(RANK, batch).backward()
        ranks.average_gradients(list(model.parameters()))
        notes[name] = {"differences": {}}
        for key, parameter in model.named_parameters():
            ours, theirs = parameter.grad, alone.get_parameter(key).grad
            if ours is not None or theirs is not None:
                difference = (ours - theirs).to_dense().norm() / theirs.to_dense().norm()
                notes[name]["differences"][key] = difference.item()
    note("averaging", notes)


def capturing():
    """The passes are replayed, and the ranks' gradients are averaged between the replays."""
    torch.manual_seed(0)
    model, ranks = mlp(8, 8, 3), Ranks.joined()
    task = Batches(blobs(seed=RANK))
    eager = trained(model, task, ranks=ranks)
    with taped_graphs() as graphs:
        captured = trained(model, task, ranks=ranks, hardware={"captures": True})
    torch.testing.assert_close(captured, eager)
    note("capturing", {"replays": graphs.replays, "weights": checksum(captured)})


def waiting():
    """As if the user had started a group with little patience."""
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.05))
    assert Ranks.joined().from_leader(lambda: time.sleep(0.5) or "profile") == "profile"


if __name__ == "__main__":
    launch, commands = sys.argv[1], json.loads(sys.argv[2])
    os.makedirs(f"rank{RANK}", exist_ok=True)
    os.chdir(f"rank{RANK}")
    patch("cafenet.methods.context._TIMING_SECONDS", 0.0).start()
    if launch == "killed":
        with dying_after("supernet-2"):
            command("run", commands["run"])
    for name, arguments in commands.items():
        if name == "search" and RANK == 0:
            shutil.copytree("run", "further")
        command(name, arguments)
    shrinking()
    averaging()
    capturing()
    waiting()
