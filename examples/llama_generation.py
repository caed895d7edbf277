"""Generating tokens from llama_model.py. Each text is a `pipe.sequence()` with its own KV cache."""

import math
from collections.abc import AsyncGenerator, Collection, Sequence
from typing import Any

import numpy as np
from llama_checkpoint import Checkpoint
from llama_model import Sampling, Span, make_model

import pipeactor as pa

# Prompts go in padded pieces of this length and new tokens one by one. So there are only two
# shapes to compile and to batch, and others get their tokens between a long prompt's pieces.
PIECE = 32
GREEDY = Sampling.of(temperature=0)


def make_pipeline(model: Checkpoint, context: int, **options: Any) -> pa.Pipeline:
    """A pipeline for texts of up to `context` tokens, prompt included."""
    if not 2 <= context <= model.max_length:
        raise ValueError(f"the context must be from 2 to {model.max_length} tokens, not {context}")
    whole = make_model(model, capacity=PIECE * math.ceil(context / PIECE))
    return pa.Pipeline(whole, example=span([0], 0, 1, GREEDY), **options)


def span(tokens: Sequence[int], start: int, size: int, sampling: Sampling) -> Span:
    padded = np.zeros(size, np.int32)
    padded[: len(tokens)] = tokens
    return Span(padded, np.array(start, np.int32), np.array(len(tokens), np.int32), sampling)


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
    async with pipe.sequence() as sequence:
        for start in range(0, len(prompt), PIECE):
            token = int(await sequence(span(prompt[start : start + PIECE], start, PIECE, sampling)))
        yield token
        for position in range(len(prompt), len(prompt) + count - 1):
            if token in end_tokens:
                break
            token = int(await sequence(span([token], position, 1, sampling)))
            yield token
