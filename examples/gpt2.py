"""Generate text with GPT-2 across several processes, for several prompts at once.

    python examples/gpt2.py "The lighthouse keeper" "A good pipeline" --stages 2

Each prompt is a `pipe.sequence()` with a KV cache of its own. While one is in the last stage,
another is in the first, which keeps every stage busy.
"""

import argparse
import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from gpt2_model import DEFAULT_MODEL, Checkpoint, Span, decoding_layers

import pipeactor as pa

# Prompts go in padded pieces of this length and new tokens one by one, so whatever the
# prompts are, each stage compiles two programs.
PIECE = 16
PROMPTS = ["The lighthouse keeper", "The best way to learn a language is", "In the year 2100,"]


def make_pipeline(model: Checkpoint, length: int, **options: Any) -> pa.Pipeline:
    """A pipeline for sequences of up to `length` tokens."""
    if length > model.max_length:
        raise ValueError(
            f"the longest prompt and its new tokens make {length} tokens, but the model takes "
            f"at most {model.max_length}: shorten the prompt or lower --tokens"
        )
    layers = decoding_layers(model, capacity=PIECE * math.ceil(length / PIECE))
    # The head costs as much as several blocks. An example lets the cut allow for that.
    return pa.Pipeline(layers, example=span([0], start=0, size=1), **options)


def span(tokens: list[int], start: int, size: int) -> Span:
    padded = np.zeros((1, size), np.int32)
    padded[0, : len(tokens)] = tokens
    return Span(padded, start, len(tokens))


async def read_prompt(
    sequence: Callable[[Span], Awaitable[np.ndarray]], prompt: list[int]
) -> np.ndarray:
    """Fill the cache, and return the logits of the token after the prompt."""
    for start in range(0, len(prompt), PIECE):
        logits = await sequence(span(prompt[start : start + PIECE], start, PIECE))
    return logits


async def generate(
    pipe: pa.Pipeline, prompt: list[int], count: int, end_token: int | None = None
) -> list[int]:
    """The `count` likeliest next tokens, chosen one at a time, or those before `end_token`."""
    tokens: list[int] = []
    async with pipe.sequence() as sequence:
        logits = await read_prompt(sequence, prompt)
        while (token := int(logits.argmax())) != end_token:
            tokens.append(token)
            if len(tokens) == count:
                break
            logits = await sequence(span([token], len(prompt) + len(tokens) - 1, 1))
    return tokens


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=24, help="new tokens for each prompt")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        model = Checkpoint.find(args.model)
        tokenizer = model.tokenizer
        prompts = [tokenizer.encode(prompt).ids for prompt in args.prompts]
        if not all(prompts):
            raise ValueError("a prompt is empty")
        pipe = make_pipeline(model, max(map(len, prompts)) + args.tokens, stages=args.stages)
    except ValueError as error:
        parser.error(str(error))

    async with pipe:
        results = await asyncio.gather(
            *(generate(pipe, prompt, args.tokens, model.end_token) for prompt in prompts)
        )
    for prompt, tokens in zip(prompts, results, strict=True):
        print(repr(tokenizer.decode(prompt + tokens)))


if __name__ == "__main__":
    asyncio.run(main())
