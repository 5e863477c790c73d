"""Every setting, with its type, range and default. docs/recipes.md is generated from here."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictFloat, StrictStr

from cafenet.recipes.durations import as_seconds
from supernet.variables import MAX_OFFSET, MAX_WIDEN, DimensionName

MAX_IMAGE_SIZE = 4096
MAX_EPOCHS = 100_000
OWN_LOADERS = "<loaders>"
"""As `data`, where they were given in Python."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


class ImageSettings(Settings):
    size: int | None = Field(default=None, ge=1, le=MAX_IMAGE_SIZE)
    """Side of the square input. Unset: the images' common shape, or else their median short side;
    224, or a larger zoo model's own, for images above 256 pixels."""
    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear"
    """How pictures are resized to it."""
    channels: Literal[1, 3] | None = None
    """Convert to grey (1) or RGB (3). Unset: RGB for folders and hub models, else as stored."""
    mean: list[float] | None = None
    """Per channel, of pixels / 255. Unset: that of the training images, or of hub weights."""
    std: list[Annotated[float, Field(gt=0)]] | None = None
    """Like `mean`."""
    validation_share: float = Field(default=0.1, gt=0, le=0.5)
    """Share of the training examples that `run` holds out to score candidates, also of your own
    loaders."""
    max_validation: int = Field(default=10_000, ge=2)
    """An upper limit on their number."""
    test_share: float = Field(default=0.2, gt=0, le=0.9)
    """Images set aside for testing, where the data has no test part."""
    memory_gb: float = Field(default=4.0, ge=0)
    """Larger sets are read from disk in each epoch."""
    workers: int | None = Field(default=None, ge=0, le=256)
    """Processes that read such a set. Unset: up to 8, and none for fewer than 10,000 images."""


class AugmentSettings(Settings):
    crop: int = Field(default=4, ge=0, le=MAX_IMAGE_SIZE)
    """Shift by up to this many pixels, with mirrored borders."""
    flip: bool = True
    """Mirror each image left to right in every other epoch."""
    cutout: int = Field(default=0, ge=0, le=MAX_IMAGE_SIZE)
    """Side of a square that is blanked at a random place."""
    resized_crop: bool = False
    """ImageNet's random crop of scale and aspect. Other images get the central 87.5%."""
    least_area: float = Field(default=0.08, gt=0, le=1)
    """The smallest share of an image that such a crop keeps."""


class SpaceSettings(Settings):
    align: int = Field(default=8, ge=1, le=1024)
    """Widths are multiples of this. It halves in narrow groups."""
    least_align: int = Field(default=1, ge=1, le=1024)
    """It halves no further than this. 8 where `latency.device` is a CUDA device, which is slow at
    other widths."""
    min_ratio: float = Field(default=0.1, ge=0, le=1)
    """The least share of the model's width that a group keeps."""
    freeze: list[str] = []
    """Layers that stay whole: names, their parents' names, or glob patterns."""
    dimensions: list[DimensionName] = Field(default=["width", "heads"], min_length=1)
    """What may change: any of `width`, `heads`, `depth` and `resolution`."""
    offset: int = Field(default=1, ge=0, le=MAX_OFFSET)
    """r of locally free sharing. 0 is the usual slimmable network."""
    widen: float = Field(default=1.0, ge=1, le=MAX_WIDEN)
    """How much wider than the model a group may become."""
    fit_config: bool = False
    """Allow only shapes that a Hugging Face model's config can state, and update that config."""


class ScheduleSettings(Settings):
    warmup: float = Field(default=0.05, ge=0, lt=1)
    """Share of the steps over which the rate rises."""
    decay: Literal["cosine", "linear"] = "cosine"
    """How it then falls to zero."""
    accumulate: int = Field(default=1, ge=1, le=65_536)
    """Batches whose gradients are averaged for one step."""
    clip_norm: float | None = Field(default=None, gt=0)
    """The largest norm of a step's gradient. Unset: no clipping."""


class TrainingSettings(ScheduleSettings):
    epochs: int = Field(default=30, ge=1, le=MAX_EPOCHS)
    """Passes over the training data."""
    batch_size: int = Field(default=128, ge=2)
    """Images a batch, over all ranks. Your own loaders keep their size."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """`muon` orthogonalises the updates of dense convolutions, and leaves the rest to SGD."""
    lr: float = Field(default=0.1, gt=0)
    """Peak learning rate."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """Nesterov momentum of SGD."""
    weight_decay: float = Field(default=5e-4, ge=0)
    """Not applied to biases and norms."""
    muon_lr: float = Field(default=0.04, gt=0)
    """Peak learning rate of the weights that Muon updates."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    """Of the default cross-entropy."""
    small_images: float = Field(default=0.0, ge=0, lt=1)
    """Share of the steps, from the start, that see images at 3/4 of their size."""


class SupernetSettings(TrainingSettings):
    later_epochs: int = Field(default=10, ge=1, le=MAX_EPOCHS)
    """Epochs of each stage after the first."""
    whole: bool = False
    """Train the widest network in place of drawn ones, and then sort its channels by importance.
    The cut that loses the least is a candidate; with `search.rank_by=importance`, the only one."""
    refit_passes: int = Field(default=1, ge=0, le=100)
    """With `whole`: of the refit after each cut, as in `shrink`."""
    budget_share: float = Field(default=0.0, ge=0, le=1)
    """Share of the drawn widths that one common ratio rescales onto the stage's budget."""
    pattern: Literal["best", "random"] = "best"
    """Which pattern of the drawn widths learns: the one with the least loss (min-min), or any."""
    min_min_share: float = Field(default=0.125, ge=0, le=1)
    """Share of the steps in which the patterns compete for `best`. The others train the plain
    prefix. The paper has 1, which takes half as long again."""
    sandwich: bool = False
    """Each step trains the widest network on the labels, and the narrowest and two drawn ones on
    its outputs. It takes about four times the time and memory."""
    decay_unused: bool = False
    """Whether weight decay also shrinks the channels that a step did not use."""
    step: Literal["auto", "sliced", "masked"] = "auto"
    """How drawn widths run: as slices of the weights, or `masked` at full width, which one CUDA
    graph can hold. `auto` masks on CUDA, wherever that gives the same outputs."""


class SearchSettings(Settings):
    strategy: Literal["evolution", "random", "controller", "greedy"] = "evolution"
    """NSGA-II, as many random candidates, an LSTM trained by PPO, or AutoSlim's slimming by one
    bin at a time. That takes as many candidates as it needs, and finds neither fronts nor cells."""
    stages: int = Field(default=3, ge=1, le=100)
    """Rounds of training and search, over which the budget falls linearly."""
    population: int = Field(default=40, ge=2, le=10_000)
    """Candidates in a generation."""
    generations: int = Field(default=10, ge=1, le=100_000)
    """Generations in a stage, the random first one included."""
    bins: Literal["sensitive", "equal"] = "sensitive"
    """Whether a bin costs the same in every group, or is the same share of every group's width."""
    first_bin_size: float | None = Field(default=None, gt=0)
    """beta of the first stage. Unset: a typical group gets 4 bins."""
    last_bin_size: float | None = Field(default=None, gt=0)
    """beta of the last stage. Unset: a typical group gets up to 16 bins."""
    bin_schedule: Literal["linear", "geometric"] = "linear"
    """How beta falls in between."""
    metric: Literal["loss", "accuracy"] = "loss"
    """What ranks candidates. A run's own metric takes the place of accuracy."""
    rank_by: Literal["score", "law", "importance"] = "law"
    """What the strategy maximises: the [law](method.md#the-law) that fits the scores of
    `population * generations` probes, or each candidate's own `score`, which is the default
    with `weights`, `supernet.whole` or an accuracy. `importance` takes the cut of `supernet.whole`,
    without a search."""
    width_prior: float | None = Field(default=None, ge=0, le=100)
    """In the law: the weight of the groups' mean slope, beside each one's own. Unset: it rises
    with the retraining's length. Above 0, it asks for the law in place of `score`."""
    flops_exponent: float = Field(default=0.0, ge=-1, le=0)
    """w of the objective accuracy * (FLOPs / target)^w; EfficientNet's is -0.07. Unless it is 0,
    candidates may lie anywhere below the budget."""
    scaling_step: float = Field(default=0.1, ge=0.01, le=0.4)
    """`cafenet scale`: the step of its grid of width and resolution ratios."""
    scorer: Literal["racing", "exhaustive"] = "racing"
    """Screen on a few images and race the best, or give every pattern all validation images."""
    batch_size: int = Field(default=128, ge=2)
    """Validation images a pass. The racing scorer takes batch-norm statistics from each batch."""
    screen_batches: int = Field(default=4, ge=1)
    """Racing: the batches that every candidate sees."""
    finalists: int = Field(default=8, ge=1, le=10_000)
    """The best candidates, which go on to more images."""
    trained_finalists: int = Field(default=0, ge=0, le=100)
    """Train so many of the last stage's best, and the uniform network, from scratch by the `trial`
    settings. The best on the validation images wins."""
    calibration_batches: int = Field(default=20, ge=1)
    """Exhaustive: the training batches that give a pattern's batch-norm statistics."""


class RetrainSettings(TrainingSettings):
    epochs: int = Field(default=60, ge=1, le=MAX_EPOCHS)
    """Passes over all training data."""
    inherit: bool = False
    """Fine-tune the supernet's weights instead of starting from scratch."""
    distill: float = Field(default=0.0, ge=0, le=1)
    """Share of the loss that follows the outputs of the original model. Needs `weights`."""
    temperature: float = Field(default=2.0, gt=0)
    """Of that distillation."""
    compile: bool = False
    """Train through `torch.compile`, which pays on a GPU once a training takes minutes."""
    seeds: int = Field(default=1, ge=1, le=100)
    """Trainings of each network, to show the spread. The first is the one handed back."""
    uniform: bool = True
    """Also train the uniformly scaled network of the same cost, as a baseline."""
    base: bool = False
    """Also train the model at its own widths, for comparison."""


class TrialSettings(TrainingSettings):
    epochs: int = Field(default=10, ge=1, le=MAX_EPOCHS)
    """Of each candidate of `cafenet scale` and `cafenet cells`, and of each trained finalist."""


RATE_RULE = re.compile(r"(\d*\.?\d+(?:e-?\d+)?) ?(\* ?cut|/ ?fan_in)")


def _as_rate(value: object) -> object:
    if isinstance(value, str) and not ((rule := RATE_RULE.fullmatch(value)) and float(rule[1])):
        raise ValueError('should be a number, or a rule such as "0.005 * cut" or "0.06 / fan_in"')
    return value


class ShrinkSettings(ScheduleSettings):
    preset: Literal["auto", "convnet", "transformer", "language-model"] = "auto"
    """The [preset](#presets) that fills in what you leave unset. `auto` picks it by what carries
    the model's FLOPs."""
    clip_norm: float | None = Field(default=None, gt=0)
    """The largest norm of a step's gradient. Only `convnet` has none."""
    epochs: int = Field(default=5, ge=0, le=MAX_EPOCHS)
    """Passes over `train`. With 0, it is read only to choose the channels and to refit. Under a
    `time_limit`, the default is as many as fit."""
    time_limit: Annotated[float | None, BeforeValidator(as_seconds)] = Field(default=None, gt=0)
    """For the whole call: seconds, or a duration such as `10m` or `1h30m`."""
    max_drop: float | None = Field(default=None, ge=0)
    """The most that the metric on `val` may worsen, in its own units."""
    batch_size: int | None = Field(default=None, ge=1)
    """For a `Dataset`, on each rank. Unset: 64, or less for a small set."""
    lr: Annotated[Annotated[float, Field(gt=0)] | str, BeforeValidator(_as_rate)] = "0.005 * cut"
    """Peak rate of AdamW: a number, or one of two rules. In `"N * cut"`, `cut` is 1 for a budget
    of 25% or less, 0.44 for 50%, and 0.1 from 76%. `"N / fan_in"` divides by the layers' median
    fan-in, and stays within 0.00005 and 0.002."""
    kernel_lr: Annotated[Annotated[float, Field(ge=0, lt=1)] | str, BeforeValidator(_as_rate)] = 0.0
    """Peak rate of Muon, as a share of each kernel's size, for dense convolutions with up to 128
    outputs: a number, or a rule as for `lr`. With 0, AdamW trains them."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Of AdamW. Not applied to biases and norms."""
    epochs_without_dropout: int = Field(default=0, ge=0, le=MAX_EPOCHS)
    """The first epochs, in which dropout and stochastic depth are off."""
    distill: float = Field(default=0.5, ge=0, le=1)
    """Share of the loss that follows the original. With 0 the original is never run, and with 1
    every step follows it alone."""
    distill_on: Literal["all", "behind"] = "behind"
    """The steps that distil: all, or those while the student is behind the original."""
    behind_ratio: float = Field(default=3.0, ge=1)
    """The student is behind while its recent loss is over so many times the original's."""
    temperature: float = Field(default=2.0, gt=0)
    """Of the distillation of classes."""
    outputs: Literal["auto", "logits", "features"] = "auto"
    """What the outputs are, [where `train` has no labels](loaders.md#without-labels)."""
    feature_weight: float = Field(default=20.0, ge=0)
    """Of the error in the direction of the last layer's inputs, beside that in the outputs."""
    block_weight: float = Field(default=0.0, ge=0)
    """Of the same error in the residual blocks' outputs."""
    allocation: Literal["importance", "uniform"] = "importance"
    """With `uniform`, the result is the network of `baseline`: all widths keep one ratio, and
    importance only chooses their channels."""
    gates: Literal["examples", "positions"] = "examples"
    """Whether [importance](method.md#importance) squares a channel's gradient for each example, or
    for each of its tokens or pixels."""
    depth_weight: float = Field(default=0.3, gt=0, le=1)
    """What the loss of dropping a block counts for, beside that of channels. With training, it is
    at least a stage's mildness: 1 if the stage keeps half of the cost, and 0.25 for a quarter."""
    unmeasured_discount: float = Field(default=0.0, ge=0, le=1)
    """With training: how much less channels count where too few examples measured them. It is
    multiplied by that mildness."""
    stages: Annotated[int, Field(ge=1, le=100)] | Literal["auto"] = "auto"
    """The number of cuts, up to 100. Each keeps the same share of the cost. `auto` goes by
    `stage_keeps`. With `max_drop`, each keeps four fifths."""
    least_stages: int = Field(default=1, ge=1, le=100)
    """Of the `auto` stages."""
    stage_keeps: float = Field(default=0.333, gt=0, le=0.95)
    """About the share of the cost that each of the `auto` stages keeps."""
    schedules: Literal["auto", "one", "each"] = "auto"
    """Whether the stages of one budget share one schedule, or each trains to the end of its own, as
    several sizes do. `auto` is `each` under a `time_limit` with room for 150 passes of the original
    over a batch, unless `epochs` gives fewer steps."""
    cutting_share: float = Field(default=0.15, ge=0, lt=1)
    """Share of one schedule's steps, from the start, over which its cuts are spread."""
    calibration_examples: int = Field(default=256, ge=1)
    """Training examples for the importance and the refit, in whole batches of up to 256 MB in
    all. Under a `time_limit` it may be fewer."""
    refit_passes: int = Field(default=1, ge=0, le=1000)
    """Waves in which the layers are refitted on them, first to last. 0 refits nothing."""
    candidates: Annotated[int, Field(ge=0, le=1000)] | Literal["auto"] = 0
    """The most cuts that [evolution](method.md#evolution) tries in each stage, besides the greedy
    one. `auto` is 6 for a budget below a third, and else 0. Under a `time_limit` it may be fewer,
    and with `max_drop` it is none."""


class Target(Settings):
    runtime: Literal["pytorch", "onnxruntime"] = "pytorch"
    """What networks are timed in, for a latency budget and for the report."""
    precision: Literal["fp32", "bf16", "fp16", "fp64", "int8"] = "fp32"
    """In PyTorch, the model's own unless you set it. `int8` is that of an export with `quantize`,
    and is timed in ONNX Runtime."""
    batch_size: int = Field(default=1, ge=1, le=65_536)
    """Examples in a timed pass. On a GPU, those of a training batch unless you set it."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """CPU threads of that pass. Unset: the runtime's default."""
    device: str = "cpu"
    """A torch device: the one that the model came on, unless you set it or `threads`. ONNX Runtime
    is timed on the CPU only."""


class LatencySettings(Target):
    profile: str | None = None
    """A file from `cafenet profile`. Unset: a run with a latency budget measures its own."""
    samples: int = Field(default=150, ge=10, le=100_000)
    """Networks that a profile times."""


Budget = StrictStr | StrictFloat


class Recipe(Settings):
    """Of any command. `keys_of` says which settings each takes."""

    model: str = "resnet20"
    """A zoo name, `torchvision:NAME`, `timm:NAME`, `hf:NAME` or `path/to/file.py:factory`."""
    weights: str | None = None
    """A state dict file, or `pretrained` for the hub's weights or a module's own."""
    data: str = Field(default="digits", min_length=1)
    """`digits`, `cifar10`, `cifar100`; a CIFAR folder, an image folder or a `.npz`; or
    `path/to/file.py:function`, which returns your loaders."""
    budget: Budget | Annotated[list[Budget], Field(min_length=1)] | None = "50%"
    """Multiply-adds per example (`30M`), a share of the model's (`50%`), or limits by name
    (`flops=50%,params=200k,latency=2ms`). `shrink` also takes a list, for several sizes."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides all splits, weights and draws."""
    device: str = "auto"
    """`auto` takes CUDA, MPS or the CPU, in that order. Or any torch device."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` is bf16 where the hardware computes in it, unless it blurs the inputs or the loss."""
    capture: bool = True
    """On CUDA, replay each step as a graph wherever that changes no result."""
    tensorboard: bool = False
    """Also write the metrics to `tensorboard/` in the run folder."""
    images: ImageSettings = ImageSettings()
    augment: AugmentSettings = AugmentSettings()
    space: SpaceSettings = SpaceSettings()
    supernet: SupernetSettings = SupernetSettings()
    search: SearchSettings = SearchSettings()
    retrain: RetrainSettings = RetrainSettings()
    trial: TrialSettings = TrialSettings()
    shrink: ShrinkSettings = ShrinkSettings()
    latency: LatencySettings = LatencySettings()

    @property
    def budgets(self) -> list[Budget]:
        """Without any, nothing is limited."""
        return (
            self.budget
            if isinstance(self.budget, list)
            else ["100%" if self.budget is None else self.budget]
        )


SECTIONS: dict[str, type[Settings]] = {
    name: type(field.default)
    for name, field in Recipe.model_fields.items()
    if isinstance(field.default, Settings)
}
TRAINING_SECTIONS = ("supernet", "retrain", "trial")
IMAGE_KEYS = ("images.", "augment.")
"""How the settings begin that apply only to images which CafeNet reads."""

SHRINK_DEFAULTS = {
    "budget": None,
    "space.dimensions": ["width", "heads", "depth"],
    "space.min_ratio": 0.0,
    "space.offset": 0,
}

_ONLY_OF_SHRINK = ("shrink.", "space.fit_config")
_NOT_OF_SHRINK = ("supernet.", "search.", "retrain.", "trial.", "space.offset", "space.widen")


def keys_of(command: str) -> list[str]:
    keys = [name for name in Recipe.model_fields if name not in SECTIONS]
    keys += [f"{section}.{name}" for section, own in SECTIONS.items() for name in own.model_fields]
    others = _NOT_OF_SHRINK if command == "shrink" else _ONLY_OF_SHRINK
    return [key for key in keys if not key.startswith(others)]
