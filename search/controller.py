"""An LSTM that makes a candidate's choices one by one, trained by PPO on their scores.

Its size and rates are those of Zoph et al., "Learning Transferable Architectures for Scalable
Image Recognition" (2018). The clipping and the number of passes are ours.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from search.space import Candidate, Genes, Space
from search.strategy import Novelty

_UNITS = 100
_LEARNING_RATE = 0.00035
_ENTROPY_WEIGHT = 1e-5
_BASELINE_WEIGHT = 0.95
_CLIP = 0.2
_PASSES = 20
# A sure policy repeats itself, so more are drawn than a batch needs.
_SPARE_DRAWS = 10


class Policy(nn.Module):
    """In float64, so that all ranks and every replay draw the same."""

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.randn(_UNITS))
        self.cell = nn.LSTMCell(_UNITS, _UNITS)
        self.heads = nn.ModuleList(nn.Linear(_UNITS, count) for count in choices)
        self.embeddings = nn.ModuleList(nn.Embedding(count, _UNITS) for count in choices)
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)  # The first batch is then uniformly random.
        self.double()

    def forward(
        self, actions: torch.Tensor, generator: torch.Generator | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each decision's log-probability and entropy. A `generator` first draws into `actions`."""
        inputs, state, decisions = self.start.expand(len(actions), -1), None, []
        for index, (head, embedding) in enumerate(zip(self.heads, self.embeddings, strict=True)):
            state = self.cell(inputs, state)
            choice = Categorical(logits=head(state[0]))
            if generator:
                actions[:, index] = torch.multinomial(choice.probs, 1, generator=generator)[:, 0]
            inputs = embedding(actions[:, index])
            decisions.append(torch.stack([choice.log_prob(actions[:, index]), choice.entropy()]))
        log_probabilities, entropies = torch.stack(decisions, dim=2)
        return log_probabilities, entropies


class Controller:
    """A draw is rewarded with the score of the candidate that it is repaired to."""

    def __init__(
        self, space: Space, population: int, seed: int, starts: Sequence[Genes] = ()
    ) -> None:
        self._space, self._population, self._starts = space, population, starts
        self._novelty = Novelty(space, np.random.default_rng(seed))
        self._generator = torch.Generator().manual_seed(seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._policy = Policy((space.top + 1).tolist())
        self._optimizer = torch.optim.Adam(self._policy.parameters(), _LEARNING_RATE)
        self._scores: dict[Candidate, float] = {}
        self._asked: list[Candidate] = []
        self._episodes: list[tuple[Genes, Candidate]] = []
        self._baseline: float | None = None

    def ask(self) -> list[Candidate]:
        draws = torch.zeros(self._population * _SPARE_DRAWS, len(self._space.top), dtype=torch.long)
        with torch.no_grad():
            self._policy(draws, self._generator)
        batch = self._novelty.batch(self._population, [*self._starts, *draws.numpy()])
        self._episodes = list(
            zip(draws.numpy(), self._novelty.repaired[len(self._starts) :], strict=False)
        )
        self._asked, self._starts = [self._space.candidate(genes) for genes in batch], ()
        return self._asked

    def tell(self, scores: Sequence[float]) -> None:
        self._scores.update(zip(self._asked, scores, strict=True))
        episodes = [
            (genes, self._scores[each]) for genes, each in self._episodes if each in self._scores
        ]
        if len(episodes) < 2:
            return
        rewards = torch.tensor([reward for _, reward in episodes], dtype=torch.float64)
        # One network that fails outright would drown all other differences.
        rewards = rewards.clamp(min=rewards.quantile(0.1, interpolation="higher").item())
        mean = rewards.mean().item()
        self._baseline = mean if self._baseline is None else self._baseline
        advantages = rewards - self._baseline
        self._baseline += (1 - _BASELINE_WEIGHT) * (mean - self._baseline)
        scale = advantages.square().mean().sqrt().clamp(min=1e-12)
        self._improve(torch.tensor(np.array([genes for genes, _ in episodes])), advantages / scale)

    @torch.enable_grad()
    def _improve(self, actions: torch.Tensor, advantages: torch.Tensor) -> None:
        before = self._policy(actions)[0].detach()
        for _ in range(_PASSES):
            log_probabilities, entropies = self._policy(actions)
            ratios = (log_probabilities - before).exp()
            gains = torch.stack([ratios, ratios.clamp(1 - _CLIP, 1 + _CLIP)]) * advantages[:, None]
            self._optimizer.zero_grad()
            (-gains.amin(dim=0).mean() - _ENTROPY_WEIGHT * entropies.mean()).backward()
            self._optimizer.step()
