"""Generating tokens from llama_model.py. Each text is a `pipe.sequence()` with its own KV cache."""

import asyncio
import math
from collections.abc import AsyncGenerator, Collection, Sequence
from typing import Any

import numpy as np
from llama_checkpoint import Checkpoint
from llama_model import Sampling, Span, make_model

import pipeactor as pa

# Prompts go in padded pieces of these lengths and new tokens one by one. So there are only three
# shapes to compile and to batch, and others get their tokens between a long prompt's pieces.
PIECE, SHORT_PIECE = 32, 16
PAGE_SIZE = 64
GREEDY = Sampling.of(temperature=0)


def make_pipeline(
    model: Checkpoint, context: int, page_size: int = PAGE_SIZE, **options: Any
) -> pa.Pipeline:
    """A pipeline for texts of up to `context` tokens, prompt included."""
    if not 2 <= context <= model.max_length:
        raise ValueError(f"the context must be from 2 to {model.max_length} tokens, not {context}")
    if page_size < PIECE or page_size % PIECE:
        raise ValueError(f"the page size must be a positive multiple of {PIECE}, not {page_size}")
    whole = make_model(model, PIECE * math.ceil(context / PIECE), page_size)
    return pa.Pipeline(whole, example=span([0], 0, 1, GREEDY), **options)


def span(tokens: Sequence[int], start: int, size: int, sampling: Sampling) -> Span:
    padded = np.zeros(size, np.int32)
    padded[: len(tokens)] = tokens
    return Span(padded, np.array(start, np.int32), np.array(len(tokens), np.int32), sampling)


async def warm_up(pipe: pa.Pipeline) -> None:
    """Compile for each shape, so that no request waits for that."""
    async with pipe.sequence() as sequence:
        await asyncio.gather(*(sequence(span([0], 0, n, GREEDY)) for n in (PIECE, SHORT_PIECE, 1)))


async def generate(
    pipe: pa.Pipeline,
    prompt: Sequence[int],
    count: int,
    sampling: Sampling = GREEDY,
    end_tokens: Collection[int] = (),
) -> AsyncGenerator[int, None]:
    """Up to `count` tokens after the prompt. An end token is the last. Closing frees the cache.

    The prompt must have a token, and it must fit the pipeline's context together with `count`.
    """
    if not count:
        return
    # A piece on every stage reads a prompt soonest. More would only take other calls' places.
    places = asyncio.Semaphore(len({worker.stage for worker in pipe.workers}))

    async def read(start: int) -> int:
        piece = prompt[start : start + PIECE]
        size = SHORT_PIECE if len(piece) <= SHORT_PIECE else PIECE
        async with places:
            return int(await sequence(span(piece, start, size, sampling)))

    async with pipe.sequence() as sequence:
        *_, token = await asyncio.gather(*map(read, range(0, len(prompt), PIECE)))
        yield token
        for position in range(len(prompt), len(prompt) + count - 1):
            if token in end_tokens:
                break
            token = int(await sequence(span([token], position, 1, sampling)))
            yield token
