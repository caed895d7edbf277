"""The bodies that OpenAI's two completion endpoints take, and the error that refuses one."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from pipeactor.serving.text.chat import Json

_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "length_penalty": [1],
    "min_tokens": [0],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "typical_p": [1],
    "verbosity": ["medium"],
    # These belong to only one of the endpoints.
    "echo": [False],
    "parallel_tool_calls": [True, False],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
}
"""Options that the server lacks, and the values with which they ask for nothing."""
_IGNORED = {"metadata", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "user"}


class ApiError(Exception):
    """A failed request, as OpenAI's clients expect it. `param` is the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _as_list(value: Any) -> Any:
    """One string, or one list of tokens, stands for a list of one."""
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_tokens else value


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Strict(BaseModel, strict=True):
    """A part of a body, in which null stands for a field's default."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        is_object = isinstance(value, dict)
        return {k: v for k, v in value.items() if v is not None} if is_object else value


class TextPart(Strict):
    type: Literal["text"]
    text: str


class CalledFunction(Strict):
    name: str
    arguments: str


class ToolCall(Strict):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> Json:
        """Templates take the arguments as an object."""
        call = self.model_dump()
        with contextlib.suppress(ValueError):
            call["function"]["arguments"] = pydantic_core.from_json(self.function.arguments or "{}")
        return call


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)] = []
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("content is required")
        return self

    def for_template(self) -> Json:
        message = self.model_dump(exclude={"tool_calls"}, exclude_none=True)
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = "\n".join(part.text for part in self.content)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message


class ToolFunction(Strict):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Strict):
    type: Literal["function"]
    function: ToolFunction


class JsonSchema(Strict, extra="forbid"):
    given: Json = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class ResponseFormat(Strict, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class StreamOptions(Strict):
    include_usage: bool = False


class Options(Strict, extra="forbid"):
    """What both endpoints take. What is None is left to the model's defaults."""

    model: str
    n: int = Field(1, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[
        Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_as_list)] = Field(
        [], max_length=16
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = pydantic_core.from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not JSON: {error}") from error
        if not isinstance(body, dict):
            raise ApiError("the body must be a JSON object")
        for name in body.keys() & _NEUTRAL.keys() - cls.model_fields.keys():
            if (value := body.pop(name)) is not None and value not in _NEUTRAL[name]:
                raise ApiError(f"{name} is not supported", name, "unsupported_parameter")
        try:
            return cls.model_validate({k: v for k, v in body.items() if k not in _IGNORED})
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = ".".join(map(str, first["loc"]))
            raise ApiError(f"{field}: {first['msg']}", field) from error

    @property
    def choices(self) -> int:
        return self.n


class CompletionRequest(Options):
    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]], BeforeValidator(_as_list)
    ] = Field(min_length=1, max_length=128)
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=20)] | None,
        BeforeValidator(lambda n: None if n is False else n),
    ] = None

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)


class ChatRequest(Options):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[Literal["enable_thinking", "date_string"], bool | str] = {}
