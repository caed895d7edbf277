"""What the server does for a request: check its prompts, and write all its choices at once."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from chat_text import TextStream, load_chat_template
from llama_checkpoint import Checkpoint
from llama_generation import generate, make_pipeline
from llama_model import Sampling
from openai_requests import ApiError, Message, Options

import pipeactor as pa


class Delta(NamedTuple):
    """More of one choice: its text, how many tokens that took, and at the end why it ended."""

    choice: int
    text: str
    tokens: int
    finish_reason: str | None = None


class Engine:
    """A model with its tokenizer and its pipeline, which the owner starts and closes."""

    def __init__(self, model: Checkpoint, context: int, **options: Any) -> None:
        self.model, self.context = model, context
        self._tokenizer = model.load_tokenizer()
        self._template = load_chat_template(model.folder)
        self.pipe = make_pipeline(model, context, **options)

    def encode(self, prompt: str | list[int]) -> list[int]:
        return self._tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt

    def encode_chat(self, messages: list[Message]) -> list[int]:
        if self._template is None:
            raise ApiError("this model has no chat template; use /v1/completions", "messages")
        try:
            text = self._template(messages=[message.for_template() for message in messages])
        except Exception as error:  # a template may raise anything
            raise ApiError(f"the chat template refused messages: {error}", "messages") from error
        return self._tokenizer.encode(text, add_special_tokens=False).ids  # the template has them

    def check(self, prompt: list[int], max_tokens: int | None, field: str) -> int:
        """Refuse a prompt that cannot be run, and return how many tokens may follow it."""
        if not prompt:
            raise ApiError(f"{field} has no tokens", field)
        count = max(1, self.context - len(prompt)) if max_tokens is None else max_tokens
        if len(prompt) + count > self.context:
            raise ApiError(
                f"the maximum context length is {self.context} tokens, but {field} has "
                f"{len(prompt)} and the completion needs {count}",
                field,
                "context_length_exceeded",
            )
        if not 0 <= min(prompt) <= max(prompt) < self.model.vocabulary:
            raise ApiError(f"{field} has a token outside 0 to {self.model.vocabulary - 1}", field)
        return count

    async def complete(
        self, request: Options, prompts: list[list[int]], count: int, chat: bool
    ) -> AsyncGenerator[Delta, None]:
        """The deltas of `request.n` choices for each prompt. Closing it frees their caches."""
        seed = secrets.randbits(63) if request.seed is None else request.seed
        # Each choice has a task that never waits for the reader, so a slow client holds no cache.
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue()

        async def run(index: int, prompt: list[int]) -> None:
            sampling = Sampling.of(request.temperature, request.top_p, seed + index % request.n)
            tokens = generate(self.pipe, prompt, count, sampling, self.model.end_tokens)
            text = TextStream(self._tokenizer, request.stop, () if chat else prompt)
            try:
                await self._write(index, tokens, text, queue.put_nowait)
            except Exception as error:
                queue.put_nowait(error)

        repeated = [prompt for prompt in prompts for _ in range(request.n)]
        tasks = [asyncio.create_task(run(*each)) for each in enumerate(repeated)]
        try:
            unfinished = len(tasks)
            while unfinished:
                delta = await queue.get()
                if isinstance(delta, pa.PipelineError):
                    raise unavailable(delta) from delta
                if isinstance(delta, Exception):
                    raise delta
                unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            for task in tasks:
                task.cancel()

    async def _write(
        self,
        choice: int,
        tokens: AsyncGenerator[int, None],
        text: TextStream,
        send: Callable[[Delta], None],
    ) -> None:
        ended = False
        async with aclosing(tokens):
            async for token in tokens:
                ended = token in self.model.end_tokens
                send(Delta(choice, "" if ended else text.add(token), 1))
                if text.stopped:
                    break
        rest = text.finish()
        send(Delta(choice, rest, 0, "stop" if ended or text.stopped else "length"))


def unavailable(error: pa.PipelineError) -> ApiError:
    """The first line says who failed and why. The rest may quote a stage's log."""
    return ApiError(str(error).partition("\n")[0], code=type(error).__name__, status=503)
