"""Every PRNG key, as a function of the seed and of places that no cut can change."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

_INIT, _TRAINING, _INFERENCE = range(3)


class Keys:
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def for_init(self, layer: int) -> jax.Array:
        return self._derive(_INIT, 0, layer)

    def for_microbatch(self, step: int, microbatch: int) -> jax.Array:
        return self._derive(_TRAINING, step, microbatch)

    def for_call(self, call: int) -> jax.Array:
        return self._derive(_INFERENCE, *divmod(call, 2**32))

    def _derive(self, *place: int) -> jax.Array:
        return _fold(np.array([*divmod(self.seed % 2**64, 2**32), *place], np.uint32))


@jax.jit
def _fold(words: Any) -> jax.Array:
    # A loop, since each copy of the hash adds to the time that compiling takes.
    return jax.lax.scan(lambda k, w: (jax.random.fold_in(k, w), None), jax.random.key(0), words)[0]


def for_layer(key: jax.Array, layer: int) -> jax.Array:
    return jax.random.fold_in(key, layer)
