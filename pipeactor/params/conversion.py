"""Computes `convert(params)` in small pieces, each from only the slices that it is made of."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pipeactor.core import trees
from pipeactor.ir import builder, slicing
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import CALLS, REMAT
from pipeactor.ir.regions import AxisRange, Region
from pipeactor.ir.slicing.steps import SliceSteps
from pipeactor.params.remote_arrays import RemoteArray

PIECE_BYTES = 16 << 20
"""About the most that is fetched or made at once, as far as the operations can be divided."""

Convert = Callable[[Any], Mapping[str, Any]]


class Piece(NamedTuple):
    """Tensors, or some rows of them, that are made from the same regions of the parameters."""

    tensors: list[tuple[str, Region]]
    inputs: Sequence[Region]


class Conversion:
    """`convert`, traced on `join(*outline)`, where the outline has `RemoteArray`s for arrays.

    Attributes:
        types: The shape and dtype of each tensor, by its name.
        pieces: Together they make every tensor.
    """

    def __init__(self, convert: Convert, join: Callable[..., Any], outline: Sequence[Any]) -> None:
        skeleton, leaves = trees.flatten(outline)
        remote = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, RemoteArray)))
        names: list[str] = []

        def traced(*arrays: Any) -> list[Any]:
            given = dict(zip(remote, arrays, strict=True))
            filled = [given[leaf] if isinstance(leaf, RemoteArray) else leaf for leaf in leaves]
            tensors = _checked(convert(join(*trees.unflatten(trees.Flat(skeleton, filled)))))
            names.extend(tensors)
            return list(tensors.values())

        dtypes = (jax.dtypes.canonicalize_dtype(array.dtype, True) for array in remote)
        shapes = list(map(jax.ShapeDtypeStruct, (array.shape for array in remote), dtypes))
        try:
            self._graph = graph = builder.trace(traced, shapes, CALLS | REMAT)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            error.add_note("convert is traced, as under jax.jit, so it must use jax.numpy.")
            raise
        self._remote = dict(zip(graph.inputs, remote, strict=True))
        self._makers = {value: i for i, op in enumerate(graph.ops) for value in op.outs}
        values = dict(zip(names, graph.outputs, strict=True))
        # A plain layer's array keeps its 64 bits, unless something is computed from it.
        self.types = {name: self._remote.get(v) or graph.avals[v] for name, v in values.items()}
        pieces: dict[frozenset[Region], Piece] = {}
        for name, value in values.items():
            for region, inputs in self._divide(value):
                piece = pieces.setdefault(frozenset(inputs), Piece([], inputs))
                piece.tensors.append((name, region))
        self.pieces = list(pieces.values())

    def nbytes(self, piece: Piece) -> int:
        """What is fetched for it."""
        return self._nbytes(piece.inputs)

    def needs(self, piece: Piece) -> list[tuple[RemoteArray, AxisRange | None]]:
        return [(self._remote[value], span) for value, span in piece.inputs]

    def compute(self, piece: Piece, arrays: Sequence[Any]) -> Iterator[tuple[str, int, np.ndarray]]:
        """From what it `needs`: the name, the first row and the values of each of its tensors."""
        made = dict(zip(piece.inputs, arrays, strict=True))
        if wanted := [region for _, region in piece.tensors if region not in made]:
            given = {r: a if trees.is_key(a) else trees.narrowed(a) for r, a in made.items()}
            graph, steps = self._plan(wanted)
            made.update(zip(wanted, steps.evaluate(graph, given, wanted), strict=True))
        for name, region in piece.tensors:
            rows = np.asarray(made[region], self.types[name].dtype)
            yield name, region.span.start if region.span else 0, rows

    def _divide(self, value: int) -> list[tuple[Region, list[Region]]]:
        """A tensor in runs of rows, each with what it reads, unless those would read much more."""
        shape, inputs = self._graph.avals[value].shape, self._plan([Region(value)])[1].inputs
        size = max(self._nbytes(inputs), self._nbytes([Region(value)]))
        if size > PIECE_BYTES and shape and shape[0] > 1:
            rows = max(1, shape[0] * PIECE_BYTES // size)
            spans = (AxisRange(0, i, min(i + rows, shape[0])) for i in range(0, shape[0], rows))
            regions = [Region(value, span) for span in spans]
            found = [(region, self._plan([region])[1].inputs) for region in regions]
            if sum(self._nbytes(each) for _, each in found) < 1.5 * size:
                return found
        return [(Region(value), inputs)]

    def _plan(self, wanted: Sequence[Region]) -> tuple[Graph, SliceSteps]:
        """It plans on the ancestors alone, since a model may have many thousands of tensors."""
        graph, pending, seen = self._graph, [value for value, _ in wanted], set[int]()
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += graph.ops[self._makers[value]].ins if value in self._makers else ()
        own = dataclasses.replace(
            graph,
            ops=[
                graph.ops[i] for i in sorted({self._makers[v] for v in seen & self._makers.keys()})
            ],
            constants={value: graph.constants[value] for value in seen & graph.constants.keys()},
            inputs=sorted(seen & self._remote.keys()),
        )
        return own, slicing.plan(own, wanted, narrow=True)

    def _nbytes(self, regions: Sequence[Region]) -> int:
        pairs = ((self._graph.avals[value], span) for value, span in regions)
        return sum(
            math.prod(span.shape(aval.shape) if span else aval.shape) * aval.dtype.itemsize
            for aval, span in pairs
        )


def by_paths(params: Any) -> dict[str, Any]:
    """Each array under its path, joined by ".". A PRNG key becomes its raw data."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    tensors = {}
    for path, node in jax.tree.leaves_with_path(params, lambda node: isinstance(node, variable)):
        for leaf in filter(trees.is_numeric, jax.tree.leaves(node)):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
            if name in tensors:
                raise ValueError(f"two parameters would be called {name!r}; give a convert")
            tensors[name] = jax.random.key_data(leaf) if trees.is_key(leaf) else leaf
    return tensors


def _checked(tensors: Any) -> Mapping[str, Any]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"convert must return a dict of arrays, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError("there is no tensor to save")
    for name, array in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"convert must name each tensor with a str, not with {name!r}")
        if not trees.is_numeric(array):
            kind = type(array).__name__
            raise TypeError(f"convert must give an array for each name, but {name!r} is a {kind}")
    return tensors
