"""Every pass, on random programs, against plain JAX."""

import asyncio
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st

import pipeactor as pa
from pipeactor.ir import batching, hoisting, slicing
from pipeactor.ir.builder import trace
from pipeactor.ir.cond_to_select import cond_to_select
from pipeactor.ir.gradients.cpu_matmul import flatten_products
from pipeactor.ir.gradients.scan_fission import fission
from pipeactor.ir.gradients.scan_in_place import Sum, in_place
from pipeactor.ir.primitives import CALLS, JIT, REMAT
from pipeactor.ir.profile import GraphProfile
from pipeactor.ir.regions import AxisRange, Region, Slicing
from pipeactor.ir.remat import blocks
from pipeactor.ir.remat.rewrite import rematerialized
from tests.frontend.composition import assert_close, probe, run
from tests.ir.programs import PARAMS, apply, for_some, pair, programs

LEAVES, TREE = jax.tree.flatten((PARAMS, pair(2)))
WEIGHTS = len(jax.tree.leaves(PARAMS))
STACK = WEIGHTS - 1


def forward(program, *leaves):
    return list(apply(program, *TREE.unflatten(leaves)))


def backward(program, *leaves):
    return jax.grad(lambda leaves: probe(forward(program, *leaves)))(list(leaves))


def with_marked_checkpoints(program, leaves):
    graph = trace(functools.partial(forward, program), leaves, JIT, mark_remats=True)
    return jax.grad(lambda leaves: probe(graph(*leaves)))(leaves), backward(program, *leaves)


def rewritten(rewrite, fn, program, leaves):
    graph = trace(functools.partial(fn, program), leaves, CALLS | REMAT)
    return rewrite(graph)(*leaves), fn(program, *leaves)


def sliced(program, leaves):
    graph = trace(functools.partial(forward, program), leaves, CALLS | REMAT)
    stack = {graph.inputs[STACK]: Slicing(0, (0, 1, 3))}
    pieces = [*leaves[:STACK], leaves[STACK][:1], leaves[STACK][1:], *leaves[STACK + 1 :]]
    return slicing.slice_graph(graph, stack, {0: None, 1: None})(*pieces), forward(program, *leaves)


def one_range(program, leaves):
    graph = trace(functools.partial(forward, program), leaves, REMAT)
    wanted = [Region(graph.outputs[0], AxisRange(1, 1, 3))]
    steps, whole = slicing.plan(graph, wanted), dict(zip(graph.inputs, leaves, strict=True))
    given = {r: r.span.take(whole[r.value]) if r.span else whole[r.value] for r in steps.inputs}
    return steps.evaluate(graph, given, wanted), [forward(program, *leaves)[0][:, 1:3]]


def hoisted(program, leaves):
    graph = trace(functools.partial(forward, program), leaves, CALLS | REMAT)
    weights, data = graph.inputs[:WEIGHTS], graph.inputs[WEIGHTS:]
    values = hoisting.worth_hoisting(graph, weights, graph.dependents(data))
    once = graph.function(weights, values)(*leaves[:WEIGHTS])
    rest = graph.function([*graph.inputs, *values], graph.outputs)
    return rest(*leaves, *once), forward(program, *leaves)


def batched(program, leaves):
    graph = trace(functools.partial(forward, program), leaves, CALLS | REMAT)
    calls = [leaves[WEIGHTS:], [-x for x in leaves[WEIGHTS:]]]
    columns = enumerate(zip(*calls, strict=True))
    own = [batching.PerCall(list(column), is_state=bool(i)) for i, column in columns]
    found = batching.run_batch(graph, [*leaves[:WEIGHTS], *own], batching.Occupancy(2, 2))
    alone = [forward(program, *leaves[:WEIGHTS], *call) for call in calls]
    return found, [list(each) for each in zip(*alone, strict=True)]


def recomputed(program, leaves):
    """Half of the blocks, which splits the loops, whose gradients are then added in place."""
    graph = trace(functools.partial(forward, program), leaves, JIT, mark_remats=True)
    again = rematerialized(GraphProfile(graph, graph.inputs[:WEIGHTS], graph.inputs), 0.5)

    def accumulate(*arrays):
        gradients = jax.grad(lambda leaves: probe(again(*leaves)))(list(arrays[: len(leaves)]))
        return [*map(jnp.add, arrays[len(leaves) :], gradients), *gradients]

    graph, count = trace(accumulate, [*leaves, *leaves], CALLS), len(leaves)
    sums = [
        Sum(i, graph.inputs[count + i], graph.outputs[count + i], jnp.add) for i in range(count)
    ]
    found = in_place(dataclasses.replace(graph, outputs=graph.outputs[:count]), sums)
    return found(*leaves, *leaves), list(map(jnp.add, leaves, backward(program, *leaves)))


def in_two_loops(program, leaves):
    graph = trace(functools.partial(backward, program), leaves, CALLS | REMAT)
    return fission(graph, graph.outputs[WEIGHTS:])(*leaves), backward(program, *leaves)


PASSES = {
    "fission": in_two_loops,
    "recomputing": recomputed,
    "checkpoints": with_marked_checkpoints,
    "selects": functools.partial(rewritten, cond_to_select, forward),
    "products": functools.partial(rewritten, flatten_products, backward),
    "slices": sliced,
    "range": one_range,
    "hoisting": hoisted,
    "batching": batched,
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", PASSES)
def test_a_pass_keeps_the_result(name, request, monkeypatch):
    monkeypatch.setattr(hoisting, "_SMALLEST_SOURCE_BYTES", 0)
    monkeypatch.setattr(blocks, "_MADE_PER_KEPT", 2)

    def check(program):
        assert_close(*run(functools.partial(PASSES[name], program), LEAVES))

    for_some(request, 3, 100, check, programs)


def init(key):
    squares, stacks = (jax.random.normal(key, shape) / 2 for shape in [(4, 3, 3), (2, 3, 3, 3)])
    return {"squares": list(squares), "stacks": list(stacks)}


async def trains(program, stages):
    """`init`, the backward pass and the optimizer are split, and the microbatches stacked."""

    def loss(y, _):
        return jnp.mean(y[0] * y[1])

    def step(params):
        value, gradient = jax.value_and_grad(lambda p: loss(apply(program, p, x), None))(params)
        updates, _ = optimizer.update(gradient, optimizer.init(params), params)
        return value, optax.apply_updates(params, updates)

    x, model = pair(16), pa.Model(functools.partial(apply, program), init=init)
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.9))
    options = {"schedule": "zb-h1", "stack": 2, "launcher": pa.InProcess(), "example": x}
    async with pa.Trainer(model, loss, optimizer, stages=stages, **options) as trainer:
        expected = run(step, await trainer.params())
        found = np.float32((await trainer.step(x, None)).loss), await trainer.params()
    assert_close(found, expected)


@pytest.mark.timeout(900)
def test_a_step_of_a_split_model_is_that_of_one_process(request):
    def check(program, stages):
        layers = [("dense", "plain", leaf, 1, 1) for leaf in range(3)]
        asyncio.run(trains(layers + program, stages))

    for_some(request, 2, 60, check, programs, st.integers(2, 3))


def test_a_graph_prints_as_a_listing():
    graph = trace(lambda x: [jax.checkpoint(jnp.sin)(x) + 1], [LEAVES[0]], JIT, mark_remats=True)
    assert str(graph).splitlines() == [
        "graph(%0: f32[3,3])",
        "  %1: f32[3,3] = sin(%0)  # checkpoint 1",
        "  %3: f32[3,3] = add(%1, constant)",
        "  return %3",
    ]
