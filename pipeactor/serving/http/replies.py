"""The replies of OpenAI's two completion endpoints, whole or as server-sent events."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from pipeactor.serving.choice import Delta
from pipeactor.serving.engine.sampling import Score
from pipeactor.serving.http.requests import ApiError, ChatRequest, Json, Options
from pipeactor.serving.text.tools import FunctionCall


class Reply:
    """The reply to one request, made from the deltas of its choices."""

    def __init__(
        self, request: Options, bytes_of: Callable[[int], bytes], usage: Callable[[], Json]
    ) -> None:
        self._request, self._bytes_of, self._usage = request, bytes_of, usage
        self._chat = isinstance(request, ChatRequest)
        self._id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    async def whole(self, deltas: AsyncIterator[Delta]) -> str:
        parts: list[list[Delta]] = [[] for _ in range(self._request.choices)]
        async for delta in deltas:
            parts[delta.choice].append(delta)
        # With scores it may take seconds, so a thread encodes it, a choice at a time.
        choices = await asyncio.to_thread(lambda: ", ".join(map(self._encoded, parts)))
        return json.dumps(self._body([], self._usage())).replace(
            '"choices": []', f'"choices": [{choices}]'
        )

    def _encoded(self, deltas: list[Delta]) -> str:
        scores = [each for delta in deltas for each in delta.scores]
        joined = deltas[-1]._replace(text="".join(delta.text for delta in deltas), scores=scores)
        return json.dumps(self._choice(joined, "message"))

    async def events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[str]:
        for index in range(self._request.choices if self._chat else 0):
            opening = self._choice(Delta(index), "delta")
            opening["delta"]["role"] = "assistant"
            yield _event(self._body([opening]))
        try:
            async for delta in deltas:
                yield _event(self._body([self._choice(delta, "delta")]))
        except ApiError as error:  # the status has been sent, so clients look for this event
            yield _event(error.body)
            return
        if self._request.stream_options.include_usage:
            yield _event(self._body([], self._usage()))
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

    def _choice(self, delta: Delta, kind: str) -> Json:
        choice: Json = {"index": delta.choice, "finish_reason": delta.finish_reason}
        if not self._chat:
            return choice | {"text": delta.text, "logprobs": self._by_column(delta.scores)}
        message: Json = {"role": "assistant", "refusal": None} if kind == "message" else {}
        message["content"] = (
            (delta.text.strip() and delta.text) or None if delta.calls else delta.text
        )
        if delta.calls:
            message["tool_calls"] = [
                _tool_call(call) | ({"index": index} if kind == "delta" else {})
                for index, call in enumerate(delta.calls)
            ]
        return choice | {kind: message, "logprobs": self._by_token(delta.scores)}

    def _by_token(self, scores: Sequence[tuple[Score, int]]) -> Json | None:
        def entry(token: int, logprob: float | None) -> Json:
            raw = list(self._bytes_of(token))
            return {"token": self._text_of(token), "logprob": logprob, "bytes": raw}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top.items()]}
            for (token, logprob, top), _ in scores
        ]
        return {"content": content, "refusal": None} if scores else None

    def _by_column(self, scores: Sequence[tuple[Score, int]]) -> Json | None:
        def alternatives(token: int, logprob: Any, top: dict[int, float]) -> Json | None:
            found: Json = {}
            for each, value in (top | {token: logprob}).items():
                found.setdefault(self._text_of(each), value)  # two tokens may read alike
            return None if logprob is None else found

        columns = {
            "tokens": [self._text_of(score.token) for score, _ in scores],
            "token_logprobs": [score.logprob for score, _ in scores],
            "top_logprobs": [alternatives(*score) for score, _ in scores],
            "text_offset": [offset for _, offset in scores],
        }
        return columns if scores else None

    def _text_of(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")


def _tool_call(call: FunctionCall) -> Json:
    id = secrets.token_hex(5)[:9]  # Mistral's templates take no other length
    return {"id": id, "type": "function", "function": call._asdict()}


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"
