"""What `--data file.py:function` returns: the user's loaders, and perhaps their loss and metric."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from cafenet.errors import InputError, as_input_error, did_you_mean
from cafenet.seeding import seeded
from cafenet.tasks.metrics import is_stateful
from cafenet.zoo.user_files import function_in_file, names_a_function

_FUNCTIONS = ("loss", "metric", "batch_loss", "evaluate", "optimizer")
_ALTERNATIVES = (("loss", "batch_loss"), ("metric", "evaluate"))


@dataclass(frozen=True)
class UserData:
    train: Any = None
    val: Any = None
    test: Any = None
    loss: Any = None
    metric: Any = None
    batch_loss: Any = None
    evaluate: Any = None
    optimizer: Any = None

    def functions(self) -> dict[str, Any]:
        return {name: own for name in _FUNCTIONS if (own := getattr(self, name)) is not None}

    def with_functions(self, functions: Mapping[str, Any]) -> "UserData":
        """Each also replaces its alternative, as `metric` does `evaluate`."""
        cleared = {name: None for pair in _ALTERNATIVES if functions.keys() & pair for name in pair}
        return replace(self, **{**cleared, **functions})

    def tested(self) -> "UserData":
        """With the test set in place of `val`, if there is one."""
        return self if self.test is None else replace(self, val=self.test)

    def check(self) -> None:
        given = self.functions()
        for name, own in given.items():
            if not (callable(own) or (name == "metric" and is_stateful(own))):
                raise InputError(f"`{name}` must be a function, not {own!r:.80}.")
        for plain, general in _ALTERNATIVES:
            if plain in given and general in given:
                raise InputError(f"Give either `{plain}` or `{general}`: one would go unused.")


def is_data_file(source: str | os.PathLike[str]) -> bool:
    return names_a_function(os.fspath(source))


def read_data_file(source: str) -> UserData:
    # Seeded, so that a random split is the same when a run continues or is evaluated.
    with seeded(0):
        function = function_in_file(source, "function that returns the loaders")
        with as_input_error(f"{source} fails", Exception):
            returned = function()
    names = [each.name for each in fields(UserData)]
    if isinstance(returned, tuple | list) and len(returned) in (2, 3):
        returned = dict(zip(names, returned, strict=False))
    if not isinstance(returned, Mapping):
        raise InputError(
            f"{source} must return (train, val), (train, val, test) or a dict of those names, "
            f"but returns a {type(returned).__name__}."
        )
    if unknown := [str(key) for key in returned if key not in names]:
        raise InputError(
            f"{source} returns the key {unknown[0]!r}. {did_you_mean(unknown[0], names)} "
            f"The keys are {', '.join(names)}."
        )
    if missing := [name for name in ("train", "val") if returned.get(name) is None]:
        raise InputError(f"{source} returns no `{missing[0]}`. It needs `train` and `val`.")
    return UserData(**returned)
