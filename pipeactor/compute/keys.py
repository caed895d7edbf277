"""The PRNG keys for `init`, calls and microbatches. They depend on the seed, and not on the cut."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pipeactor.core import pickling, trees

_INIT, _TRAINING, _INFERENCE, _EVALUATION = range(4)
_THREEFRY = "threefry2x32"


class Keys:
    """Derives each key from the seed."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def for_init(self, layer: int) -> jax.Array:
        """Computed on the host if it can be, since many models need no other key."""
        if jax.default_prng_impl.value != _THREEFRY or jax.config.values["jax_random_seed_offset"]:
            return self._derive(_INIT, 0, layer)
        data = functools.reduce(_threefry_fold_in, self._words(_INIT, 0, layer), (0, 0))
        return jax.random.wrap_key_data(jax.device_put(np.array(data, np.uint32)))

    def for_microbatch(self, step: int, microbatch: int) -> jax.Array:
        return self._derive(_TRAINING, step, microbatch)

    def for_stack(self, step: int, microbatches: Sequence[int]) -> jax.Array:
        words = [self._words(_TRAINING, step, each) for each in microbatches]
        return _fold_each(np.array(words, np.uint32), jax.default_prng_impl.value)

    def for_evaluation(self, step: int, draw: int | bytes, microbatch: int) -> jax.Array:
        """`draw` is the evaluation's number, or a key of the user's from `pack`."""
        if isinstance(draw, bytes):
            return jax.random.fold_in(unpack(draw), microbatch)
        return self._derive(_EVALUATION, step, draw, microbatch)

    def for_call(self, call: int) -> jax.Array:
        return self._derive(_INFERENCE, *divmod(call, 2**32))

    def _derive(self, *place: int) -> jax.Array:
        return _fold(np.array(self._words(*place), np.uint32), jax.default_prng_impl.value)

    def _words(self, *place: int) -> list[int]:
        return [*divmod(self.seed % 2**64, 2**32), *place]


def _threefry_fold_in(key: tuple[int, int], word: int) -> tuple[int, int]:
    """`jax.random.fold_in` on a key's data. Compiling JAX's own takes over a tenth of a second."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    x, y = keys[0], (word + keys[1]) % 2**32
    for number in range(1, 6):
        for bits in (13, 15, 26, 6) if number % 2 else (17, 29, 16, 24):
            x = (x + y) % 2**32
            y = (y << bits | y >> 32 - bits) % 2**32 ^ x
        x, y = (x + keys[number % 3]) % 2**32, (y + keys[(number + 1) % 3] + number) % 2**32
    return x, y


@functools.partial(jax.jit, static_argnums=1)
def _fold(words: Any, impl: str) -> jax.Array:
    """`impl` is an argument, since `jit` does not trace again when JAX's default changes."""
    root = jax.random.key(0, impl=impl)
    # A loop, since each copy of the hash adds to the time that compiling takes.
    return jax.lax.scan(lambda k, w: (jax.random.fold_in(k, w), None), root, words)[0]


@functools.partial(jax.jit, static_argnums=1)
def _fold_each(words: Any, impl: str) -> jax.Array:
    return jax.vmap(lambda each: _fold(each, impl))(words)


def for_layer(key: jax.Array, layer: int) -> jax.Array:
    return jax.random.fold_in(key, layer)


def pack(key: Any) -> bytes | None:
    """A key of the user's, for a message."""
    if key is None:
        return None
    if trees.is_key(key) and key.shape == ():
        return pickling.dumps((np.asarray(jax.random.key_data(key)), jax.random.key_impl(key)))
    if isinstance(key, trees.ARRAYS) and key.dtype == np.uint32 and key.ndim == 1:
        return pickling.dumps((np.asarray(key), None))
    raise TypeError(
        f"key must be one PRNG key, like jax.random.key(0), not {trees.describe_leaf(key)}"
    )


def unpack(packed: bytes) -> jax.Array:
    data, impl = pickling.loads(packed)
    return jax.random.wrap_key_data(data, impl=impl)
