"""The check of arguments that count something."""

from numbers import Integral


def as_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, or raise an error that names the argument. A bool is no count."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)
