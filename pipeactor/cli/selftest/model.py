"""The self-test's model, and its training in one process.

Its activations and each weight's gradient are just large enough to travel by pulls.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from pipeactor import Layer, Shared
from pipeactor.cli.selftest.runner import WrongResultError

MICROBATCHES = 5
OPTIMIZER = optax.sgd(0.5, momentum=0.9)  # Adam would hide a gradient of the wrong size
_WIDTH, _WORDS, _ROWS = 288, 256, 256
_TOLERANCE = 1e-3

_random = np.random.default_rng(0)
_TABLE, *_BLOCKS = (
    _random.standard_normal((rows, _WIDTH), np.float32) * _WIDTH**-0.5
    for rows in (_WORDS, _WIDTH, _WIDTH)
)
BATCHES = _random.integers(_WORDS, size=(2, 2, 2 * MICROBATCHES * _ROWS), dtype=np.int32)
"""Two steps' tokens and labels."""


def _embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    return table[tokens] * _WIDTH**0.5


def _block(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ w)


def _unembed(table: jax.Array, x: jax.Array) -> jax.Array:
    return x @ table.T


def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def layers(*, sharded: bool = False) -> list[Layer]:
    """Four layers, of which the first and the last share their table."""
    table, specs = Shared("table", _TABLE), PartitionSpec(None, "model") if sharded else None
    blocks = (Layer(_block, w, specs=specs) for w in _BLOCKS)
    return [Layer(_embed, table), *blocks, Layer(_unembed, table)]


@functools.cache
def reference() -> tuple[list[float], list[np.ndarray]]:
    """Each step's loss, and every layer's weights after the last, from plain JAX and Optax."""

    def whole(params: list[jax.Array], tokens: jax.Array, labels: jax.Array) -> jax.Array:
        table, first, second = params
        return loss(_unembed(table, _block(second, _block(first, _embed(table, tokens)))), labels)

    @jax.jit
    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        value, grads = jax.value_and_grad(whole)(params, *batch)
        updates, state = OPTIMIZER.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    params = [_TABLE, *_BLOCKS]
    state, losses = OPTIMIZER.init(params), []
    for batch in BATCHES:
        params, state, value = step(params, state, batch)
        losses.append(float(value))
    return losses, [np.asarray(w) for w in (*params, params[0])]


def compare(losses: list[float], params: list[np.ndarray]) -> str:
    """A weight's error counts against how far the steps moved it, or no update would pass too."""
    their_losses, theirs = reference()
    errors = {
        f"the loss of step {step}": abs(ours / expected - 1)
        for step, (ours, expected) in enumerate(zip(losses, their_losses, strict=True), 1)
    }
    for index, start in enumerate((_TABLE, *_BLOCKS, _TABLE)):
        moved = np.abs(theirs[index] - start).max()
        errors[f"the update of layer {index}"] = np.abs(params[index] - theirs[index]).max() / moved
    for what, error in errors.items():
        if not error <= _TOLERANCE:
            raise WrongResultError(f"{what} is off by a relative {error:.1e} from one process's")
    return f"within {max(errors.values()):.0e} of one process"
