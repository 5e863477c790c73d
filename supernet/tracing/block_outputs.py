"""The outputs of a model's residual blocks, such as a transformer's hidden states."""

from dataclasses import dataclass

import numpy as np
import torch

from supernet.graph import FIXED
from supernet.layout import Layout
from supernet.recording import Ids


@dataclass(frozen=True)
class BlockOutput:
    block: str
    dim: int
    """That of its channels."""
    atoms: Ids
    """Of each channel, in the whole model."""

    def kept_by(self, narrow: Layout) -> torch.Tensor:
        """The positions of the channels that a narrower model still has."""
        kept = np.concatenate([[FIXED], *narrow.orders])
        return torch.from_numpy(np.flatnonzero(np.isin(self.atoms, kept)))
