"""A Llama-family model in plain JAX, written for one sequence. pipeactor cuts and batches it."""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from llama_checkpoint import Checkpoint

import pipeactor as pa

Params = dict[str, Any]
Cache = jax.Array
"""One block's keys and values: (pages, 2, key-value heads, tokens in a page, head size)."""


class Sampling(NamedTuple):
    """How a token is chosen. These are arrays, so that all settings share one program."""

    temperature: Any
    top_p: Any
    seed: Any

    @classmethod
    def of(cls, temperature: float = 0.0, top_p: float = 1.0, seed: int = 0) -> "Sampling":
        words = np.array(divmod(seed % 2**64, 2**32), np.uint32)
        return cls(np.array(temperature, np.float32), np.array(top_p, np.float32), words)


class Span(NamedTuple):
    """A stretch of one sequence: `length` real tokens from position `start`, then padding."""

    tokens: Any
    start: Any
    length: Any
    sampling: Sampling


def empty_cache(model: Checkpoint, capacity: int, page_size: int) -> Cache:
    pages = math.ceil(capacity / page_size)
    return jnp.zeros((pages, 2, model.kv_heads, page_size, model.head_size), "f4")


def make_model(model: Checkpoint, capacity: int, page_size: int | None = None) -> pa.Model:
    """From a Span to the token after it, with room for `capacity` tokens in the KV cache.

    A Span must lie within one page of the cache. By default the whole cache is one page.
    """
    size = min(page_size or capacity, capacity)

    def empty_caches() -> list[Cache]:
        return [empty_cache(model, capacity, size) for _ in range(model.depth)]

    def next_token(params: Params, span: Span, *, state: list[Cache]) -> tuple[Any, list[Cache]]:
        x, caches = params["embedding"][span.tokens], []
        for weights, old in zip(params["blocks"], state, strict=True):
            x, new = block(model, weights, x, old, span.start)
            caches.append(new)
        logits = params["head"] @ rms_norm(model, params["norm"], x[span.length - 1])
        return sample(logits, span.sampling, span.start + span.length), caches

    return pa.Model(next_token, init=partial(load_params, model), state=empty_caches)


def load_params(model: Checkpoint, _key: Any = None) -> Params:
    """In float32. As an `init` it is traced, so a stage reads only its own tensors."""

    def load(*parts: str) -> jax.Array:
        """Tensors joined into one."""
        return jnp.concatenate([model.weights[f"{part}.weight"] for part in parts], dtype="f4")

    def load_block(name: str) -> Params:
        return {
            "attention_norm": load(f"{name}.input_layernorm"),
            "qkv": load(*(f"{name}.self_attn.{part}_proj" for part in "qkv")),
            "out": load(f"{name}.self_attn.o_proj"),
            "mlp_norm": load(f"{name}.post_attention_layernorm"),
            "gate_up": load(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"),
            "down": load(f"{name}.mlp.down_proj"),
        }

    return {
        "embedding": load("model.embed_tokens"),
        "blocks": [load_block(f"model.layers.{index}") for index in range(model.depth)],
        "norm": load("model.norm"),
        "head": load("model.embed_tokens" if model.tied else "lm_head"),
    }


def linear(weight: jax.Array, x: jax.Array) -> jax.Array:
    """`x @ weight.T`. On a CPU, few rows go faster if the weight stays the first operand."""
    return jax.lax.optimization_barrier(jnp.einsum("oi,ti->ot", weight, x)).T


def rms_norm(model: Checkpoint, weight: jax.Array, x: jax.Array) -> jax.Array:
    return weight * (x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + model.epsilon))


@cache
def rotary_table(head_size: int, theta: float, capacity: int) -> np.ndarray:
    """Each position's cosines and sines. XLA would compute them anew for every head."""
    rates = theta ** -np.linspace(0, 1, head_size // 2, endpoint=False)
    angles = np.outer(np.arange(capacity, dtype=np.float32), rates.astype(np.float32))
    return np.stack([np.cos(angles), np.sin(angles)])


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotary position embedding of (heads, tokens, head size)."""
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def remember(past: Cache, keys: jax.Array, values: jax.Array, start: jax.Array) -> Cache:
    size, zero = np.int32(past.shape[3]), np.int32(0)
    corner = jax.lax.div(start, size), zero, zero, jax.lax.rem(start, size), zero
    new = jnp.stack([keys, values])[None]
    return jax.lax.dynamic_update_slice(past, new, corner, allow_negative_indices=False)


def attend(queries: jax.Array, past: Cache, start: jax.Array, first: Any = 0) -> jax.Array:
    """Causal attention of (heads, tokens, head size) over the cache. Padding ends at `first`.

    It reads only the pages in use, with a running softmax, so empty room costs no time.
    """
    pages, _, kv_heads, page_size, size = past.shape
    # Several heads of queries share each head of keys and values.
    grouped = queries.reshape(kv_heads, -1, size) * size**-0.5
    positions = start + np.arange(grouped.shape[1])[:, None] % queries.shape[1]

    def add_page(page: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, attended = carry
        keys, values = (past.at[page, i].get(wrap_negative_indices=False) for i in (0, 1))
        columns = page * page_size + jnp.arange(page_size)
        scores = jnp.where((first <= columns) & (columns <= positions), grouped @ keys.mT, -1e30)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        shares, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = decay * total + shares.sum(-1, keepdims=True)
        return new_peak, total, decay * attended + shares @ values

    zeros = jnp.zeros_like(grouped[..., :1])
    nothing = zeros - jnp.inf, zeros, jnp.zeros_like(grouped)
    used = jax.lax.div(start, np.int32(page_size)) + 1 if pages > 1 else 1  # one needs no loop
    _, total, attended = jax.lax.fori_loop(0, used, add_page, nothing)
    return (attended / total).reshape(queries.shape)


def block(
    model: Checkpoint, params: Params, x: jax.Array, past: Cache, start: jax.Array
) -> tuple[jax.Array, Cache]:
    """`x` is (tokens, width). `past` holds the keys and values from before `start`."""
    count, size = len(x), model.head_size
    qkv = linear(params["qkv"], rms_norm(model, params["attention_norm"], x))
    qkv = qkv.reshape(count, -1, size).swapaxes(0, 1)
    rotary = rotary_table(size, model.rope_theta, len(past) * past.shape[3])
    cos, sin = jax.lax.dynamic_slice_in_dim(rotary, start, count, axis=1)
    queries, keys = jnp.split(rotate(qkv[: -model.kv_heads], cos, sin), [model.heads])
    past = remember(past, keys, qkv[-model.kv_heads :], start)
    x += linear(params["out"], attend(queries, past, start).swapaxes(0, 1).reshape(count, -1))

    gate, up = jnp.split(linear(params["gate_up"], rms_norm(model, params["mlp_norm"], x)), 2, -1)
    return x + linear(params["down"], jax.nn.silu(gate) * up), past


def sample(logits: jax.Array, sampling: Sampling, position: jax.Array) -> jax.Array:
    """One token from the nucleus: the likeliest tokens that together have the mass `top_p`.

    Sorting the vocabulary would take longer than several blocks. So it draws a token, and if that
    is outside the nucleus, draws again among the likelier ones. At temperature 0 it draws nothing.
    """

    def draw(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        _, _, key, floor = carry
        key, subkey = jax.random.split(key)
        scaled = (logits - logits.max()) / jnp.maximum(sampling.temperature, 1e-6)
        token = jax.random.categorical(subkey, jnp.where(logits > floor, scaled, -jnp.inf))
        likelier = jnp.sum(jax.nn.softmax(scaled), where=logits > logits[token])
        outside = (likelier > 0) & (likelier >= sampling.top_p)
        return token, outside, key, logits[token]

    def draw_until_inside() -> jax.Array:
        key = jax.random.wrap_key_data(sampling.seed, impl="threefry2x32")
        first = 0, True, jax.random.fold_in(key, position), jnp.float32(-jnp.inf)
        return jax.lax.while_loop(lambda carry: carry[1], draw, first)[0]

    # XLA hoists work out of a loop, so one that runs no times would still cost some.
    return jax.lax.cond(sampling.temperature > 0, draw_until_inside, logits.argmax)
