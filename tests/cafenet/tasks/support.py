import time

import torch
import torch.nn.functional as F

from cafenet.engine.distributed import Ranks
from cafenet.tasks.data_file import UserData
from cafenet.tasks.dry_run import dry_run
from cafenet.tasks.loader import Loader

CPU = torch.device("cpu")


def task_of(model, train, val=None, *, seconds=None, trains=True, is_trained=True, **functions):
    return dry_run(
        model,
        Loader(train, "train", CPU),
        Loader(train if val is None else val, "val", CPU),
        UserData(**functions),
        calibration_examples=128,
        seed=0,
        is_trained=is_trained,
        trains=trains,
        deadline=seconds and time.perf_counter() + seconds,
        ranks=Ranks(),
    )


def fitted(model, batches, loss=F.cross_entropy):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for inputs, labels in batches * 8:
        optimizer.zero_grad()
        loss(model(inputs), labels).backward()
        optimizer.step()
    return model.eval()
