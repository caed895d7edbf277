"""The bodies that OpenAI's two completion endpoints take, and the error that refuses one."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

# Options that the server lacks, and the values with which they ask for nothing.
UNSUPPORTED = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
}
IGNORED = {"metadata", "parallel_tool_calls", "prompt_cache_key", "safety_identifier", "user"}


class ApiError(Exception):
    """A failed request, as OpenAI's clients expect it. `param` is the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def as_list(value: Any) -> Any:
    """One string, or one list of tokens, stands for a list of one."""
    tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or tokens else value


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


# JSON can spell half of a surrogate pair, which no tokenizer takes.
Text = Annotated[str, AfterValidator(lambda text: text.encode().decode())]


class Strict(BaseModel, strict=True):
    pass


class Part(Strict):
    type: Literal["text"]
    text: Text


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Part], BeforeValidator(as_parts)]

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class StreamOptions(Strict):
    include_usage: bool = False


class Options(Strict, extra="forbid"):
    """What both endpoints take."""

    model: Text
    n: int = Field(1, ge=1, le=128)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)] = Field(
        [], max_length=4
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def drop_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            raise ApiError("the body must be a JSON object, sent as application/json")
        body = {name: value for name, value in body.items() if value is not None}
        for name in body.keys() & UNSUPPORTED.keys():
            value = body.pop(name)
            # To /v1/completions, a `logprobs` of 0 asks for those of the chosen tokens.
            if value not in UNSUPPORTED[name] or (name == "logprobs" and value is not False):
                raise ApiError(f"{name} is not supported", name, "unsupported_parameter")
        return {name: value for name, value in body.items() if name not in IGNORED}


class CompletionRequest(Options):
    prompt: Annotated[list[Text | list[int]], BeforeValidator(as_list)] = Field(
        min_length=1, max_length=128
    )
    max_tokens: int = Field(16, ge=0)


class ChatRequest(Options):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
