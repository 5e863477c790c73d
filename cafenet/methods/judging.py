"""Judge a trained network's channels by their importance, and refit it after a cut."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cafenet.engine.hardware import Runtime
from cafenet.errors import TrainingDiverged
from cafenet.tasks.probing import ProbedTask
from search.importance_cut import Saliency
from supernet.layout import Cut
from supernet.network import Supernet
from supernet.pruning.refit import refit
from supernet.pruning.saliency import Estimates, estimate_saliency
from supernet.space import SearchSpace


@dataclass
class Judge:
    """All goes by the last `measure`. The first rank sorts, since each rounds otherwise."""

    task: ProbedTask
    refit_passes: int
    runtime: Runtime
    _estimates: Estimates = field(init=False)

    def measure(self, net: Supernet) -> None:
        try:
            with self.runtime.hardware.bf16_matmul():
                self._estimates = estimate_saliency(net, self.task.probes())
                if self._estimates.importance.is_flat:
                    # A model that fits its labels exactly has no gradient to judge by.
                    self._estimates = estimate_saliency(net, self.task.probes(of_outputs=True))
        except FloatingPointError as error:
            advice = "Check the loss, or lower shrink.lr or supernet.lr."
            raise TrainingDiverged(f"{error} {advice}") from error

    def sort(self, net: Supernet) -> None:
        # On every rank, since ranking frees the Gram matrices.
        orders = self._estimates.importance.orders
        net.width.reorder(self.runtime.ranks.from_leader(lambda: orders))

    def losses(self, space: SearchSpace, weights: Mapping[str, float]) -> Saliency:
        """This rank's own, of the sorted network's widths. `weights` are by dimension."""
        return self._estimates.losses(space, weights)

    def refit(self, wide: Supernet, narrow: Supernet, cut: Cut) -> None:
        if self.refit_passes:
            probes = self.task.probes()
            with self.runtime.progress.task("Refitting", 1), self.runtime.hardware.bf16_matmul():
                refit(wide, narrow, cut, probes, self._estimates, self.refit_passes)
            if any(each.max_width < wide.widest[each.name] for each in narrow.resolution.variables):
                self.task.recalibrate(narrow.model, len(probes))
        self.runtime.ranks.share(narrow)
