"""A `LanguageModel` as a `Model` whose state is a paged KV cache, and the inputs that it takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import get_opaque_trace_state

from pipeactor.core import checks, trees
from pipeactor.frontend.model import Model
from pipeactor.serving.engine import attention, scheduler
from pipeactor.serving.engine.attention import Places
from pipeactor.serving.engine.scheduler import TokenBatch
from pipeactor.serving.language_model import LanguageModel

Input = dict[str, Any]


class PagedModel:
    """Its cache has one page until `allocation` is sent, since a stage keeps its initial state too.

    Attributes:
        page_bytes: The size of one page, over all layers.
    """

    def __init__(self, model: LanguageModel, page_size: int) -> None:
        self.page_size = page_size
        params = jax.eval_shape(model.init, _key()) if model.init else model.params
        self.weight_bytes = sum(map(trees.nbytes, jax.tree.leaves(params)))
        pages, self.vocabulary = _examine(model.fn, params, page_size)
        self.page_bytes = sum(map(trees.nbytes, pages))
        state = [np.zeros((1, *page.shape), page.dtype) for page in pages]
        fn = functools.partial(_run, model.fn)
        self.model = Model(fn, model.params, init=model.init, state=state)

    def allocation(self, pages: int) -> Input:
        return {"pages": np.empty((pages, 0), np.int32)}

    def padding(self, size: int, is_prefill: bool, context: int) -> Input:
        """A step without any token."""
        shape = 1 if is_prefill else size, attention.table_width(context, self.page_size)
        return {
            "tokens": np.zeros(size, np.int32),
            "positions": np.full(size, -1, np.int32),
            "tables": np.zeros(shape, np.int32),
            "is_prefill": is_prefill,
        }

    def every_shape(self, context: int) -> Iterator[Input]:
        yield from (self.padding(size, False, context) for size in scheduler.DECODE_SIZES)
        yield from (self.padding(size, True, context) for size in scheduler.PREFILL_SIZES)

    def input_of(self, step: TokenBatch, context: int) -> Input:
        size = scheduler.padded_size(len(step.tokens), step.is_prefill)
        x = self.padding(size, step.is_prefill, context)
        for row, (sequence, position) in enumerate(step.tokens):
            x["tokens"][row], x["positions"][row] = sequence.tokens[position], position
            if row < len(x["tables"]):
                x["tables"][row, : len(sequence.pages)] = sequence.pages
        return x


def _key() -> Any:
    return jax.eval_shape(jax.random.key, 0)


def _run(fn: Callable[..., Any], params: Any, x: Input, *, state: list[Any]) -> Any:
    if "pages" in x:
        return None, [_grown(cache, len(x["pages"])) for cache in state]
    places = Places(x["positions"], x["tables"])
    caches: list[jax.Array] = []

    def attend(q: Any, k: Any, v: Any, *, scale: Any = None, window: int | None = None) -> Any:
        caches.append(attention.write(state[len(caches)], places, k, v.astype(k.dtype)))
        scaled = q.astype(jnp.float32) * (q.shape[-1] ** -0.5 if scale is None else scale)
        return attention.read(caches[-1], places, scaled, k.dtype, window).astype(q.dtype)

    logits = fn(params, x["tokens"], jnp.maximum(places.positions, 0), attend)
    return None if x["is_prefill"] else logits.astype(jnp.float32), caches


def _grown(cache: jax.Array, pages: int) -> jax.Array:
    """A cache that is not initialized, so that a page takes no memory on a CPU until it is used."""
    shape = pages, *cache.shape[1:]
    # `lax.empty` writes zeros there.
    unwritten = buffer_callback(_write_nothing, jax.ShapeDtypeStruct(shape, cache.dtype))
    return jax.lax.platform_dependent(
        cache, cpu=unwritten, default=lambda _: jnp.zeros(shape, cache.dtype)
    )


def _write_nothing(*_: Any) -> None:
    pass


def _examine(fn: Callable[..., Any], params: Any, page_size: int) -> tuple[list[Any], int]:
    """The type of each layer's page, and the size of the vocabulary."""
    pages, tokens = [], jax.ShapeDtypeStruct((count := 3,), np.int32)
    leaves, structure = jax.tree.flatten(params)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    def run(arrays: dict[int, Any], tokens: Any, positions: Any) -> Any:
        outermost = get_opaque_trace_state()

        def attend(q: Any, k: Any, v: Any, *, scale: Any = None, window: Any = None) -> Any:
            if get_opaque_trace_state() != outermost:
                raise ValueError("attend cannot be called inside scan, jit, vmap or checkpoint")
            if window is not None:
                checks.integer("window", window)
            fits = q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[::2] == k.shape[::2]
            if not fits or len(q) != count or q.shape[1] % k.shape[1]:
                raise ValueError(
                    "attend takes arrays of (tokens, heads, head size), with heads of q that are "
                    f"a multiple of k's and v's, but for {count} tokens it got {q.shape}, "
                    f"{k.shape} and {v.shape}"
                )
            pages.append(attention.page_type(k, page_size))
            return q

        whole = jax.tree.unflatten(
            structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return fn(whole, tokens, positions, attend)

    logits = jax.eval_shape(run, arrays, tokens, tokens)
    if getattr(logits, "ndim", None) != 2 or len(logits) != count:
        raise ValueError(f"fn must give logits of ({count} tokens, vocabulary), not {logits}")
    if not pages:
        raise ValueError("fn never calls attend, so no token would see those before it")
    return pages, logits.shape[1]
