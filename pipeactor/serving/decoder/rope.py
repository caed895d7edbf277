"""Rotary position embeddings, with the scalings that stretch them over longer texts."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Settings = Mapping[str, Any]


class Rope(NamedTuple):
    """The angle by which each pair of a head's entries turns per position, and their gain."""

    rates: tuple[float, ...]
    gain: float

    @classmethod
    def of(cls, settings: Settings, head_size: int, max_length: int) -> Rope:
        """`settings` are the `rope_parameters` of `transformers`."""
        if (kind := settings["rope_type"]) not in _SCALINGS:
            raise ValueError(f"rope_type is {kind!r}, which is not one of {', '.join(_SCALINGS)}")
        if (share := settings.get("partial_rotary_factor", 1)) != 1:
            raise ValueError(f"partial_rotary_factor is {share}, and only 1 is supported")
        for name in sorted(settings.keys() - {"rope_type", "type"}):
            value = settings[name]
            if not (value is None or (isinstance(value, int | float) and math.isfinite(value))):
                raise ValueError(f"the rotary embedding's {name} is {value!r}, and not a number")
        rates = float(settings["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
        scaled, gain = _SCALINGS[kind](rates, settings, max_length)
        return cls(tuple(scaled.tolist()), gain)

    def at(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        angles = positions[:, None, None] * np.array(self.rates, np.float32)
        # Or XLA would compute them again for every head of every layer.
        return jax.lax.optimization_barrier(
            (jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain)
        )


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _blended(rates: np.ndarray, factor: float, slowed: np.ndarray) -> np.ndarray:
    """Each rate, between itself and itself over `factor`."""
    return rates * (1 + np.clip(slowed, 0, 1) * (1 / factor - 1))


def _llama3(rates: np.ndarray, settings: Settings, _: int) -> tuple[np.ndarray, float]:
    turns = settings["original_max_position_embeddings"] * rates / math.tau
    few, many = settings["low_freq_factor"], settings["high_freq_factor"]
    slowed = (many - turns) / (many - few) if many != few else 1.0 * (turns < few)
    return _blended(rates, settings["factor"], slowed), 1.0


def _yarn(rates: np.ndarray, settings: Settings, max_length: int) -> tuple[np.ndarray, float]:
    trained = settings["original_max_position_embeddings"]
    factor = settings["factor"] or max_length / trained
    turns = np.array([settings.get("beta_fast") or 32, settings.get("beta_slow") or 1])
    # The pairs that turn so often over the trained length.
    first, last = len(rates) * np.log(trained / math.tau / turns) / np.log(settings["rope_theta"])
    if settings.get("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(rates) - 1)
    slowed = (np.arange(len(rates)) - first) / (last - first or 1e-3)
    weights = settings.get("mscale", 0), settings.get("mscale_all_dim", 0)
    above, below = (
        1 + math.log(max(factor, 1)) * w / 10 for w in (weights if all(weights) else (1, 0))
    )
    gain = settings.get("attention_factor")
    return _blended(rates, factor, slowed), above / below if gain is None else gain


_SCALINGS: dict[str, Callable[[np.ndarray, Settings, int], tuple[np.ndarray, float]]] = {
    "default": lambda rates, *_: (rates, 1.0),
    "linear": lambda rates, settings, _: (rates / settings["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
