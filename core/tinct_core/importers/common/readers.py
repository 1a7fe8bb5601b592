"""The readers, which turn a setting's raw value into a typed one, or raise ValueError.

Their errors never repeat the value, since it may be a token that was pasted in the wrong place.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
Reader = Callable[[Any], Any]

SWITCH_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("needs one value, as text")
    return str(value).strip()


def texts(value: Any) -> list[str]:
    """Reads one text, or a list of them."""
    return [text(item) for item in (value if isinstance(value, list) else [value])]


def location(value: Any) -> str:
    """Reads a path or a Hub id, with Windows' backslashes turned into slashes."""
    return text(value).replace("\\", "/")


def number(value: Any) -> float:
    try:
        result = float(text(value))
    except ValueError:
        raise ValueError("must be a number, such as 4, 0.5 or 1e-4") from None
    if not math.isfinite(result) or abs(result) >= 2**63:
        raise ValueError("must be a finite number below 2^63")
    return result


def above_zero(value: Any) -> float:
    """Reads a number that the script multiplies by, so that zero is not "off" and would train nothing."""
    if (result := number(value)) <= 0:
        raise ValueError("must be above 0, or left out")
    return result


def integer(value: Any) -> int:
    if not (result := number(value)).is_integer():
        raise ValueError("must be a whole number")
    return int(value) if text(value).isdecimal() else int(result)


def count(value: Any) -> int:
    if (result := integer(value)) < 0:
        raise ValueError("must not be negative")
    return result


def positive(value: Any) -> int:
    if (result := integer(value)) < 1:
        raise ValueError("must be at least 1")
    return result


def switch(value: Any) -> bool:
    if str(value).lower() not in SWITCH_WORDS:
        raise ValueError("must be true or false, and takes no value on a command line")
    return SWITCH_WORDS[str(value).lower()]


def size(value: Any) -> tuple[int, int]:
    """Reads a width and a height. One number stands for both."""
    parts = value if isinstance(value, list) else re.split("[,x]", text(value))
    if len(parts) not in (1, 2):
        raise ValueError("must be one side, or width,height")
    return positive(parts[0]), positive(parts[-1])


def numbers(value: Any) -> list[float]:
    return [number(part) for part in (value if isinstance(value, list) else text(value).strip("()[]").split(","))]


def choice(table: Mapping[str, T]) -> Callable[[Any], T]:
    """Returns a reader that looks the value up in `table`, whatever its case."""

    def read(value: Any) -> T:
        if text(value).lower() not in table:
            raise ValueError(f"must be one of {', '.join(table)}")
        return table[text(value).lower()]

    return read


def if_on(result: T) -> Callable[[Any], T | None]:
    """Returns a reader for a switch, which gives `result` if it is on."""
    return lambda value: result if switch(value) else None


def loosely_equal(value: Any, other: Any) -> bool:
    """Compares as loosely as settings are typed: 1, "1" and 1.0 are equal, and so are "0.9,1" and (0.9, 1)."""
    try:
        return tuple(numbers(value)) == other if isinstance(other, tuple) else bool(number(value) == other)
    except ValueError:
        return str(value).lower() == str(other).lower()
