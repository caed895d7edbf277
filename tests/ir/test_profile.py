import jax
import jax.numpy as jnp
import pytest
from jax import lax

from pipeactor.ir.builder import trace
from pipeactor.ir.primitives import JIT
from pipeactor.ir.profile import GraphProfile

MATRIX = jax.ShapeDtypeStruct((128, 128), jnp.float32)


def of(fn):
    return GraphProfile(trace(lambda x: [fn(x)], [MATRIX], JIT, mark_remats=True), ()).of()


def square(x):
    return x @ x


def scan(length, fn=square, **options):
    return lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=length, **options)[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("fn", "squares"),
    [
        (scan(10), 10),
        (scan(10, unroll=4), 10),
        (scan(3, scan(7)), 21),
        (lambda x: square(scan(2)(square(scan(3)(x)))), 7),
        (jax.jit(jax.checkpoint(scan(10))), 10),
        (lambda x: lax.fori_loop(0, 6, lambda _, x: square(x), x), 6),
        (lambda x: lax.cond(x[0, 0] > 0, scan(2), scan(9), x), 9),
        (lambda x: lax.while_loop(lambda x: x[0, 0] < 9, scan(4), x), 4),
        (lambda x: (scan(100)(x), square(x))[1], 1),
    ],
)
def test_a_loop_costs_as_much_as_its_body_written_out(fn, squares):
    assert of(fn).flops / of(square).flops == pytest.approx(squares, rel=0.02)


def test_moving_memory_costs_too():
    assert of(jnp.tanh).moved_bytes == 128 * 128 * 4


@pytest.mark.parametrize(
    ("wrap", "trained", "passes"),
    [
        (lambda f: f, (), 0),
        (lambda f: f, (0,), 1),
        (jax.jit, (0, 1), 2),
        (jax.checkpoint, (0, 1), 2),
        (lambda f: lambda w, x: f(lax.stop_gradient(w), x), (0,), 0),
    ],
)
def test_a_backward_pass_costs_one_product_for_each_gradient(wrap, trained, passes):
    graph = trace(lambda w, x: [wrap(jnp.matmul)(w, x)], [MATRIX] * 2, JIT, mark_remats=True)
    found = GraphProfile(graph, graph.inputs[:1], [graph.inputs[i] for i in trained]).of()
    assert found.backward_flops == passes * found.flops == passes * 2 * 128**3


def test_a_lookup_does_not_read_its_whole_table():
    ids = jax.ShapeDtypeStruct((2,), jnp.int32)
    graph = trace(lambda table, ids: [table[ids]], [MATRIX, ids], JIT)
    found = GraphProfile(graph, graph.inputs[:1], graph.inputs[:1]).of()
    assert found.read_bytes == found.gradient_bytes == 0 < found.moved_bytes < 4 * 128 * 4
