"""The model under test: tied weights, dropout, layer state, AdamW, and layers that can fail."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pipeactor as pa

INJECTED = "an injected fault"
BLOCKS = 3
_VOCABULARY, _WIDTH, _ROWS = 32, 16, 8
_TOKENS = 1100  # so that activations are pulled from a transfer server, not sent inline


def tripwire(folder: Path, block: int) -> Path:
    """The next time that the block runs, it deletes this file and raises."""
    return folder / f"raise-in-{block}"


def _trip(wire: Path, _: Any) -> None:
    try:
        wire.unlink()
    except FileNotFoundError:
        return
    raise RuntimeError(INJECTED)


def _block(wire: Path, params: Any, x: Any, *, state: Any, key: Any, train: bool) -> Any:
    # One with a result would keep the batch from being split.
    jax.debug.callback(functools.partial(_trip, wire), x[:, 0, 0])
    y = jnp.tanh((x - state) @ params)
    if train:
        y *= jax.random.bernoulli(key, 0.9, (_WIDTH,))
    return x + y, 0.9 * state + 0.1 * x.mean((0, 1))


def _loss(logits: Any, targets: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def trainer(folder: Path, stages: int, **options: Any) -> pa.Trainer:
    rng = np.random.default_rng(0)
    table = pa.Shared("table", 0.2 * rng.standard_normal((_VOCABULARY, _WIDTH), np.float32))
    blocks = [
        pa.Layer(
            functools.partial(_block, tripwire(folder, index)),
            0.2 * rng.standard_normal((_WIDTH, _WIDTH), np.float32),
            state=np.zeros(_WIDTH, np.float32),
        )
        for index in range(BLOCKS)
    ]
    layers = [
        pa.Layer(lambda table, ids: table[ids], table),
        *blocks,
        pa.Layer(lambda table, x: x[:, :8] @ table.T, table),
    ]
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    return pa.Trainer(layers, _loss, optimizer, stages=stages, microbatches=2, **options)


def batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.random.default_rng(step).integers(_VOCABULARY, size=(_ROWS, _TOKENS), dtype=np.int32)
    return ids, (ids[:, :8] + 1) % _VOCABULARY
