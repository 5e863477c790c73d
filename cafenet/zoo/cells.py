"""NASNet's cells as plain data: readable JSON, a short code, and the decisions of a search."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cafenet.errors import InputError, as_input_error, did_you_mean
from cafenet.files import read_text
from cafenet.runs import FORMAT
from cafenet.runs.folder import check_format

# The order of these three is part of the code in stored model names.
OPERATIONS = tuple(
    "identity conv1x3_3x1 conv1x7_7x1 dilated3 avg3 max3 max5 max7 "
    "conv1 conv3 sep3 sep5 sep7".split()
)
JOINS = ("add", "concat")
STATES = ("cur", "prev", "b1", "b2", "b3", "b4", "b5")

BLOCKS = 5
DECISIONS = 2 * [
    count
    for block in range(BLOCKS)
    for count in (2 + block, 2 + block, len(OPERATIONS), len(OPERATIONS), len(JOINS))
]
"""How many choices each of the 50 decisions has: the normal cell's, then the reduction cell's."""


@dataclass(frozen=True)
class Block:
    inputs: tuple[int, ...]
    operations: tuple[int, ...]
    join: int


@dataclass(frozen=True)
class Cell:
    blocks: tuple[Block, ...]
    output: tuple[int, ...]
    """The states that are concatenated."""

    @classmethod
    def of(cls, decisions: Sequence[int], output: Sequence[int] = ()) -> "Cell":
        """Without `output`, it is the states that no block uses."""
        fives = (tuple(decisions[start : start + 5]) for start in range(0, len(decisions), 5))
        blocks = tuple(Block(five[:2], five[2:4], five[4]) for five in fives)
        unused = set(range(len(STATES))) - {state for block in blocks for state in block.inputs}
        return cls(blocks, tuple(sorted(set(output) or unused)))

    def code(self) -> str:
        digits = [
            digit
            for block in self.blocks
            for digit in (*block.inputs, *block.operations, block.join)
        ]
        return (
            "".join(f"{digit:x}" for digit in digits)
            + f"{sum(1 << state for state in self.output):02x}"
        )

    def as_json(self) -> dict[str, Any]:
        blocks = {
            name: {
                JOINS[block.join]: [
                    f"{OPERATIONS[operation]}({STATES[state]})"
                    for operation, state in zip(block.operations, block.inputs, strict=True)
                ]
            }
            for name, block in zip(STATES[2:], self.blocks, strict=True)
        }
        return blocks | {"output": [STATES[state] for state in self.output]}


@dataclass(frozen=True)
class Cells:
    normal: Cell
    reduction: Cell

    @classmethod
    def of(cls, decisions: Sequence[int]) -> "Cells":
        return cls(Cell.of(decisions[: 5 * BLOCKS]), Cell.of(decisions[5 * BLOCKS :]))

    @classmethod
    def from_code(cls, code: str) -> "Cells":
        cells = []
        for half in (code[: len(code) // 2], code[len(code) // 2 :]):
            with as_input_error(f"{code!r} is no code of cells"):
                decisions, mask = [int(digit, 16) for digit in half[:-2]], int(half[-2:], 16)
                if any(
                    digit >= count
                    for digit, count in zip(decisions, DECISIONS[: 5 * BLOCKS], strict=True)
                ):
                    raise ValueError("a decision is out of range")
            cells.append(
                Cell.of(decisions, [state for state in range(len(STATES)) if mask >> state & 1])
            )
        return cls(*cells)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Cells":
        for key in content:
            _index(key, ("format", "normal", "reduction"), "the top level")
        return cls(*(_parse_cell(kind, content.get(kind)) for kind in ("normal", "reduction")))

    def code(self) -> str:
        return self.normal.code() + self.reduction.code()

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "normal": self.normal.as_json(),
            "reduction": self.reduction.as_json(),
        }


def read_cells(path: Path) -> Cells:
    with as_input_error(f"{path} is not valid JSON"):
        content = json.loads(read_text(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object with a normal and a reduction cell.")
    check_format({"format": 1} | content, path)
    with as_input_error(f"In {path}"):
        return Cells.from_json(content)


def _parse_cell(kind: str, content: Any) -> Cell:
    for key in content if isinstance(content, dict) else ():
        _index(key, (*STATES[2:], "output"), f"the {kind} cell")
    if not isinstance(content, dict) or content.keys() - {"output"} != set(STATES[2:]):
        raise ValueError(f"the {kind} cell must have the blocks b1 to b5, and may have an output.")
    decisions = []
    for known, name in enumerate(STATES[2:], start=2):
        place, entries = f"{name} of the {kind} cell", content[name]
        join, branches = (
            next(iter(entries.items()))
            if isinstance(entries, dict) and len(entries) == 1
            else ("", None)
        )
        branches = branches if isinstance(branches, list) else []
        parts = [str(branch).strip().removesuffix(")").partition("(") for branch in branches]
        if not (len(parts) == 2 and all(bracket for _, bracket, _ in parts)):
            raise ValueError(f'{place} must look like {{"add": ["sep3(cur)", "identity(prev)"]}}.')
        decisions += [_index(state, STATES[:known], place) for _, _, state in parts]
        decisions += [_index(operation, OPERATIONS, place) for operation, _, _ in parts]
        decisions.append(_index(join, JOINS, place))
    output = content.get("output", [])
    states = output if isinstance(output, list) else [output]
    cell = Cell.of(
        decisions, [_index(state, STATES, f"the {kind} cell's output") for state in states]
    )
    unread = set(Cell.of(decisions).output) - set(cell.output)
    if dead := [STATES[state] for state in sorted(unread) if state > 1]:
        raise ValueError(f"nothing reads {dead[0]} of the {kind} cell. Add it to the output.")
    return cell


def _index(word: Any, known: Sequence[str], place: str) -> int:
    name = str(word).strip().lower()
    if name not in known:
        raise ValueError(
            f"{place} has {word!r}, but takes {', '.join(known)}. {did_you_mean(name, known, 0.6)}"
        )
    return known.index(name)


NASNET_A = Cells.from_json(
    {
        "normal": {
            "b1": {"add": ["sep5(cur)", "sep3(prev)"]},
            "b2": {"add": ["sep5(prev)", "sep3(prev)"]},
            "b3": {"add": ["avg3(cur)", "identity(prev)"]},
            "b4": {"add": ["avg3(prev)", "avg3(prev)"]},
            "b5": {"add": ["sep3(cur)", "identity(cur)"]},
            "output": ["prev", "b1", "b2", "b3", "b4", "b5"],
        },
        "reduction": {
            "b1": {"add": ["sep5(cur)", "sep7(prev)"]},
            "b2": {"add": ["max3(cur)", "sep7(prev)"]},
            "b3": {"add": ["avg3(cur)", "sep5(prev)"]},
            "b4": {"add": ["identity(b2)", "avg3(b1)"]},
            "b5": {"add": ["sep3(b1)", "max3(cur)"]},
            "output": ["b2", "b3", "b4", "b5"],
        },
    }
)
