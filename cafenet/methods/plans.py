"""The tasks that `run` and `shrink` have ahead, for the estimate of their time."""

from cafenet.forecast import Phase
from cafenet.methods.presets import kept_share
from cafenet.methods.presets import stage_count as stages_to_budget
from cafenet.methods.shrinking.descent import Descent
from cafenet.methods.shrinking.within_drop import stage_count
from cafenet.recipes.schema import Recipe
from cafenet.runs.folder import RunFolder
from supernet.dimensions.width import pattern_count

# Work is in training steps of one network on one image, or for `shrink` on one batch.
_FORWARD = 0.3
_SANDWICH = 4
_IMPORTANCE = 1.5
_REFIT = 1.5
_REFIT_PASS = 0.7

# Where max_drop ends a descent is not known before.
_CUTS_WITHIN_A_DROP = 8


def announce_shrinking(descent: Descent, baseline: bool) -> None:
    """Under a time limit there is nothing to estimate."""
    if not descent.recipe.shrink.time_limit:
        descent.runtime.progress.expect(_shrink_plan(descent, baseline))


def _shrink_plan(descent: Descent, baseline: bool) -> dict[str, Phase]:
    settings, task, writer = descent.recipe.shrink, descent.task, descent.writer
    done = len(writer.read(RunFolder.stages)) if writer else 0
    has_drop = settings.max_drop is not None
    stages = stages_to_budget(settings, kept_share(descent.net, descent.constraints))
    own = min(stage_count(descent), _CUTS_WITHIN_A_DROP) if has_drop else stages
    cuts = max(0, own - done) + baseline * stages
    sample, passes = len(task.calibration), settings.refit_passes or 0
    plan = {"Measuring importance": Phase(cuts, sample * _IMPORTANCE)}
    plan |= {"Refitting": Phase(cuts, sample * (_REFIT + passes * _REFIT_PASS))} if passes else {}
    plan |= {"Measuring on val": Phase(max(0, own - done), _FORWARD * sample)} if has_drop else {}
    if not settings.epochs:
        return plan
    batches = task.batches_per_epoch(descent.runtime.ranks.size)
    steps = -(-batches // settings.accumulate) * settings.epochs
    return plan | {"Training": Phase(1 + baseline, batches * settings.epochs, steps)}


def run_plan(
    recipe: Recipe, images: int, validation_images: int, stages_done: int
) -> dict[str, Phase]:
    supernet, search, retrain = recipe.supernet, recipe.search, recipe.retrain
    patterns, searched_on = pattern_count(recipe.space.offset), images - validation_images
    step = 1 + _FORWARD * (patterns - 1) * (supernet.pattern == "best")
    epoch = searched_on * (_SANDWICH if supernet.sandwich else step)
    seen = min(validation_images, search.screen_batches * search.batch_size)
    if search.scorer == "exhaustive":
        seen = validation_images + search.calibration_batches * supernet.batch_size
    scored = search.population * search.generations * seen + search.finalists * validation_images
    if search.rank_by == "importance":
        scored = seen + validation_images
    stages, trials = search.stages - stages_done, search.trained_finalists
    retraining = retrain.epochs * images * (1 + 2 * _FORWARD * bool(retrain.distill))
    return {
        # The stages after the first have other titles, such as supernet-10, and fewer epochs.
        **{
            f"Training supernet-{stage}": Phase(
                stage > stages_done,
                epoch * (supernet.later_epochs if stage > 1 else supernet.epochs),
            )
            for stage in range(search.stages, 0, -1)
        },
        "Searching stage": Phase(stages, scored * patterns * _FORWARD),
        "Training search": Phase(trials * bool(stages), recipe.trial.epochs * searched_on),
        "Training retrain": Phase(retrain.seeds * (1 + retrain.uniform + retrain.base), retraining),
    }
