"""Argument checks, worded the same everywhere."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Iterable, Sequence
from typing import Any


def integer(name: str, value: Any, minimum: int | None = 1, below: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {type(value).__name__} ({value!r})")
    number = int(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    if below is not None and number >= below:
        raise ValueError(f"{name} must be less than {below}, not {number}")
    return number


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")
    return value


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")


def keywords(name: str, given: Iterable[str], known: Sequence[str]) -> None:
    """Refuse a keyword that is not `known`, and suggest the nearest that is."""
    for keyword in given:
        if keyword not in known:
            (nearest,) = difflib.get_close_matches(keyword, known, n=1, cutoff=0)
            raise TypeError(
                f"{name}() got an unexpected keyword argument {keyword!r}. "
                f"Did you mean {nearest!r}?"
            )
