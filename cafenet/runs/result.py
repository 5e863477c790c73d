"""`result.json`, which `run` and `shrink` both write. docs/runs.md describes its keys."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from cafenet.errors import as_input_error
from cafenet.runs import FORMAT
from cafenet.runs.folder import RESULT, RunFolder, network_name

ScoreKey = Literal["val_metric", "test_accuracy", "test_metric", "test_loss"]
Stop = Literal["budget", "max_drop", "time_limit", "narrowest"]
MUTE = (
    "The small model has collapsed: what it generates is empty, or repeats itself. Raise the "
    "budget, or give data like that which it is to write, such as a chat model's own answers."
)


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def changed(self, **fields: Any) -> Self:
        return type(self)(**dict(self) | fields)


class Scores(_Record):
    """Of one training. A score that was not measured is not written."""

    phase: str | None = None
    """The training's name in `metrics.jsonl`."""
    val_metric: float | None = None
    test_accuracy: float | None = None
    test_metric: float | None = None
    test_loss: float | None = None

    @model_serializer(mode="wrap")
    def _without_gaps(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None}


class Measurement(Scores):
    """One network. Its own scores are those of the stored weights, which are the first seed's."""

    widths: dict[str, int]
    flops: int
    params: int
    input_shape: list[int]
    seeds: list[Scores] | None = None

    def scores(self, key: ScoreKey) -> list[float]:
        """One for each seed, and none for a network that was not trained."""
        values = (getattr(each, key) for each in self.seeds or [self])
        return [value for value in values if value is not None]


class CurvePoint(_Record):
    flops: int
    params: int
    metric: float


class Generation(_Record):
    """The end of a prompt, and what follows it."""

    prompt: str
    original: str
    small: str


class Comparison(_Record):
    """One small network beside the original, and beside the uniform one of its cost."""

    name: str = "winner"
    size: str | None = None
    """Of `shrink`: its budget, as it was typed."""
    widths_from: Literal["stages", "budget", "front", "file"] = "stages"
    base: Measurement
    searched: Measurement
    uniform: Measurement | None = None
    dimensions: dict[str, str]
    """Of each name in the widths."""
    blocks: dict[str, str] = {}
    """The block that holds a name, where one does."""

    metric: str
    is_accuracy: bool
    """The share of right examples in percent, whose noise follows from their number."""
    is_agreement: bool = False
    """With the original, for want of labels."""
    is_token_loss: bool = False
    """It is minus the cross-entropy of tokens, which has a perplexity."""
    higher_is_better: bool = True
    has_test_set: bool = False
    """Without one, the networks are judged by `val_metric`."""
    test_examples: int | None = None
    """How many examples they are judged on."""

    budget: dict[str, int | float]
    budget_used: dict[str, float]
    latency_ms: dict[str, float]
    file_bytes: dict[str, int] = {}
    timed_in: str
    predicted_for: str | None = None

    curve: list[CurvePoint] = []
    max_drop: float | None = None
    stopped_by: Stop = "budget"
    preset: str | None = None
    collapsed: bool = False
    """On training data, the small network does no better than one that has learnt nothing."""
    generations: list[Generation] = []
    is_mute: bool = False
    """Its generations are empty or repeat themselves. That is a collapse too."""
    training_discarded: bool = False
    """Training made the small network worse, so it has the weights from before."""

    @property
    def networks(self) -> dict[str, Measurement]:
        roles = {"base": self.base, "searched": self.searched, "uniform": self.uniform}
        return {role: network for role, network in roles.items() if network}

    @property
    def judged_by(self) -> ScoreKey:
        """The score that holds `metric`."""
        if not self.has_test_set and self.searched.val_metric is not None:
            return "val_metric"
        if self.is_accuracy:
            return "test_accuracy"
        return "test_loss" if self.searched.test_metric is None else "test_metric"


class ResultFile(Comparison):
    """A run's first comparison, and by name the `others`. Any further key is kept as it is."""

    model_config = ConfigDict(extra="allow")

    format: int = FORMAT
    model: str
    input: dict[str, Any]
    classes: list[str] = []
    others: dict[str, Comparison] = {}
    stages: list[dict[str, Any]] = []
    seconds: dict[str, float] = {}

    _as_read: dict[str, Any] | None = None

    @property
    def sizes(self) -> list[Comparison]:
        """Those of one descent, from the largest down."""
        return [*(each for each in self.others.values() if each.size), self]

    @property
    def network_names(self) -> list[str]:
        """Of the files of all small and uniform networks."""
        named = [(None, self), *self.others.items()]
        roles = ((role, name) for name, each in named for role in each.networks)
        return [network_name(role, name) for role, name in roles if role != "base"]

    def contents(self) -> dict[str, Any]:
        """As JSON holds it. A result that was read, and not `changed`, gives its file's."""
        return self._as_read or self.model_dump()


def read_result(folder: RunFolder) -> ResultFile | None:
    if (stored := folder.result()) is None:
        return None
    test_examples = folder.manifest().get("test_images")
    with as_input_error(f"{folder.path / RESULT} is damaged", Exception):
        first, *others = (
            _migrated(each, stored["input"]["shape"], test_examples)
            for each in (stored, *stored["others"].values())
        )
        named = dict(zip(stored["others"], others, strict=True))
        result = ResultFile.model_validate(first | {"others": named})
    result._as_read = stored
    return result


def _migrated(
    stored: dict[str, Any], input_shape: list[int], test_examples: int | None
) -> dict[str, Any]:
    """Release 0.1 implied the metric of `run`, and its first files lack shapes and dimensions."""
    if "is_accuracy" in stored:
        return stored
    if "metric" in stored:
        name = "metric" if stored["metric"] == "<lambda>" else stored["metric"]
        is_accuracy = name == "accuracy" and stored["metric_is_default"]
        meaning = {"metric": name, "is_accuracy": is_accuracy}
    else:
        measured = [name for name in ("accuracy", "metric") if f"test_{name}" in stored["searched"]]
        name = measured[0] if measured else "loss"
        meaning = {
            "metric": name,
            "is_accuracy": name == "accuracy",
            "higher_is_better": name != "loss",
            "has_test_set": True,
            "test_examples": test_examples,
        }
    networks = {
        role: {"input_shape": input_shape} | stored[role]
        for role in ("base", "searched", "uniform")
        if stored[role]
    }
    dimensions = dict.fromkeys(stored["base"]["widths"], "width")
    return {"dimensions": dimensions} | stored | networks | meaning
