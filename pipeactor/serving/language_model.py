"""`LanguageModel`: all that the server needs to know of a model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pipeactor.core import checks
from pipeactor.serving.engine.sampling import DEFAULTS


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """A causal transformer, as a JAX function that leaves its attention to the server.

    >>> def fn(params, tokens, positions, attend):
    ...     x = params["table"][tokens] + params["positions"][positions]
    ...     for w in params["blocks"]:
    ...         x = block(w, x, attend)
    ...     return x @ params["table"].T
    >>> model = LanguageModel(fn, params, tokenizer=tokenizer, max_length=1024)

    Attributes:
        fn: From `tokens` and their `positions`, both of shape (n,), to logits of shape
            (n, vocabulary). The tokens may be of different texts, so only `attend` may mix them.
        params, init: As for `pipeactor.Model`.
        tokenizer: One of `transformers`. Chats need its `chat_template`.
        max_length: The most tokens that the model can take.
        end_tokens: Those that end a reply. By default the tokenizer's `eos_token_id`.
        sampling: Defaults for requests, such as `{"temperature": 0.7}`.
    """

    fn: Callable[..., Any]
    params: Any = None
    _: KW_ONLY
    init: Callable[[Any], Any] | None = None
    tokenizer: Any
    max_length: int
    end_tokens: Collection[int] | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checks.function("fn", self.fn)
        checks.integer("max_length", self.max_length, 2)
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            kind = type(self.tokenizer).__name__
            raise TypeError(f"tokenizer must be a fast tokenizer of transformers, not a {kind}")
        for name, value in self.sampling.items():
            if name not in DEFAULTS:
                raise ValueError(f"sampling has {name!r}, but takes only {', '.join(DEFAULTS)}")
            if not (isinstance(value, int | float) and DEFAULTS[name](value)):
                raise ValueError(f"the default {name} cannot be {value!r}")

    @property
    def ends(self) -> frozenset[int]:
        given = [self.tokenizer.eos_token_id] if self.end_tokens is None else self.end_tokens
        return frozenset(token for token in given if token is not None)
