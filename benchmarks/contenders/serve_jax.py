"""A Llama batched by hand in one JAX process, with the example's weights and kernels.

Each prompt is read alone, padded only to a multiple of 16, and attends only to itself. The caches
live stacked and are donated. All prompts end at one column, so a step writes one slice in place,
and one loop over the pages in use serves all rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llama_checkpoint import Checkpoint
from llama_generation import PAGE_SIZE, SHORT_PIECE
from llama_model import (
    attend,
    empty_cache,
    linear,
    load_params,
    remember,
    rms_norm,
    rotary_table,
    rotate,
)

from benchmarks import serving
from benchmarks.measure import Result, Settings, main
from benchmarks.serving import Reply

PROMPT_END = max(serving.PROMPT_LENGTHS)


def forward(
    model: Checkpoint,
    params: Any,
    tokens: jax.Array,
    positions: jax.Array,
    attention: Callable[[int, Any, Any, Any], tuple[jax.Array, jax.Array]],
) -> tuple[jax.Array, list[jax.Array]]:
    """Each row's likeliest next token, and what each block's `attention` gave as its cache."""
    (rows, count), size = tokens.shape, model.head_size
    table = jnp.asarray(rotary_table(size, model.rope_theta, model.max_length))
    cos, sin = table[:, positions[:, None]]
    norm = partial(rms_norm, model)

    x, caches = params["embedding"][tokens.ravel()], []
    for index, w in enumerate(params["blocks"]):
        qkv = linear(w["qkv"], norm(w["attention_norm"], x)).reshape(rows, count, -1, size)
        q, k, v = jnp.split(qkv.swapaxes(1, 2), [model.heads, model.heads + model.kv_heads], 1)
        attended, cache = attention(index, rotate(q, cos, sin), rotate(k, cos, sin), v)
        caches.append(cache)
        x += linear(w["out"], attended.swapaxes(1, 2).reshape(len(x), -1))
        gate, up = jnp.split(linear(w["gate_up"], norm(w["mlp_norm"], x)), 2, -1)
        x += linear(w["down"], jax.nn.silu(gate) * up)
    last = norm(params["norm"], x.reshape(rows, count, -1)[:, -1])
    return linear(params["head"], last).argmax(-1), caches


def prefill(model: Checkpoint, params: Any, tokens: jax.Array, padding: jax.Array) -> Any:
    """One prompt, padded on the left."""

    def attention(_: int, q: Any, k: Any, v: Any) -> tuple[jax.Array, jax.Array]:
        page = jnp.concatenate([k, v])
        return attend(q[0], page[None], jnp.int32(0), padding)[None], page

    return forward(model, params, tokens[None], jnp.arange(len(tokens))[None] - padding, attention)


@partial(jax.jit, donate_argnums=0)
def insert(caches: Any, prompts: Any, row: jax.Array) -> Any:
    def write(cache: jax.Array, new: jax.Array) -> jax.Array:
        margins = PROMPT_END - new.shape[2], -PROMPT_END % PAGE_SIZE
        placed = jnp.pad(new, [(0, 0), (0, 0), margins, (0, 0)])
        pages = jnp.moveaxis(placed.reshape(*new.shape[:2], -1, *cache.shape[-2:]), 2, 0)
        return jax.lax.dynamic_update_slice(cache, pages[None], (row, 0, 0, 0, 0, 0))

    return list(map(write, caches, prompts))


def decode(
    model: Checkpoint, params: Any, caches: Any, tokens: jax.Array, starts: jax.Array, column: Any
) -> Any:
    def attention(index: int, q: Any, k: Any, v: Any) -> tuple[jax.Array, jax.Array]:
        cache = jax.vmap(remember, (0, 0, 0, None))(caches[index], k, v, column)
        return jax.vmap(attend, (0, 0, None, 0))(q, cache, column, starts), cache

    return forward(model, params, tokens[:, None], column - starts[:, None], attention)


def run(settings: Settings) -> Result:
    model = Checkpoint.find(settings.model)
    params, tokenizer = load_params(model), model.load_tokenizer()
    read_prompt = jax.jit(partial(prefill, model))
    step = jax.jit(partial(decode, model), donate_argnums=1)

    def serve(caches: Any, prompts: list[list[int]], count: int) -> tuple[Any, list[Reply]]:
        replies = [Reply() for _ in prompts]
        for row, prompt in enumerate(prompts):
            padding = -len(prompt) % SHORT_PIECE
            token, new = read_prompt(params, np.int32([0] * padding + prompt), padding)
            caches = insert(caches, new, row)
            replies[row].add(token.item())
        tokens = jnp.array([reply.tokens[0] for reply in replies])
        starts = jnp.array([PROMPT_END - len(prompt) for prompt in prompts])
        for column in range(PROMPT_END, PROMPT_END + count - 1):
            tokens, caches = step(params, caches, tokens, starts, column)
            for reply, token in zip(replies, tokens.tolist(), strict=True):
                reply.add(token)
        return caches, replies

    runs: serving.Runs = {}
    for clients in settings.clients:
        empty = empty_cache(model, serving.context(settings), PAGE_SIZE)
        caches = [jnp.stack([empty] * clients) for _ in range(model.depth)]
        waves, runs[clients] = serving.waves(tokenizer, clients), []
        for prompts in waves:
            caches, _ = serve(caches, prompts, 3)  # to compile
        for _ in serving.turns(settings):
            runs[clients].append([])
            for prompts in waves:
                caches, replies = serve(caches, prompts, settings.count)
                runs[clients][-1] += replies
    return serving.result(runs)


if __name__ == "__main__":
    main(run)
