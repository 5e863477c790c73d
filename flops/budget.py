"""Budgets as people type them, and counts as people read them."""

import re
from dataclasses import dataclass
from fractions import Fraction

_SCALES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "t": 10**12}
_BUDGET = re.compile(
    r"(?P<number>[\d.,]+(?:e[+-]?\d{1,2})?) ?"
    r"(?:(?P<percent>%)|(?P<scale>[kmgbt]?) ?(?P<unit>flops?|macs?|madds?)?)"
)
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ _'](?=\d{3}(?!\d))")
_COMMA_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_LEAST_BARE_COUNT = 1000
_FORMS = "Write a share of the model's FLOPs (50%) or a number of multiply-adds (30M, 1.2G)."


@dataclass(frozen=True)
class Budget:
    amount: Fraction
    relative: bool

    def flops(self, base_flops: int) -> int:
        return int(self.amount * base_flops if self.relative else self.amount)


def parse_budget(typed: str | float) -> Budget:
    text = _SPACED_THOUSANDS.sub("", " ".join(str(typed).lower().split()))
    match = _BUDGET.fullmatch(text)
    if match is None:
        raise ValueError(f"Cannot read the budget {typed!r}. {_FORMS}")
    number, suffixed = match["number"], bool(match["percent"] or match["scale"])
    if "," in number:
        # 1,500M is 1.5M in half of the world.
        if not _COMMA_THOUSANDS.fullmatch(number) or (suffixed and number.count(",") == 1):
            raise ValueError(
                f"The budget {typed!r} is ambiguous: its comma may mark decimals or thousands. "
                "Use a point for decimals, and nothing for thousands."
            )
        number = number.replace(",", "")
    try:
        amount = Fraction(number)
    except ValueError:
        raise ValueError(f"Cannot read the budget {typed!r}. {_FORMS}") from None
    if amount == 0:
        raise ValueError(f"The budget {typed!r} is zero. {_FORMS}")
    if match["percent"]:
        return Budget(amount / 100, relative=True)
    if match["scale"] or match["unit"] or amount >= _LEAST_BARE_COUNT:
        return Budget(amount * _SCALES[match["scale"]], relative=False)
    if amount > 1:
        raise ValueError(f"The budget {typed!r} is ambiguous without a unit. {_FORMS}")
    return Budget(amount, relative=True)


def format_count(count: float) -> str:
    """40813184 -> '40.81M'."""
    for suffix in "TGMk":
        scale = _SCALES[suffix.lower()]
        if count >= scale:
            return f"{count / scale:.2f}{suffix}"
    return f"{count:.0f}"
