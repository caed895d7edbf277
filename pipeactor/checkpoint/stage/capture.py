"""Arrays on their way from a rank's devices into a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.core import trees

Piece = Callable[[Path], dict[str, Any]]
"""Writes a layer or a leaf into a revision's folder, and gives its parts of the manifest."""


def detached(array: Any, *, in_place: bool = False) -> Any:
    """What `Placement.on_host` gave, in memory that no later step donates or changes.

    It is copied at most once. `in_place` says that its owner may overwrite a NumPy array.
    """
    if trees.is_key(array) or getattr(array, "weak_type", False):  # NumPy would lose their types
        return jnp.copy(array)
    data = np.asarray(array)  # from an accelerator a copy, and on the CPU a view
    overwritten = in_place and not isinstance(array, jax.Array)
    return data if data.flags.owndata and not overwritten else data.copy()
