"""Takes the arrays out of a function's closure, so that each goes only where it is read."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import pickling, trees
from pipeactor.core.pickling import is_keras_layer

_FEWEST_FLOATS, _FEWEST_INTEGERS = 16, 4096
_MOST_TRIALS = 16
_NEVER_PICKLED = (np.ndarray, jax.Array, jax.sharding.Mesh)


class Closure(NamedTuple):
    """A pickled function, with placeholders for its weights and for the objects in `kept`.

    Without a pickle, the function itself is all that is kept.
    """

    pickled: bytes | None
    kept: Sequence[Any]

    def fill(self, weights: Sequence[Any]) -> Callable[..., Any]:
        """A copy of the function that closes over `weights`, which may be tracers."""
        if self.pickled is None:
            return self.kept[0]
        with jax.ensure_compile_time_eval():  # a class that this defines outlives the trace
            return _Filler(self.pickled, [*weights, *self.kept]).load()


class Captured(NamedTuple):
    """What a function closes over, before its first trace.

    Attributes:
        weights: The arrays that may be taken out.
        containers: Each list, set or dict that may be a log or a tally, with a copy of it.
    """

    weights: list[Any]
    containers: list[tuple[Any, Any]]


def captured_by(fn: Callable[..., Any]) -> Captured | None:
    """None if it cannot be pickled. Its arrays then become constants of its graph."""
    try:
        found = _objects_in(fn)
        # A process defines each class once, so what a class refers to cannot be filled in again.
        of_classes = _objects_in([each for each in found.values() if isinstance(each, type)])
    except Exception:
        return None
    return Captured(
        [each for key, each in found.items() if _is_weight(each) and key not in of_classes],
        [(each, each.copy()) for each in found.values() if _may_be_a_log(each)],
    )


def separate(
    fn: Callable[..., Any],
    captured: Captured | None,
    check: Callable[[Closure, list[Any]], Collection[int]],
) -> list[Any]:
    """The weights that can be taken out of `fn`, as far as `check` does not raise.

    An array whose value the function needs while it is traced has to stay in. So do those whose
    positions `check` gives.
    """
    if captured is None:
        return []
    groups, logs = [captured.weights], [each for each, _ in captured.containers]
    best: list[Any] = []
    for trial in range(_MOST_TRIALS):
        if not groups or not (group := groups.pop()):
            break
        weights = best + group
        closure = _without(fn, weights, logs)
        try:
            staying = {id(weights[position]) for position in check(closure, weights)}
        except Exception:
            if trial == 0:
                check(Closure(None, [fn]), [])  # the fault may be the function's own
            half = len(group) // 2
            groups += [group[half:], group[:half]] if half else []
        else:
            best = [] if staying else weights
            if staying and (rest := [weight for weight in weights if id(weight) not in staying]):
                groups.append(rest)
    return best


def snapshot(fn: Callable[..., Any], captured: Captured | None, weights: list[Any]) -> Closure:
    """`fn` as it is after its first trace, so that a later one does not see what the user changes.

    It still shares the containers that tracing has added to. If it cannot be copied, it stays live.
    """
    if captured is not None:
        with contextlib.suppress(Exception):
            logs = [each for each, before in captured.containers if each != before]
            pickled, kept = _without(fn, weights, logs)
            closure = Closure(pickled, [x.copy("K") if type(x) is np.ndarray else x for x in kept])
            return closure if weights else Closure(None, [closure.fill([])])
    if weights:
        raise TypeError("the model's function cannot be pickled after it has run")
    return Closure(None, [fn])


def _objects_in(value: Any) -> dict[int, Any]:
    """The arrays, the classes and the possible logs that pickling `value` meets, by id."""
    found: dict[int, Any] = {}

    def note(obj: Any) -> int | None:
        if isinstance(obj, (type, np.ndarray, jax.Array)) or _may_be_a_log(obj):
            found[id(obj)] = obj
        return 0 if isinstance(obj, (np.ndarray, jax.Array)) or is_keras_layer(obj) else None

    _dump(value, note)
    return found


def _is_weight(obj: Any) -> bool:
    if not (type(obj) in (np.ndarray, np.memmap) or isinstance(obj, jax.Array)):
        return False
    if not trees.is_numeric(obj) or trees.is_key(obj):
        return False
    if jnp.issubdtype(obj.dtype, jnp.inexact):
        return obj.size >= _FEWEST_FLOATS
    # Quantized weights. NumPy's arithmetic on wider integers is not JAX's.
    return obj.size >= _FEWEST_INTEGERS and (isinstance(obj, jax.Array) or obj.itemsize == 1)


def _without(fn: Callable[..., Any], weights: Collection[Any], shared: Sequence[Any]) -> Closure:
    """The copy shares with `fn` the objects in `shared`, and the arrays that are no `weights`."""
    kept = list(shared)
    gaps = {id(each): number for number, each in enumerate([*weights, *kept])}

    def gap(obj: Any) -> int | None:
        if id(obj) not in gaps and (isinstance(obj, _NEVER_PICKLED) or is_keras_layer(obj)):
            gaps[id(obj)] = len(gaps)
            kept.append(obj)
        return gaps.get(id(obj))

    return Closure(_dump(fn, gap), kept)


def _may_be_a_log(obj: Any) -> bool:
    if type(obj) is dict:
        return bool(obj) and all(type(value) in trees.NUMBERS for value in obj.values())
    return type(obj) in (list, set) and all(type(item) in (*trees.NUMBERS, str) for item in obj)


def _dump(value: Any, gap: Callable[[Any], int | None]) -> bytes:
    class WithGaps(pickling.Pickler):
        persistent_id = staticmethod(gap)

    with io.BytesIO() as file:
        WithGaps(file, pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue()


class _Filler(pickle.Unpickler):
    def __init__(self, pickled: bytes, objects: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._objects = objects

    def persistent_load(self, number: Any) -> Any:
        return self._objects[number]
