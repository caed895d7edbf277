"""A small network with a tied table and sharded blocks, and its training in one plain process."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import pipeactor as pa
from tests.support import assert_close

WORDS, WIDTH, HIDDEN = 12, 8, 16
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.3, momentum=0.9))


def embed(table, words):
    return table[words]


def block(params, x):
    return x + jnp.tanh(x @ params["up"]) @ params["down"]


def unembed(table, x):
    return x @ table.T


def loss(logits, targets):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1).mean()


def initial():
    rng = np.random.default_rng(0)

    def matrix(*shape):
        return (rng.normal(size=shape) * 0.4).astype(np.float32)

    blocks = [{"up": matrix(WIDTH, HIDDEN), "down": matrix(HIDDEN, WIDTH)} for _ in range(2)]
    return [matrix(WORDS, WIDTH), *blocks]


def batch(rows, seed=0, length=()):
    return tuple(np.random.default_rng(seed).integers(WORDS, size=(2, rows, *length), dtype="i4"))


def showing(fn):
    """Given a list, the layer adds its own parameters to it: so a test can see one replica's."""
    return lambda params, x: [*x, params] if isinstance(x, list) else fn(params, x)


def layers():
    """The two blocks, and the two places of the table, are sharded differently on purpose."""
    table, first, second = initial()
    return [
        pa.Layer(showing(embed), pa.Shared("table", table), specs=P(None, "model")),
        pa.Layer(showing(block), first, specs={"up": P(None, "model"), "down": P("model")}),
        pa.Layer(showing(block), second, specs={"up": P("model"), "down": P(None, "model")}),
        pa.Layer(showing(unembed), pa.Shared("table", table), specs=P("model")),
    ]


def forward(params, words):
    table, first, second = params
    return unembed(table, block(second, block(first, embed(table, words))))


_value_and_grad = jax.jit(jax.value_and_grad(lambda p, x, t: loss(forward(p, x), t)))


class OneProcess:
    def __init__(self):
        self.params = initial()
        self.state = OPTIMIZER.init(self.params)

    @property
    def by_layer(self):
        return [*self.params, self.params[0]]

    def value_and_grad(self, x, targets):
        value, grads = _value_and_grad(self.params, x, targets)
        return value, [*grads, grads[0]]

    def step(self, x, targets):
        value, grads = _value_and_grad(self.params, x, targets)
        updates, self.state = OPTIMIZER.update(grads, self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)
        return value, optax.tree.norm(grads)


def trainer(**options):
    return pa.Trainer(layers(), loss, OPTIMIZER, **{"stages": 2, "microbatches": 2} | options)


async def step_both(trainer, reference, *batches):
    for x, targets in batches:
        result = await trainer.step(x, targets)
        assert_close((result.loss, result.grad_norm), reference.step(x, targets), 1e-4)
    assert_close(await trainer.params(), reference.by_layer, 1e-4, 1e-5)
