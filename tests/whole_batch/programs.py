"""Random programs of row-wise and mixing operations, and what one process makes of them."""

import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.whole_batch.cases import attach, clipped, sparse

WIDTH, RATE = 4, 0.1


def scanned(h, b):
    def block(h, i):
        return jnp.sin(h) + b["mask"][..., None] * i / b["mask"].sum(), None

    return jax.lax.scan(block, h, jnp.arange(2.0))[0]


APART = [
    lambda h, b: jax.nn.relu(h) + 0.1,
    lambda h, b: jax.nn.standardize(h, epsilon=0.1),
    lambda h, b: 8 * h / len(h),
    lambda h, b: h + jnp.arange(len(h))[:, None, None] / 10,
    lambda h, b: h + jax.random.normal(b["key"], h.shape) / 4,
    lambda h, b: h * jax.random.bernoulli(b["key"], 0.8, (len(h), 1, 1)),
    lambda h, b: h + (b["reward"] - b["reward"].mean())[:, None, None],
    lambda h, b: h + jnp.sort(b["reward"]).cumsum()[:, None, None] / 10,
    lambda h, b: jnp.einsum("bsd,btd,bte->bse", h, h, h) / 8,
    lambda h, b: jnp.cos(h.swapaxes(0, 1).reshape(-1, WIDTH)).reshape(3, -1, WIDTH).swapaxes(0, 1),
    lambda h, b: h + h[jnp.arange(len(h)), b["at"]][:, None],
    lambda h, b: jax.checkpoint(lambda h: jnp.tanh(h).cumsum(1))(h),
    lambda h, b: jnp.add(*jnp.split(jnp.sin(jnp.concatenate([h, 2 * h])), 2)),
    lambda h, b: sparse(h),
    lambda h, b: clipped(h),
    lambda h, b: attach(h, (h.mean(0) ** 2).sum() / 10),
    scanned,
]
MIXING = [
    lambda h, b: h - h.mean(0),
    lambda h, b: h + jnp.roll(h, 1, 0) / 2,
    lambda h, b: h.cumsum(0) / len(h),
    lambda h, b: h / (1 + (h**2).mean()),
    lambda h, b: jax.nn.softmax(h, 0) + h,
]
TERMS = [
    lambda h, w: (h**2).mean() / 10,
    lambda h, w: (h.mean(0) * jnp.tanh(h).mean(0)).sum() / 10,
    lambda h, w: (w**2).sum() / 100,
]
STATES = [
    lambda state, h: state + 1,
    lambda state, h: 0.5 * state + h.mean(),
    lambda state, h: jnp.maximum(state, h.max()),
]
LOSSES = [
    lambda e, h, b: e.mean(),
    lambda e, h, b: e.sum() / 20,
    lambda e, h, b: (e * b["mask"]).sum() / b["mask"].sum(),
    lambda e, h, b: (e.mean(1) * (b["reward"] - b["reward"].mean()) / b["reward"].std()).mean(),
    lambda e, h, b: jnp.sqrt(e.mean()),
    lambda e, h, b: (e * jnp.exp(-e)).sum() / jnp.exp(-e).sum(),
    lambda e, h, b: -jnp.diagonal(jax.nn.log_softmax(h[:, 0] @ h[:, 1].T)).mean(),
    lambda e, h, b: jax.nn.softplus(e[: len(e) // 2] - e[::-1][: len(e) // 2]).mean(),
]
METRICS = [
    lambda e, b: e.sum(),
    lambda e, b: e.max(),
    lambda e, b: e[:, 0],
    lambda e, b: jnp.exp(e.mean() / 10),
    lambda e, b: jnp.zeros(3).at[b["at"]].add(e[:, 1]),
    lambda e, b: b["mask"].sum().astype(int),
]


class Program(NamedTuple):
    """`layers` take `(w, batch, state=)` if they have one of `states`."""

    layers: list
    params: list
    states: list
    loss: object
    batch: dict
    mixes_between_layers: bool


def draw(seed):
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    count, rows = choose.randint(2, 4), choose.choice([2, 3, 4, 5, 7, 8, 12, 16])
    mixes_at = choose.randrange(count) if choose.random() < 0.3 else None
    layers, states = [], []
    for index in range(count):
        operations = choose.sample(APART, choose.randint(0, 2))
        if index == mixes_at:
            operations.insert(choose.randint(0, len(operations)), choose.choice(MIXING))
        term = choose.choice(TERMS) if choose.random() < 0.25 else None
        update = choose.choice(STATES) if choose.random() < 0.2 else None
        layers.append(_layer(operations, term, update))
        states.append(update and np.float32(0.5))
    combine, metrics = choose.choice(LOSSES), choose.sample(METRICS, choose.randint(0, 2))

    def loss(b, targets):
        errors = ((b["h"] - targets) ** 2).mean(-1)
        return combine(errors, b["h"], b) + b["terms"], [each(errors, b) for each in metrics]

    def normal(*shape):
        return numbers.normal(size=shape).astype(np.float32)

    batch = {
        "h": normal(rows, 3, WIDTH),
        "mask": (np.arange(3) <= numbers.integers(0, 3, rows)[:, None]).astype(np.float32),
        "reward": normal(rows),
        "at": numbers.integers(0, 3, rows),
        "key": np.array([seed, 1], np.uint32),
        "terms": np.float32(0),
    }
    params = [normal(WIDTH, WIDTH) / 2 for _ in layers]
    between = mixes_at is not None and mixes_at < count - 1
    return Program(layers, params, states, loss, (batch, normal(rows, 3, WIDTH)), between)


def _layer(operations, term, update):
    def layer(w, b, state=None):
        h = jnp.tanh(b["h"] @ w + (state / 4 if update else 0))
        terms = b["terms"] + (term(h, w) if term else 0)
        new_state = update and update(state, h)
        for operation in operations:
            h = operation(h, b)
        y = b | {"h": h, "terms": terms}
        return (y, new_state) if update else y

    return layer


def apply(program, params, x, states):
    new = []
    for layer, w, state in zip(program.layers, params, states, strict=True):
        x, state = (layer(w, x), None) if state is None else layer(w, x, state=state)
        new.append(state)
    return x, new


def one_process(program, steps, jit):
    """Each step's loss and metrics, and the last parameters, under SGD."""

    @jit
    def step(params, states):
        def loss(params):
            y, new = apply(program, params, jax.tree.map(jnp.asarray, program.batch[0]), states)
            value, metrics = program.loss(y, program.batch[1])
            return value, (metrics, new)

        (value, (metrics, new)), grads = jax.value_and_grad(loss, has_aux=True)(params)
        return (value, metrics), [w - RATE * g for w, g in zip(params, grads, strict=True)], new

    params, states, results = program.params, program.states, []
    for _ in range(steps):
        result, params, states = step(params, states)
        results.append(result)
    return results, params
