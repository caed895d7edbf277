"""A small `Model` with all that a checkpoint must carry: a scan, a tie, dropout, stacked state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pipeactor as pa
from tests.checkpoint import toy

TRAINABLE = {"table": True, "blocks": {"w": True, "frozen": False}}


def forward(params, ids, *, state, key, train):
    def block(x, each):
        weights, mean, key = each
        y = jnp.tanh((x - mean) @ weights["w"] + weights["frozen"])
        y = y * jax.random.bernoulli(key, 0.8, y.shape) if train else y
        return x + y, 0.9 * mean + 0.1 * x.mean(0)

    keys = jax.random.split(key, len(state["mean"]))
    x, means = jax.lax.scan(block, params["table"][ids], (params["blocks"], state["mean"], keys))
    return x @ params["table"].T, {"mean": means, "count": state["count"] + 1}


def arguments(draw=0, depth=5, width=8):
    """Another `draw` gives other initial values, so that a restore has something to prove."""
    rng = np.random.default_rng(draw)

    def normal(*shape):
        return 0.3 * rng.standard_normal(shape, np.float32)

    blocks = {"w": normal(depth, width, width), "frozen": normal(depth, width)}
    params = {"table": normal(toy.VOCABULARY, width), "blocks": blocks}
    state = {"mean": np.zeros((depth, width), np.float32), "count": 0}
    return {"fn": forward, "params": params, "state": state, "trainable": TRAINABLE}


def trainer(model=None, **options):
    return toy.trainer(model or pa.Model(**arguments()), example=toy.batch(0)[0][:4], **options)


ROWS = np.ones((2, 3), np.float32)


def scaled(params, x, *, state):
    y = jax.lax.scan(lambda x, w: (x * w, None), x, params["w"])[0]
    return y + params.get("added", 0), jax.tree.map(lambda calls: calls + 1, state)


def small(model=None, params=(), state=(), **options):
    """A trainer for `ROWS` that is quick to compile. Its `Model` has a leaf on both stages."""
    params = {"w": np.full((2, 3), 2, np.float32), **dict(params)}
    model = model or pa.Model(scaled, params, state={"calls": np.float32(0), **dict(state)})
    example = ROWS[:1] if isinstance(model, pa.Model) else None
    options = {"stages": 2, "microbatches": 1, "launcher": pa.InProcess(), **options}
    return pa.Trainer(model, lambda y, _: y.mean(), optax.sgd(0.1, 0.9), example=example, **options)
