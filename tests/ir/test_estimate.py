import jax
import jax.numpy as jnp
import pytest
from jax import lax

from pipeactor.ir import estimate

MATRIX = jax.ShapeDtypeStruct((128, 128), jnp.float32)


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
    def cost(fn):
        return estimate.seconds(lambda x: [fn(x)], [MATRIX], "cpu")

    assert cost(fn) / cost(square) == pytest.approx(squares, rel=0.02)


def test_moving_memory_costs_too():
    assert estimate.seconds(lambda x: [jnp.flip(x)], [MATRIX], "cpu") > 0
