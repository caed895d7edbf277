"""An operation that reads an array from a file, so that a trace can leave it unread or slice it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from pipeactor.core import compat, trees
from pipeactor.ir.primitives import nested
from pipeactor.ir.regions import AxisRange

Box = tuple[tuple[int, int], ...]
"""The start and the stop along each axis."""


class StoredArray(Protocol):
    """An array in a file. It must be hashable."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def read(self, box: Box) -> np.ndarray:
        """A new array with these entries."""


class MissingArrayError(KeyError):
    """The files have no array of that name. Calling `init` without a trace would not help."""

    def __str__(self) -> str:
        return str(self.args[0])


READ = Primitive("read_stored_array")
_results: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def read(array: StoredArray) -> jax.Array:
    """Outside a trace, the array's values. Inside one, an operation that will read them."""
    with compat.without_constant_folding():
        return READ.bind(array=array, box=tuple((0, size) for size in array.shape))


def was_read(array: Any) -> bool:
    """Whether `read` has made it. No NumPy array or file that could change shares its memory."""
    return id(array) in _results


def read_span(eqn: JaxprEqn, span: AxisRange) -> list[Any]:
    """That span of what the operation reads."""
    box = list(eqn.params["box"])
    box[span.axis] = span.moved(box[span.axis][0])[1:]
    return [READ.bind(array=eqn.params["array"], box=tuple(box))]


def values_read(eqns: Iterable[JaxprEqn]) -> Iterator[np.ndarray]:
    """What these operations and their bodies would read, one array at a time."""
    return (_values(**eqn.params) for eqn, _ in nested(eqns) if eqn.primitive is READ)


def _values(array: StoredArray, box: Box) -> np.ndarray:
    return trees.narrowed(array.read(box))


@READ.def_abstract_eval
def _type(*, array: StoredArray, box: Box) -> Any:
    shape = tuple(stop - start for start, stop in box)
    return jax.core.ShapedArray(shape, jax.dtypes.canonicalize_dtype(array.dtype))


@READ.def_impl
def _read_now(*, array: StoredArray, box: Box) -> jax.Array:
    values = jax.device_put(_values(array, box))
    _results[id(values)] = values
    return values


def _read_in_program(*, array: StoredArray, box: Box) -> jax.Array:
    aval = _type(array=array, box=box)
    shape = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return jax.pure_callback(lambda: _values(array, box), shape)


mlir.register_lowering(READ, mlir.lower_fun(_read_in_program, multiple_results=False))
