"""A program on one microbatch after another, in this process, to test a rule by itself."""

import itertools

import jax
import jax.numpy as jnp

from pipeactor.ir.rows.analysis import RowAnalysis
from pipeactor.ir.rows.facts import Axis, Fact, Origin, RowSpan
from pipeactor.ir.rows.microbatch import MicrobatchProgram
from pipeactor.train.caller.batches import bounds


def analysed(fn, w, x):
    """The graph of `fn(w, x)`, where x has its rows on axis 0, and what is known of its result."""
    facts = [
        Fact(Origin.WEIGHTS, active=True, is_weight=True),
        Fact(Origin.ROWS, Axis(0), active=True),
    ]
    graph = RowAnalysis(jax.make_jaxpr(fn)(w, x), facts, len(x))
    return graph, graph.facts[graph.outputs[0]]


def by_microbatch(fn, w, x, count=3):
    """`fn`, as a function of the same arguments that takes the rows of x a few at a time."""
    graph, fact = analysed(fn, w, x)
    assert fact.kind is Origin.ROWS, fact
    program = MicrobatchProgram(graph, [(graph.outputs[0], fact.axis)], graph.inputs[:1])

    def run(w, x):
        parts = []
        for start, stop in itertools.pairwise(bounds(len(x), count)):
            span = RowSpan(jnp.int32(start), stop - start, len(x))
            given = dict(zip(graph.inputs, [w, x[start:stop]], strict=True))
            (y,) = program(span, *(given[value] for value, _ in program.needs))
            parts.append(y.reshape(fact.axis.unmerged(y.shape, span.size)))
        return jnp.concatenate(parts, fact.axis.dim + 1).reshape(
            graph.avals[graph.outputs[0]].shape
        )

    return run
