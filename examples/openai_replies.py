"""The replies of OpenAI's two completion endpoints, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from llama_engine import Delta
from openai_requests import ApiError, Options

Json = dict[str, Any]


class Reply:
    """The reply to one request, made from the deltas of its choices."""

    def __init__(self, request: Options, prompts: list[list[int]], chat: bool) -> None:
        self._request, self._chat = request, chat
        self._choices = range(len(prompts) * request.n)
        self._prompt_tokens, self._completion_tokens = sum(map(len, prompts)), 0
        self._id = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    async def whole(self, deltas: AsyncGenerator[Delta, None]) -> Json:
        texts, choices = ["" for _ in self._choices], {}
        async for delta in deltas:
            self._completion_tokens += delta.tokens
            text = texts[delta.choice] = texts[delta.choice] + delta.text
            if delta.finish_reason:
                message = {"role": "assistant", "content": text, "refusal": None}
                content = {"message": message} if self._chat else {"text": text}
                choices[delta.choice] = choice(delta.choice, content, delta.finish_reason)
        return self._body([choices[index] for index in self._choices], self._usage())

    async def events(self, deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[str, None]:
        for index in self._choices if self._chat else ():
            yield event(
                self._body([choice(index, {"delta": {"role": "assistant", "content": ""}})])
            )
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    self._completion_tokens += delta.tokens
                    text = delta.text
                    content = {"delta": {"content": text}} if self._chat else {"text": text}
                    if text or delta.finish_reason:
                        yield event(
                            self._body([choice(delta.choice, content, delta.finish_reason)])
                        )
        except ApiError as error:  # the status has been sent, so clients look for this event
            yield event(error.body)
            return
        if self._request.stream_options.include_usage:
            yield event(self._body([], self._usage()))
        yield "data: [DONE]\n\n"

    def _body(self, choices: list[Json], usage: Json | None = None) -> Json:
        chat = "chat.completion.chunk" if self._request.stream else "chat.completion"
        return {
            "id": self._id,
            "object": chat if self._chat else "text_completion",
            "created": self._created,
            "model": self._request.model,
            "choices": choices,
            "usage": usage,
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }


def choice(index: int, content: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"
