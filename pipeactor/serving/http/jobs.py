"""Turns a request into its prompts and the job of its choices, or refuses it."""

from __future__ import annotations

import dataclasses
import functools
import secrets
from typing import NamedTuple

from pipeactor.serving.choice import ReplySettings, Tools
from pipeactor.serving.engine.sampling import Sampling
from pipeactor.serving.http.requests import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    Json,
    Options,
    Tool,
)
from pipeactor.serving.language_model import LanguageModel
from pipeactor.serving.text.chat import Prompter
from pipeactor.serving.text.grammar import Grammar, Vocabulary
from pipeactor.serving.text.tools import ToolFormat


class Prompt(NamedTuple):
    """`echoed` is its text, if the reply repeats that."""

    tokens: list[int]
    max_tokens: int
    echoed: str = ""


class JobMaker:
    """It tokenizes and compiles grammars, so it is called on other threads than the loop's."""

    def __init__(self, model: LanguageModel, vocabulary: int, context: int) -> None:
        self._model, self._context, self._prompter = (
            model,
            context,
            Prompter(model.tokenizer, context),
        )
        self.vocabulary = Vocabulary(model.tokenizer, vocabulary, model.ends)
        self._format = ToolFormat.of(model.tokenizer)

    def make(self, request: Options) -> tuple[ReplySettings, list[Prompt]]:
        job = self._job(request)
        if isinstance(request, ChatRequest):
            job, prompts = self._chat(request, job)
        else:
            assert isinstance(request, CompletionRequest)
            job = dataclasses.replace(
                job, continues=True, echo=request.echo, logprobs=request.logprobs
            )
            tokens = (
                self._prompter.of_text(p) if isinstance(p, str) else p for p in request.prompt
            )
            prompts = [self._checked(each, request.max_tokens, "prompt") for each in tokens]
            if request.echo and request.logprobs is None:  # else it is decoded as it is scored
                prompts = [each._replace(echoed=job.decode(each.tokens)) for each in prompts]
        if job.logprobs is not None:
            try:
                self.vocabulary.bytes_of(0)  # the first use is slow
            except ValueError as error:
                raise ApiError(f"this tokenizer gives no logprobs: {error}", "logprobs") from error
        return job, prompts

    def _job(self, request: Options) -> ReplySettings:
        self._check_tokens(list(request.logit_bias), "logit_bias")
        names = {field.name for field in dataclasses.fields(Sampling)}
        given = request.model_dump(include=names, exclude_none=True)
        wanted, grammar = request.response_format, None
        if wanted.type == "json_schema" and wanted.json_schema is None:
            raise ApiError("response_format lacks its json_schema", "response_format")
        if wanted.type != "text":
            schema = wanted.json_schema.given if wanted.json_schema else {"type": "object"}
            grammar = self._grammar(schema, "response_format")
        return ReplySettings(
            self._model.tokenizer.backend_tokenizer.decode,
            self._model.ends,
            Sampling(**{**self._model.sampling, **given}),
            secrets.randbits(64) if request.seed is None else request.seed,
            [stop for stop in request.stop if stop],
            continues=False,
            grammar=grammar,
        )

    def _chat(self, request: ChatRequest, job: ReplySettings) -> tuple[ReplySettings, list[Prompt]]:
        if not self._model.tokenizer.chat_template:
            raise ApiError("this model has no chat template; use /v1/completions", "messages")
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs=true", "top_logprobs")
        tools = [tool.model_dump(exclude_unset=True) for tool in request.tools]
        messages = self._format.for_template([m.for_template() for m in request.messages], tools)
        try:
            tokens = self._prompter.of_chat(messages, tools, request.chat_template_kwargs)
        except Exception as error:  # a template may raise anything
            raise ApiError(f"the chat template refused messages: {error}", "messages") from error
        job = self._with_tools(request, tools, job)
        if job.tools is not None and job.tools.is_forced:
            tokens += self._opener
        job = dataclasses.replace(job, logprobs=request.top_logprobs if request.logprobs else None)
        count = request.max_completion_tokens or request.max_tokens
        return job, [self._checked(tokens, count, "messages")]

    @functools.cached_property
    def _opener(self) -> list[int]:
        return self._prompter.of_text(self._format.opener, add_special_tokens=False)

    def _with_tools(
        self, request: ChatRequest, tools: list[Json], job: ReplySettings
    ) -> ReplySettings:
        choice = request.tool_choice
        if choice == "none" or (choice == "auto" and not tools):
            return job
        if isinstance(choice, Tool):
            tools = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
        if not tools:
            raise ApiError("tool_choice asks for a tool that is not in tools", "tool_choice")
        if choice != "auto":
            grammar = self._grammar(self._format.schema(tools), "tools")
            return dataclasses.replace(job, grammar=grammar, tools=Tools(self._format, tools, True))
        if not self._format.is_known:
            problem = "this model does not write its calls as JSON, so they cannot be recognized"
            raise ApiError(f"{problem}; set tool_choice to a tool or to 'required'", "tool_choice")
        if job.grammar is not None:
            problem = "a reply that keeps to response_format could never call a tool"
            raise ApiError(f"{problem}; set tool_choice to 'none' or 'required'", "tool_choice")
        is_strict = any(tool.function.strict for tool in request.tools)
        strict = self._grammar(self._format.schema(tools), "tools") if is_strict else None
        most = None if request.parallel_tool_calls and self._format.takes_several else 1
        found = Tools(self._format, tools, False, most, strict)
        return dataclasses.replace(job, decode=self._decode_with_opener, tools=found)

    def _decode_with_opener(self, tokens: list[int]) -> str:
        """A call may be opened by a special token, and those are usually left out."""
        backend, added = self._model.tokenizer.backend_tokenizer, self._hidden
        return backend.decode([t for t in tokens if t not in added], skip_special_tokens=False)

    @functools.cached_property
    def _hidden(self) -> set[int]:
        added = self._model.tokenizer.backend_tokenizer.get_added_tokens_decoder()
        return {id for id, token in added.items() if token.special} - set(self._opener)

    def _grammar(self, schema: Json, field: str) -> Grammar:
        try:
            return Grammar.of(schema, self.vocabulary)
        except ValueError as error:
            raise ApiError(f"the schema in {field} cannot be used: {error}", field) from error

    def _checked(self, tokens: list[int], max_tokens: int | None, field: str) -> Prompt:
        if not tokens:
            raise ApiError(f"{field} has no tokens", field)
        count = max(1, self._context - len(tokens)) if max_tokens is None else max_tokens
        if len(tokens) + count > self._context:
            raise ApiError(
                f"the maximum context length is {self._context} tokens, but {field} has "
                f"{len(tokens)} and the completion needs {count}",
                field,
                "context_length_exceeded",
            )
        self._check_tokens(tokens, field)
        return Prompt(tokens, count)

    def _check_tokens(self, tokens: list[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary.size:
            raise ApiError(f"{field} has a token outside 0 to {self.vocabulary.size - 1}", field)
