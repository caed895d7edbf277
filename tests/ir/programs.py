"""Random programs over matrices and stacks of them, for the tests of every pass."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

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


def apply(program, params, x):
    values = list(x)
    for name, wrapper, leaf, near, far in program:
        step = WRAPPERS[wrapper](lambda p, a, b, n=name, i=leaf: OPERATIONS[n](p, i, a, b))
        values.append(step(params, values[-near], values[-far % len(values)]))
    return values[-1], sum(values[2::2])


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32) / 2


PARAMS = {"squares": list(draw(_SQUARES, 3, 3)), "stacks": list(draw(_STACKS, 3, 3, 3, seed=1))}


def pair(rows, seed=2):
    return tuple(draw(2, rows, 3, seed=seed))


def for_some(request, usual, full, check, *strategies):
    """Call `check` with so many draws, or with more under --full."""
    count = full if request.config.getoption("--full") else usual
    settings(max_examples=count)(given(*strategies)(check))()
