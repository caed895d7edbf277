"""Numbers of bytes, as people type and read them."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)(e\d\d?)?\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def as_bytes(name: str, value: Any) -> int:
    """`value` is a number, or text such as "6GiB" or "6 GB". A "G" without an "i" is 10**9."""
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise TypeError(f"{name} must be bytes or a size such as '6GiB', not {value!r}")
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if isinstance(value, str) and (found := _SIZE.fullmatch(" ".join(value.split()))):
        digits, exponent, prefix, binary = found.groups("")
        power = " kmgt".index(prefix.lower())
        number = float(digits + exponent) * (1024 if binary else 1000) ** power
    if not 1 <= number < math.inf:
        raise ValueError(
            f"{name} must be a positive size such as '6GiB' or '800 MB', not {value!r}"
        )
    return int(number)


def in_units(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{nbytes / 1024**power:.{1 if power else 0}f} {unit}"
