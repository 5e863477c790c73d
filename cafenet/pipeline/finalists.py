"""A second opinion on a search's finalists: each is briefly trained on its own."""

from cafenet.data.sources import digest
from cafenet.pipeline.job import Job
from cafenet.pipeline.scoring import finite_or_worst
from cafenet.seeding import derive_seed, seeded
from cafenet.training.objective import Measure, mean_over
from cafenet.training.steps import PlainStep
from cafenet.zoo.resetting import reset_parameters
from supernet.network import Widths


def trained_score(job: Job, widths: Widths, measure: Measure, batch_size: int) -> float:
    """On the validation images. All finalists get the same seed, and so the same batches."""
    setup, trainer, (train, validation) = job.setup, job.trainer, job.search_parts
    settings, seed = setup.recipe.trial, derive_seed(setup.recipe.seed, "finalist")
    network = setup.net.extract(widths)
    with seeded(seed):
        reset_parameters(network)
    loss = setup.objective.loss(settings.label_smoothing)
    step = PlainStep(trainer.hardware.place(network), loss)
    trainer.train(f"search-{digest(dict(widths))[:8]}", network, step, train, settings, seed)
    trainer.settle_statistics(network, train, settings)

    def score() -> float:
        with seeded(seed):
            return mean_over(network.eval(), trainer.batcher.plain(validation, batch_size), measure)

    # The ranks must agree on the winner, and their rounding may differ.
    return finite_or_worst(trainer.ranks.from_leader(score))
