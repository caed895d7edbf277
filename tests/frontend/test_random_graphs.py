"""Random programs, cut at one shape and run at another that takes other branches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeactor as pa
from tests.frontend.composition import Composed, assert_same

_SQUARES, _STACKS = 4, 2


def _scan(h, stack, other, reverse):
    def step(h, w):
        return jnp.tanh(h @ w + other), h

    h, hs = jax.lax.scan(step, h, stack, reverse=reverse)
    return h + hs[1]


OPERATIONS = {
    "dense": lambda p, i, a, b: jnp.tanh(a @ p["squares"][i % _SQUARES]),
    "transposed": lambda p, i, a, b: jnp.sin(a @ p["squares"][i % _SQUARES].T + b),
    "product": lambda p, i, a, b: a * jnp.cos(b),
    "masked": lambda p, i, a, b: jnp.where(b > 0.1234, a, 0.5),
    "stopped": lambda p, i, a, b: a + jax.lax.stop_gradient(b),
    "penalty": lambda p, i, a, b: a + jnp.mean(jax.tree.leaves(p)[i % (_SQUARES + _STACKS)] ** 2),
    "scan": lambda p, i, a, b: _scan(a, p["stacks"][i % _STACKS], b, i > 3),
    "row": lambda p, i, a, b: a @ p["stacks"][i % _STACKS][i % 3],
    "all rows": lambda p, i, a, b: jnp.einsum("bi,lij->bj", a, p["stacks"][i % _STACKS]),
    "cond": lambda p, i, a, b: jax.lax.cond(
        b[0, 0] > 0, jnp.matmul, lambda a, w: -a, a, p["squares"][0]
    ),
}
WRAPPERS = {"plain": lambda f: f, "jit": jax.jit, "checkpoint": jax.checkpoint}

steps = st.tuples(
    st.sampled_from(list(OPERATIONS)),
    st.sampled_from(list(WRAPPERS)),
    st.integers(0, 7),
    st.integers(1, 2),
    st.integers(1, 9),
)
programs = st.lists(steps, min_size=4, max_size=9)


def agrees(program, other, stages):
    def fn(params, x):
        values = list(x)
        for name, wrapper, leaf, near, far in program if len(x[0]) == 2 else program[:2] + other:
            step = WRAPPERS[wrapper](lambda p, a, b, n=name, i=leaf: OPERATIONS[n](p, i, a, b))
            values.append(step(params, values[-near], values[-far % len(values)]))
        return values[-1], sum(values[2::2])

    random = np.random.default_rng(0)

    def draw(*shape):
        return random.normal(size=shape).astype(np.float32) / 2

    params = {"squares": list(draw(_SQUARES, 3, 3)), "stacks": list(draw(_STACKS, 3, 3, 3))}
    example = tuple(draw(2, 2, 3))
    composed = Composed(pa.Model(fn, params), example, stages, or_fewer=True)
    assert_same(composed, fn, params, example)
    assert_same(composed, fn, params, tuple(draw(2, 3, 3)))


@pytest.mark.timeout(900)
def test_random_programs_agree_with_plain_jax(request):
    count = 100 if request.config.getoption("--full") else 5
    settings(max_examples=count)(given(programs, programs, st.integers(2, 5))(agrees))()
