"""The named scalars that an optimizer's `update` takes besides gradients, state and params."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

LOSS = "value"
"""Optax's name for the loss."""

Scalar = bool | int | float
Kinds = tuple[tuple[str, type], ...]
"""The names, sorted, with their Python types. An update is compiled once for each."""


def kinds_of(scalars: Mapping[str, Scalar]) -> Kinds:
    return tuple((name, float if name == LOSS else type(scalars[name])) for name in sorted(scalars))


def abstract(name: str, kind: type) -> jax.ShapeDtypeStruct:
    """As `jax.jit` takes a Python number. The loss has the type of one that was computed."""
    weak = kind is not bool and name != LOSS
    return jax.ShapeDtypeStruct((), jnp.result_type(kind), weak_type=weak)


def require_fit(scalars: Mapping[str, Scalar]) -> None:
    for name, scalar in scalars.items():
        if type(scalar) is int and name != LOSS:
            limits = jnp.iinfo(jnp.result_type(int))
            if not limits.min <= scalar <= limits.max:
                raise ValueError(
                    f"optimizer_args[{name!r}] is {scalar}, which does not fit {limits.dtype}; "
                    "pass a float, or set jax_enable_x64"
                )


def as_array(scalar: Scalar, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):  # too large a float is infinite, as in JAX
        return np.asarray(scalar, dtype)


def asked_for(error: BaseException) -> list[str]:
    """The names that a call of `update` lacked. A chain hides its members' signatures."""
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
        return [error.args[0]]
    found = re.search(r"missing \d+ required \S+ arguments?: (.*)", str(error))
    return re.findall(r"'(\w+)'", found[1]) if found and isinstance(error, TypeError) else []


def is_refusal(error: BaseException, names: Sequence[str]) -> bool:
    """Whether `update`, which was given `names`, rejects one or still lacks it."""
    rejected = any(f"unexpected keyword argument {name!r}" in str(error) for name in names)
    return rejected or not set(names).isdisjoint(asked_for(error))


def guesses(known: Kinds, names: Sequence[str]) -> Iterator[Kinds]:
    """`known`, with each choice of types for `names`."""
    for kinds in itertools.product((float, int, bool), repeat=len(names)):
        yield tuple(sorted([*known, *zip(names, kinds, strict=True)], key=lambda pair: pair[0]))


def describe(kinds: Kinds) -> str:
    return ", ".join(f"{name}={kind.__name__}" for name, kind in kinds)
