"""The forward pass of Llama, Mistral, Qwen2, Qwen3 and Gemma 3. Activations are float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.serving.decoder.architecture import ACTIVATIONS, Architecture
from pipeactor.serving.decoder.linear import look_up, project
from pipeactor.serving.decoder.rope import rotate

Params = dict[str, Any]


def forward(
    model: Architecture,
    params: Params,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Callable[..., jax.Array],
) -> jax.Array:
    x = look_up(params["tables"][0], tokens)
    x = x * model.width**0.5 if model.is_gemma else x
    angles = {rope: rope.at(positions) for rope in dict.fromkeys(a.rope for a in model.layers)}
    for weights, (rope, window) in zip(params["blocks"], model.layers, strict=True):
        attend_here = functools.partial(attend, scale=model.scale, window=window)
        x = x + _attention(model, weights, x, angles[rope], attend_here)
        x = x + _mlp(model, weights, x)
    return project(params["tables"][-1], _norm(model, params["norm"], x))


def _attention(
    model: Architecture,
    params: Params,
    x: jax.Array,
    angles: tuple[jax.Array, jax.Array],
    attend: Callable[..., jax.Array],
) -> jax.Array:
    qkv = project(params["qkv"], _norm(model, params["before_attention"], x))
    by_head = qkv.reshape(len(x), -1, model.head_size)
    q, k, v = jnp.split(by_head, [model.heads, model.heads + model.kv_heads], axis=1)
    q = rotate(_norm(model, params.get("q_norm"), q), *angles)
    k = rotate(_norm(model, params.get("k_norm"), k), *angles)
    # The cache is as narrow as the weights. float16 could overflow.
    kept = jnp.float32 if params["before_attention"].dtype == jnp.float32 else jnp.bfloat16
    attended = attend(q, k.astype(kept), v.astype(kept)).reshape(len(x), -1)
    return _norm(model, params.get("after_attention"), project(params["out"], attended))


def _mlp(model: Architecture, params: Params, x: jax.Array) -> jax.Array:
    both = project(params["gate_up"], _norm(model, params["before_mlp"], x))
    gate, up = jnp.split(both, 2, axis=-1)
    y = project(params["down"], ACTIVATIONS[model.activation](gate) * up)
    return _norm(model, params.get("after_mlp"), y)


def _norm(model: Architecture, weight: jax.Array | None, x: jax.Array) -> jax.Array:
    """RMS norm, in the families that have one at this place."""
    if weight is None:
        return x
    gain = weight.astype(jnp.float32) + 1 if model.is_gemma else weight.astype(jnp.float32)
    return gain * (x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + model.epsilon))
