"""The widths file: a JSON object from group names to channels, which people edit by hand."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cafenet.errors import InputError, as_input_error
from cafenet.files import read_text


def read_widths(path: Path, whole: Mapping[str, int]) -> dict[str, Any]:
    """A group that it lacks stays `whole`. The supernet checks the names and the numbers."""
    with as_input_error(f"{path} is not valid JSON"):
        widths = json.loads(read_text(path), object_pairs_hook=_without_repeats)
    if not isinstance(widths, dict):
        raise InputError(f'{path} must map group names to channels, as in {{"conv1": 16}}.')
    return dict(whole) | {name: _whole(width) for name, width in widths.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"it gives {repeated[0]!r} twice")
    return dict(pairs)


def _whole(width: Any) -> Any:
    """Editors and scripts also write 16 as 16.0 or "16"."""
    if isinstance(width, str) and width.strip().isdecimal():
        return int(width)
    return int(width) if isinstance(width, float) and width.is_integer() else width
