"""One choice of a reply: it draws its tokens from the engine's logits, and gives them as text."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeactor.serving.engine import scheduler
from pipeactor.serving.engine.sampling import Sampler, Sampling, Score, score
from pipeactor.serving.text.chat import Json
from pipeactor.serving.text.grammar import Grammar
from pipeactor.serving.text.stream import Detokenizer, Until
from pipeactor.serving.text.tools import FunctionCall, ToolFormat


@dataclass(frozen=True)
class Tools:
    """Those that a reply may call.

    Attributes:
        is_forced: Whether the prompt has already opened a call.
        grammar: What a call must keep to. It guides the reply from each opener on.
    """

    format: ToolFormat
    allowed: Sequence[Json]
    is_forced: bool
    most: int | None = None
    grammar: Grammar | None = None


@dataclass(frozen=True)
class ReplySettings:
    """What all choices of a request have in common.

    Attributes:
        continues: Whether the text goes on from the prompt's, as a completion's does.
        logprobs: How many alternatives each token's score has, or None for no scores.
    """

    decode: Callable[[list[int]], str]
    ends: Collection[int]
    sampling: Sampling
    seed: int
    stops: Sequence[str]
    continues: bool
    echo: bool = False
    logprobs: int | None = None
    grammar: Grammar | None = None
    tools: Tools | None = None


class Delta(NamedTuple):
    """More of one choice. Each score comes with where its token begins in the choice's text."""

    choice: int
    text: str = ""
    scores: Sequence[tuple[Score, int]] = ()
    calls: Sequence[FunctionCall] = ()
    finish_reason: str | None = None


class ChoiceWriter:
    """The owner of one sequence. It never waits for its reader, so a slow client holds no page.

    Args:
        index, sample: Its place among all choices, and among those of its prompt.
    """

    def __init__(
        self,
        job: ReplySettings,
        prompt: list[int],
        max_tokens: int,
        index: int,
        sample: int,
        send: Callable[[Delta | Exception], None],
    ) -> None:
        self._job, self._max_tokens, self._index, self._send = job, max_tokens, index, send
        self._prompt_length, self.written = len(prompt), 0
        is_scored = job.echo and job.logprobs is not None
        self.sequence = scheduler.Generation(list(prompt), 0 if is_scored else len(prompt) - 1)
        self._sampler = Sampler(job.sampling, prompt, job.seed, sample)
        self._grammar = job.grammar and job.grammar.copy()
        self._text = Detokenizer(job.decode, prompt if job.continues and not is_scored else ())
        self._offset = 0
        self._stop = Until(job.stops)
        self._call = Until(job.tools.format.signs if job.tools else [])
        if job.tools and job.tools.is_forced:
            self._call.after = ""

    def begin(self, echoed: str) -> bool:
        """Send what needs no logits, and say whether any are needed."""
        prompt = self.sequence.tokens
        if self._job.echo and self._job.logprobs is not None:
            self._echo(Score(prompt[0], None, {}))
        elif self._job.echo:
            self._send(Delta(self._index, echoed))
        return self._goes_on(self.sequence.wanted + 1)

    def take(self, logits: np.ndarray) -> bool:
        job, tokens, position = self._job, self.sequence.tokens, self.sequence.wanted + 1
        if position < self._prompt_length:
            self._echo(score(logits, tokens[position], job.logprobs or 0))
            return self._goes_on(position + 1)
        token = self._sampler.draw(logits, self._grammar.allowed() if self._grammar else None)
        tokens.append(token)
        self.written += 1
        scores = (
            [] if job.logprobs is None else [(score(logits, token, job.logprobs), self._offset)]
        )
        has_ended = token in job.ends
        text = "" if has_ended else self._call.add(self._stop.add(self._decode(token)))
        if text or scores:
            self._send(Delta(self._index, text, scores))
        if has_ended or self._stop.after is not None or self._completes(token):
            self._finish("stop")
            return False
        return self._goes_on(position + 1)

    def fail(self, error: Exception) -> None:
        self._send(error)

    def _decode(self, token: int) -> str:
        self._offset += len(text := self._text.add(token))
        return text

    def _echo(self, scored: Score) -> None:
        offset = self._offset
        self._send(Delta(self._index, self._decode(scored.token), [(scored, offset)]))

    def _goes_on(self, length: int) -> bool:
        if not (goes_on := length < self._prompt_length + self._max_tokens):
            self._finish("length")
        return goes_on

    def _completes(self, token: int) -> bool:
        """Follow the grammar, and say whether the reply's own is at its end."""
        tools, text = self._job.tools, self._call.after or ""
        if self._grammar is not None:
            self._grammar.advance(token)
            if self._grammar.is_complete:
                self._grammar = None
                return self._job.grammar is not None
        elif tools and tools.grammar and tools.format.opener and text.endswith(tools.format.opener):
            self._grammar = tools.grammar.copy()
        return False

    def _finish(self, reason: str) -> None:
        text = self._call.add(self._stop.add(self._text.rest(), is_last=True), is_last=True)
        rest, calls = self._call.after or "", list[FunctionCall]()
        if (tools := self._job.tools) is not None:
            is_valid = tools.grammar.permits if tools.grammar else None
            rest, calls = tools.format.calls(rest, tools.allowed, is_valid)
            calls = calls[: tools.most]
        reason = "tool_calls" if calls and reason == "stop" else reason
        self._send(Delta(self._index, text + rest, (), calls, reason))
