"""Distillation from the original: of its outputs, and of the hidden states that remain.

On examples that the original has learnt by heart, its outputs say little more than the labels.
What lies within it still does, and the student's channels are some of its own, so they need no
projection.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from cafenet.engine.steps import PlainStep, Step
from cafenet.recipes.schema import RetrainSettings, ShrinkSettings
from cafenet.seeding import same_streams, seeded
from cafenet.tasks.agreement import distance
from cafenet.tasks.batch import Batch, cloned, upcast
from cafenet.tasks.outputs import Outputs, divergence
from cafenet.tasks.task import Task
from supernet.devices import plain_encoders
from supernet.network import Supernet
from supernet.pruning.features import last_features
from supernet.routes import routed
from supernet.tensors import Inputs, device_of

# With this weight in all, the hidden states' gradient is about as large as a cross-entropy's.
_MOST_HIDDEN_WEIGHT = 10
# The gate recalls about so many steps.
_RECENT_STEPS = 20
# The gradient of a direction has no bound as its vector fades, so no vector counts as shorter
# than this share of the targets' mean length.
_FAINT = 0.01


@dataclass(frozen=True, eq=False)
class HiddenState:
    layer: str
    is_input: bool
    """Whether it is what the layer reads, and not what it returns."""
    dim: int
    """That of its channels."""
    kept: torch.Tensor
    """The positions of the student's channels among the teacher's."""
    weight: float


States = dict[HiddenState, torch.Tensor]


@dataclass(frozen=True)
class Teacher:
    model: nn.Module
    task: Task
    settings: ShrinkSettings | RetrainSettings
    net: Supernet | None = None
    """The one that holds `model`, if the students are cut from it."""

    def step(self, student: nn.Module, narrow: Supernet | None = None) -> Step:
        """Without the `narrow` supernet that holds the student, only the outputs are compared."""
        settings, task = self.settings, self.task
        if not settings.distill or task.outputs.kind == "none":
            return PlainStep(student, task)
        task.eval_mode(self.model)
        states, threshold = [], None
        if isinstance(settings, ShrinkSettings):
            states = self._hidden_states(self.net, narrow, settings) if self.net and narrow else []
            if task.outputs.has_labels:
                threshold = loss_when_behind(task.original_loss, settings)
        share, temperature = settings.distill, settings.temperature
        return DistillingStep(
            student, self.model, task, share, temperature, states, threshold, self._draws
        )

    def _hidden_states(
        self, net: Supernet, narrow: Supernet, settings: ShrinkSettings
    ) -> list[HiddenState]:
        layout, device, states = narrow.width.layout, device_of(narrow), []
        if settings.feature_weight and (last := last_features(net, self._example)):
            kept, weight = last.kept_by(layout).to(device), settings.feature_weight
            states.append(HiddenState(last.layer, True, last.reader.dim, kept, weight))
        dropped = {block.name for block in narrow.depth.dropped(narrow.widest)}
        blocks = [each for each in net.found.block_outputs if each.block not in dropped]
        for each in blocks if settings.block_weight else ():
            kept, weight = each.kept_by(layout).to(device), settings.block_weight / len(blocks)
            states.append(HiddenState(each.block, False, each.dim, kept, weight))
        return states

    @cached_property
    def _example(self) -> Inputs:
        with seeded(0):
            return self.task.inputs(self.model, upcast(self.task.train.first)).with_batch_size(2)

    @cached_property
    @torch.no_grad()
    def _draws(self) -> bool:
        """Whether it draws noise of its own even in eval mode, as a masked autoencoder does."""
        predictions = []
        for seed in range(2):
            with seeded(seed):
                result = cloned(self._example).feed(self.model)
            predictions.append(self.task.outputs.prediction(result))
        return not torch.equal(*predictions)


@dataclass(eq=False)
class DistillingStep(Step):
    student: nn.Module
    teacher: nn.Module
    task: Task
    share: float
    temperature: float
    states: Sequence[HiddenState] = ()
    threshold: float | None = None
    """The teacher is asked only while the student's recent loss is above it."""
    teacher_draws: bool = False

    def __post_init__(self) -> None:
        self._lag = torch.zeros((), device=device_of(self.student))
        self._teaches = self.threshold is None
        # Beyond that weight all else is scaled down instead, so that SGD's steps stay bounded.
        hidden_weight = self.share * sum(state.weight for state in self.states)
        self._scale = 1 / max(1, hidden_weight / _MOST_HIDDEN_WEIGHT)

    def prepare(self, batch: Batch, rng: np.random.Generator) -> tuple[Batch, bool]:
        return batch, self._teaches

    def __call__(self, prepared: tuple[Batch, bool]) -> torch.Tensor:
        batch, teaches = prepared
        if teaches:
            loss, imitation = self._losses(batch)
            total = self._scale * ((1 - self.share) * loss + self.share * imitation)
        else:
            total = loss = self.task.forward(self.student, batch).loss
        if self.threshold is not None:
            self._lag.lerp_(loss.detach().float() - self.threshold, 1 / _RECENT_STEPS)
        return total

    def review(self) -> None:
        self._teaches = self.threshold is None or bool(self._lag > 0)

    def state(self) -> dict[str, torch.Tensor]:
        return {"lag": self._lag}

    def _losses(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The task's own, and the distance from the teacher in the loss's first call of the model.

        The teacher gets the very inputs of that call, with any noise that the loss has drawn.
        """
        calls: list[tuple[Any, States, Any, States]] = []

        def beside_teacher(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if calls:
                return forward(*args, **kwargs)
            taught = self._taught(Inputs(args, kwargs))
            with noted(self.student, self.states, _forked) as own_states:
                calls.append((forward(*args, **kwargs), own_states, *taught))
            return calls[0][0]

        outputs = self.task.outputs
        with routed(self.student, beside_teacher):
            if outputs.has_labels:
                loss = self.task.forward(self.student, batch).loss
            else:  # The task's loss would run the original a second time.
                result = self.task.caller.result(self.student, batch)
                loss = distance(result, calls[0][2], batch, outputs, self.temperature)
        if not calls:
            return loss, loss
        [(result, own_states, targets, states)] = calls
        imitation = output_error(result, targets, loss, batch, outputs, self.temperature)
        for state, own in own_states.items():
            # LayerDrop skips a block, and at another resolution maps have other sizes.
            if state in states and own.shape == states[state].shape:
                error = direction_error(own, states[state], state.dim)
                imitation = imitation + state.weight * error
        return loss, imitation

    @torch.no_grad()
    def _taught(self, inputs: Inputs) -> tuple[Any, States]:
        streams = same_streams() if self.teacher_draws else nullcontext()
        with streams, plain_encoders(), noted(self.teacher, self.states, _selected) as states:
            # The student's hooks have seen the inputs already.
            return cloned(inputs).feed(self.teacher.forward), states


def loss_when_behind(original_loss: float, settings: ShrinkSettings) -> float | None:
    """Any nearer, the original holds its student back more than it helps."""
    if settings.distill_on == "all" or settings.distill == 1:
        return None
    return original_loss + (settings.behind_ratio - 1) * abs(original_loss)


def output_error(
    result: Any,
    targets: Any,
    loss: torch.Tensor,
    batch: Batch,
    outputs: Outputs,
    temperature: float,
) -> torch.Tensor:
    """Between what two models return, at the positions that the student's `loss` reads."""
    if not outputs.has_labels:
        return loss  # It is that distance already.
    own, wanted = outputs.logits(result), outputs.logits(targets)
    if own.shape != wanted.shape:
        # Their number may depend on the weights, as a detector's regions do.
        return loss
    if outputs.kind == "classes" and (dim := outputs.class_dim) is not None:
        return divergence(own, wanted, outputs.counted(own, batch).unsqueeze(dim), dim, temperature)
    counted = _read_by(loss, outputs.prediction(result))
    own, wanted = (upcast(each).where(counted, 0) for each in (own, wanted))
    if outputs.kind == "binary":
        chances = (wanted / temperature).sigmoid()
        entropy = partial(F.binary_cross_entropy_with_logits, target=chances, reduction="sum")
        total = (entropy(own / temperature) - entropy(wanted / temperature)) * temperature**2
        return total / counted.sum().clamp(min=1)
    labels = outputs.labels(batch)
    # Unless the labels give the outputs a unit, the error is a share of their size.
    has_unit = labels is not None and labels.numel() == own.numel()
    size = counted.sum().clamp(min=1) if has_unit else wanted.square().sum().clamp(min=1e-12)
    return (own - wanted).square().sum() / size


def direction_error(own: torch.Tensor, wanted: torch.Tensor, dim: int) -> torch.Tensor:
    """The mean squared distance between the directions of the vectors along `dim`.

    A few examples or tokens can be far stronger than the rest, and would drown a plain error.
    """
    own, wanted = upcast(own), upcast(wanted)
    own_lengths, lengths = (each.norm(dim=dim, keepdim=True) for each in (own, wanted))
    shortest = (_FAINT * lengths.mean()).clamp(min=1e-12)
    distances = own / own_lengths.clamp(min=shortest) - wanted / lengths.clamp(min=shortest)
    return distances.square().sum(dim).mean()


@contextmanager
def noted(
    model: nn.Module,
    states: Sequence[HiddenState],
    split: Callable[[torch.Tensor, HiddenState], tuple[torch.Tensor, torch.Tensor]],
) -> Iterator[States]:
    """Yields a dict that gets each state. `split` gives what goes on, and what is noted."""
    seen: States = {}

    def note(state: HiddenState, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if state.is_input and args:
            onward, seen[state] = split(args[0], state)
            return forward(onward, *args[1:], **kwargs)
        result = forward(*args, **kwargs)
        if state.is_input:
            return result
        is_bare = torch.is_tensor(result)
        onward, seen[state] = split(result if is_bare else result[0], state)
        return onward if is_bare else type(result)([onward, *result[1:]])

    with ExitStack() as routes:
        for state in states:
            routes.enter_context(routed(model.get_submodule(state.layer), partial(note, state)))
        yield seen


def _selected(tensor: torch.Tensor, state: HiddenState) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor, tensor.index_select(state.dim, state.kept)


def _forked(tensor: torch.Tensor, state: HiddenState) -> tuple[torch.Tensor, torch.Tensor]:
    return _Fork.apply(tensor, state.dim)


class _Fork(torch.autograd.Function):
    """The second copy passes on a gradient only at positions where the first gets one. So the
    student does not spend itself on padding, or on anything else that the loss never reads.

    It saves no tensor, which a checkpointed block would miss when it runs again.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.dim = dim
        return tensor.clone(), tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        onward, of_copy = gradients
        return onward + of_copy * onward.any(dim=ctx.dim, keepdim=True), None


def _read_by(loss: torch.Tensor, prediction: torch.Tensor) -> torch.Tensor:
    """Which values have a say in the loss. A mask or a matching may leave out most."""
    gradient = None
    if loss.requires_grad and prediction.requires_grad:
        [gradient] = torch.autograd.grad(loss, prediction, retain_graph=True, allow_unused=True)
    return prediction.isfinite() if gradient is None else gradient != 0
