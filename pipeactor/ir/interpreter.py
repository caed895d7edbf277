"""Running a list of operations, eagerly or inside a trace."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn


class Remat(NamedTuple):
    """One call of `jax.checkpoint`."""

    number: int
    policy: Any
    prevent_cse: bool


class Operation(Protocol):
    """It reads the values `ins` and makes `outs`, inside the checkpoints `remats`."""

    @property
    def ins(self) -> Sequence[Any]: ...
    @property
    def outs(self) -> Sequence[Any]: ...
    @property
    def remats(self) -> tuple[Remat, ...]: ...


T = TypeVar("T", bound=Operation)


def bind(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """Apply the equation's primitive to `args`. A new trace keeps the user's line for it."""
    params = eqn.primitive.get_bind_params(eqn.params)
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        result = eqn.primitive.bind(*args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def evaluate(
    ops: Sequence[T],
    apply: Callable[[T, list[Any]], Sequence[Any]],
    given: Mapping[Any, Any],
    wanted: Sequence[Any],
    depth: int = 0,
) -> list[Any]:
    """The values `wanted`, where `apply(op, operands)` gives the results of each operation.

    It lets go of an array after its last use, and puts back the checkpoints from `depth` inwards.
    """
    arrays, done = dict(given), 0
    last_read = {value: i for i, op in enumerate(ops) for value in op.ins}
    last_read.update(dict.fromkeys(wanted, len(ops)))
    for remats, members in itertools.groupby(ops, lambda op: op.remats[depth : depth + 1]):
        if remats:
            group = list(members)
            done += len(group)
            outs = [value for op in group for value in op.outs if last_read.get(value, 0) >= done]
            results = _checkpoint(remats[0], group, apply, arrays, outs, depth + 1)
            arrays.update(zip(outs, results, strict=True))
            continue
        for op in members:
            done += 1
            arrays.update(zip(op.outs, apply(op, [arrays[v] for v in op.ins]), strict=True))
            for value in (*op.ins, *op.outs):
                if last_read.get(value, 0) < done:
                    arrays.pop(value, None)
    return [arrays[value] for value in wanted]


def _checkpoint(
    remat: Remat,
    ops: Sequence[T],
    apply: Callable[[T, list[Any]], Sequence[Any]],
    arrays: Mapping[Any, Any],
    outs: Sequence[Any],
    depth: int,
) -> list[Any]:
    read = {value: arrays[value] for op in ops for value in op.ins if value in arrays}

    def body() -> list[Any]:
        return evaluate(ops, apply, read, outs, depth)

    return jax.checkpoint(body, policy=remat.policy, prevent_cse=remat.prevent_cse)()


def typed(array: Any, aval: Any) -> Any:
    """A constant of a trace may be a Python number, which has lost its dtype."""
    if isinstance(array, jax.Array) or aval.dtype == jax.dtypes.float0:
        return array
    return jnp.asarray(array, None if aval.weak_type else aval.dtype)
