"""Takes the arrays out of a function's closure, so that each goes only where it is read."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import pickling, trees

_FEWEST_FLOATS, _FEWEST_INTEGERS = 16, 4096
_MOST_TRIALS = 16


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


def separate(
    fn: Callable[..., Any], check: Callable[[Closure, list[Any]], Collection[int]]
) -> tuple[Closure, list[Any]]:
    """Take out of `fn` the weights that it closes over, as far as `check` does not raise.

    An array whose value the function needs while it is traced has to stay in. So do those whose
    positions `check` gives.
    """
    whole = Closure(None, [fn])
    try:
        groups = [_weights_in(fn)]
    except Exception:  # its arrays then become constants of the graph
        return whole, []
    best: tuple[Closure, list[Any]] = whole, []
    for trial in range(_MOST_TRIALS):
        if not groups or not (group := groups.pop()):
            break
        weights = best[1] + group
        closure = _without(fn, weights)
        try:
            staying = {id(weights[position]) for position in check(closure, weights)}
        except Exception:
            if trial == 0:
                check(whole, [])  # the fault may be the function's own
            half = len(group) // 2
            groups += [group[half:], group[:half]] if half else []
        else:
            best = (whole, []) if staying else (closure, weights)
            if staying and (rest := [weight for weight in weights if id(weight) not in staying]):
                groups.append(rest)
    return best


def snapshot(closure: Closure) -> Closure:
    """The function as it is now, so that a later trace does not see what the user changes.

    One that cannot be pickled stays live, as under `jax.jit`.
    """
    if closure.pickled is None:
        try:
            closure = _without(closure.kept[0], [])
        except Exception:
            return closure
    kept = [each.copy("K") if type(each) is np.ndarray else each for each in closure.kept]
    return Closure(closure.pickled, kept)


def _weights_in(fn: Callable[..., Any]) -> list[Any]:
    found = _objects_in(fn)
    # A process defines each class once, so what a class refers to cannot be filled in again.
    of_classes = _objects_in([each for each in found.values() if isinstance(each, type)])
    return [each for key, each in found.items() if _is_weight(each) and key not in of_classes]


def _objects_in(value: Any) -> dict[int, Any]:
    """The arrays and the classes that pickling `value` meets, by id."""
    found: dict[int, Any] = {}

    def note(obj: Any) -> int | None:
        if isinstance(obj, (type, np.ndarray, jax.Array)):
            found[id(obj)] = obj
        return 0 if isinstance(obj, (np.ndarray, jax.Array)) else None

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


def _without(fn: Callable[..., Any], weights: Collection[Any]) -> Closure:
    gaps = {id(weight): number for number, weight in enumerate(weights)}
    kept: list[Any] = []

    def gap(obj: Any) -> int | None:
        if id(obj) not in gaps and (isinstance(obj, (np.ndarray, jax.Array)) or _is_record(obj)):
            gaps[id(obj)] = len(gaps)
            kept.append(obj)
        return gaps.get(id(obj))

    return Closure(_dump(fn, gap), kept)


def _is_record(obj: Any) -> bool:
    """Whether it is like a log or a tally, which a function in this process may add to."""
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
