"""Checks a list of costs that a user gives to `balance`, a cut or the simulator."""

import math
from collections.abc import Iterable, Mapping
from typing import Any


def as_cost(name: str, value: Any) -> float:
    """Return `value` as a finite, non-negative float, or raise an error that names it."""
    try:
        finite = math.isfinite(value)  # Unlike float(), this refuses strings.
    except TypeError:
        raise TypeError(f"{name} must be a number, not {value!r}") from None
    if not finite or value < 0:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)


def as_costs(costs: Iterable[float]) -> list[float]:
    """Check every entry of an argument called `costs`."""
    try:
        # Iterating over these would give keys, bytes or an arbitrary order.
        if isinstance(costs, str | bytes | Mapping | set | frozenset):
            raise TypeError
        entries = iter(costs)
    except TypeError:
        raise TypeError(
            f"costs must be a sequence of numbers, not {type(costs).__name__}"
        ) from None
    return [as_cost(f"costs[{index}]", cost) for index, cost in enumerate(entries)]
