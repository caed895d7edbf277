"""A Llama batched by hand in one JAX process, with the example's weights and kernels.

Each prompt is read alone, padded only to a multiple of 32, and attends only to itself. The caches
live stacked and are donated. All prompts end at one column, so a step writes one slice in place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llama_checkpoint import Checkpoint
from llama_model import linear, load_params, rotary_table, rotate

from benchmarks import serving
from benchmarks.measure import Result, Settings, main
from benchmarks.serving import Reply

BUCKET = 32
PROMPT_END = max(serving.PROMPT_LENGTHS)


def forward(
    model: Checkpoint,
    params: Any,
    tokens: jax.Array,
    positions: jax.Array,
    visible: jax.Array,
    remember: Callable[[int, Any], Any],
) -> tuple[jax.Array, list[Any]]:
    """Each row's likeliest next token. `remember` gives all of a block's keys and values."""
    (rows, count), size = tokens.shape, model.head_size
    table = jnp.asarray(rotary_table(size, model.rope_theta, model.max_length))
    cos, sin = table[:, positions[:, None]]

    def norm(x: jax.Array, weight: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + model.epsilon) * weight

    x, caches = params["embedding"][tokens.ravel()], []
    for index, w in enumerate(params["blocks"]):
        qkv = linear(w["qkv"], norm(x, w["attention_norm"])).reshape(rows, count, -1, size)
        q, k, v = jnp.split(qkv.swapaxes(1, 2), [model.heads, model.heads + model.kv_heads], 1)
        caches.append(remember(index, (rotate(k, cos, sin).mT, v)))
        k, v = caches[-1]
        scores = rotate(q, cos, sin).reshape(rows, model.kv_heads, -1, size) @ k
        masked = jnp.where(visible, scores.reshape(*q.shape[:3], -1) * size**-0.5, -1e30)
        attended = (jax.nn.softmax(masked).reshape(scores.shape) @ v).reshape(q.shape)
        x += linear(w["out"], attended.swapaxes(1, 2).reshape(len(x), -1))
        gate, up = jnp.split(linear(w["gate_up"], norm(x, w["mlp_norm"])), 2, -1)
        x += linear(w["down"], jax.nn.silu(gate) * up)
    last = norm(x.reshape(rows, count, -1)[:, -1], params["norm"])
    return linear(params["head"], last).argmax(-1), caches


def prefill(model: Checkpoint, params: Any, tokens: jax.Array, padding: jax.Array) -> Any:
    """One prompt, padded on the left."""
    columns = jnp.arange(len(tokens))
    visible = (columns >= padding) & (columns <= columns[:, None])
    return forward(model, params, tokens[None], columns[None] - padding, visible, lambda _, kv: kv)


def write(cache: Any, new: Any, row: Any, column: Any) -> Any:
    """As in the example, a block's keys are stored transposed."""
    starts = (row, 0, 0, column), (row, 0, column, 0)
    return tuple(map(jax.lax.dynamic_update_slice, cache, new, starts))


@partial(jax.jit, donate_argnums=0)
def insert(caches: Any, new: Any, row: jax.Array) -> Any:
    column = PROMPT_END - new[0][1].shape[2]
    return [write(cache, part, row, column) for cache, part in zip(caches, new, strict=True)]


def decode(
    model: Checkpoint, params: Any, caches: Any, tokens: jax.Array, starts: jax.Array, column: Any
) -> Any:
    def remember(index: int, new: Any) -> Any:
        return write(caches[index], new, 0, column)

    columns, starts = jnp.arange(caches[0][1].shape[2]), starts[:, None]
    visible = ((columns >= starts) & (columns <= column))[:, None, None]
    return forward(model, params, tokens[:, None], column - starts, visible, remember)


def run(settings: Settings) -> Result:
    model = Checkpoint.find(settings.model)
    params, tokenizer = load_params(model), model.load_tokenizer()
    read_prompt = jax.jit(partial(prefill, model))
    step = jax.jit(partial(decode, model), donate_argnums=1)

    def serve(caches: Any, prompts: list[list[int]], count: int) -> tuple[Any, list[Reply]]:
        replies = [Reply() for _ in prompts]
        for row, prompt in enumerate(prompts):
            padding = -len(prompt) % BUCKET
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
        shape = (clients, model.kv_heads, serving.context(settings), model.head_size)
        caches = [(jnp.zeros(shape).mT, jnp.zeros(shape)) for _ in range(model.depth)]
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
