"""The errors that reach a user as one message, without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """A mistake in what the user gave: a setting, a file, a model or a run folder."""


class TrainingDiverged(RuntimeError):
    """The loss or the weights stopped being finite."""


@contextmanager
def as_input_error(
    context: str = "", kinds: type[Exception] | tuple[type[Exception], ...] = ValueError
) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        cause = str(error).strip() or type(error).__name__
        raise InputError(f"{context}: {cause}" if context else cause) from error


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.0) -> str:
    nearest = get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f"Did you mean {nearest[0]!r}?" if nearest else ""


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {error.name or module}, which is not installed. Install CafeNet with "
            f"its `{extra}` extra: pip install '.[{extra}]' in its checkout."
        ) from error
