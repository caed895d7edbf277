"""What the scoreboard needs of an architecture, and the random batches that they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import pipeactor as pa

ROWS, TOKENS, VOCABULARY, CLASSES = 6, 16, 96, 5
"""No other axis of these models has the length of the batch, as is usual in real ones."""


class Subject(NamedTuple):
    """A model that returns its own loss, as pipeactor is given it and as plain JAX trains it.

    Attributes:
        reference: `(params, state, batch) -> (loss, new state)`.
        params: Those that are trained, with None in the place of others.
    """

    model: pa.Model
    batch: Any
    reference: Callable[[Any, Any, Any], tuple[Any, Any]]
    params: Any
    state: Any = None


class Architecture(NamedTuple):
    """A row of the scoreboard.

    Attributes:
        build: It imports the library, so that listing the rows needs none.
        step: The best way in which an exact step can run.
    """

    name: str
    kind: str
    build: Callable[[], Subject]
    step: str = "one pass"


def tokens(seed: int = 0, length: int = TOKENS) -> tuple[np.ndarray, np.ndarray]:
    """Token ids, and a mask with another length in each row, so a mean of means would be wrong."""
    ids = np.random.default_rng(seed).integers(3, VOCABULARY, (ROWS, length), np.int32)
    mask = np.arange(length) < np.linspace(length, 4, ROWS)[:, None]
    return ids, mask.astype(np.int32)


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(2).standard_normal((ROWS, *shape), np.float32)


def classes() -> np.ndarray:
    return np.arange(ROWS, dtype=np.int32) % CLASSES
