"""Every phase and epoch has a seed of its own, so a resumed run needs no generator state."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")


@contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Seed the global generators, which layers and users' transforms draw from, for a while."""
    seed, python_state, numpy_state = derive_seed(*parts), random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
