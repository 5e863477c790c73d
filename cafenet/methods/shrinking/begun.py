"""What a call of `shrink` takes over from the run that its folder holds."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torch import nn

from cafenet.engine.distributed import Ranks
from cafenet.engine.writer import RunWriter, Tensors
from cafenet.errors import InputError
from cafenet.recipes.reading import Flat, stored_settings
from cafenet.runs.folder import IMAGE_SECTIONS, RunFolder
from cafenet.runs.manifest import begun_run
from cafenet.runs.migration import completed, completed_for_shrink

_CLASSIFIER = "classifier"


@dataclass(frozen=True)
class Begun:
    """Empty for a new run."""

    manifest: dict[str, Any]
    classifier: Tensors
    """A new last layer, as it was fitted. Another machine would fit it to other bits."""

    @classmethod
    def read(cls, folder: RunFolder, ranks: Ranks) -> "Begun":
        with closing(RunWriter(folder, ranks)) as writer:
            manifest = writer.read(lambda folder: begun_run(folder, "shrink"))
            return cls(manifest, writer.load_checkpoint(_CLASSIFIER)[0])

    @property
    def reading(self) -> dict[str, Any]:
        """How the command read its images: `settings`, `batch_size`, and their `fingerprint`."""
        return self.manifest.get("reading", {})

    def image_settings(self) -> Flat:
        stored = completed(self.reading["settings"]) if self.reading else {}
        return {key: stored[key] for key in stored if key.startswith(IMAGE_SECTIONS)}

    def has_fitted(self, layer: nn.Module) -> bool:
        own = layer.state_dict()
        return self.classifier.keys() == own.keys() and all(
            self.classifier[key].shape == own[key].shape for key in own
        )


def keep_classifier(writer: RunWriter, classifier: Tensors) -> None:
    if classifier and not writer.has_checkpoint(_CLASSIFIER):
        writer.save_checkpoint(_CLASSIFIER, classifier, 0)


def settings_as_begun(manifest: dict[str, Any]) -> Flat:
    """Where it runs and is timed is chosen anew."""
    stored = stored_settings(completed_for_shrink(manifest["recipe"])) if manifest else {}
    return {key: value for key, value in stored.items() if not key.endswith("device")}


def refuse_late_baseline(manifest: dict[str, Any]) -> None:
    if manifest.get("baseline") is False and manifest["recipe"]["shrink"]["time_limit"]:
        raise InputError(
            "This run gave all of its time_limit to one network, so a baseline would get less. "
            "Continue it without `baseline`, or give another folder."
        )
