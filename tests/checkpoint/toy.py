"""A small model with all that a checkpoint must carry: a tie, dropout, state and a frozen leaf."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pipeactor as pa

VOCABULARY = 12


def embed(params, ids):
    return params["table"][ids]


def block(params, x, *, key, train):
    y = jnp.tanh(x @ params["w"] + params["frozen"])
    return x + (y * jax.random.bernoulli(key, 0.8, y.shape) if train else y)


def centre(params, x, *, state):
    new = {"mean": 0.9 * state["mean"] + 0.1 * x.mean(0), "count": state["count"] + 1}
    return (x - state["mean"]) * params, new


def head(params, x):
    return x @ params["table"].T


def layers(width=8, draw=0, tied=True, specs=None):
    """Another `draw` gives other initial values, so that a restore has something to prove."""
    rng = np.random.default_rng(draw)

    def normal(*shape):
        return 0.3 * rng.standard_normal(shape, np.float32)

    table = pa.Shared("table", normal(VOCABULARY, width)) if tied else normal(VOCABULARY, width)
    weights = {"w": normal(width, width), "frozen": normal(width)}
    state = {"mean": np.zeros(width, np.float32), "count": 0}
    return [
        pa.Layer(embed, {"table": table}),
        pa.Layer(block, weights, trainable={"w": True, "frozen": False}, specs=specs),
        pa.Layer(centre, 1 + normal(width), state=state),
        pa.Layer(head, {"table": table}),
    ]


def loss(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def adamw():
    return optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.05, 0.01, 9))
    )


def batch(step):
    ids = np.random.default_rng(step).integers(VOCABULARY, size=8, dtype=np.int32)
    return ids, (ids + 1) % VOCABULARY


def trainer(model=None, optimizer=None, **options):
    options = {"stages": 2, "microbatches": 2, "launcher": pa.InProcess(), **options}
    return pa.Trainer(model or layers(), loss, optimizer or adamw(), **options)


async def train(trainer, until):
    """The losses on the way to that step count."""
    return [(await trainer.step(*batch(s))).loss for s in range(trainer.step_count, until)]
