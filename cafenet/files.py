"""Reading what people typed, and writing so that no reader ever sees half a file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cafenet.errors import as_input_error

PARTIAL = ".partial"


def read_text(path: Path) -> str:
    with as_input_error(f"Cannot read {path}", OSError):
        raw = path.read_bytes()
    with as_input_error(f"{path} is not Unicode text; save it as UTF-8", UnicodeError):
        return raw.decode(json.detect_encoding(raw))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem}{PARTIAL}{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    # A file name that is not Unicode becomes a JSON escape, which reads back as it was.
    write_bytes(path, text.encode(errors="backslashreplace"))
