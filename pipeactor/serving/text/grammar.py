"""Keeps a reply to a JSON schema, with llguidance."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection
from typing import Any

import llguidance
import numpy as np

from pipeactor.serving.text.chat import Json

# With free whitespace, a small model may write nothing else until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Vocabulary:
    """The bytes of each token. They take a moment to gather, at their first use."""

    def __init__(self, tokenizer: Any, size: int, ends: Collection[int]) -> None:
        self._tokenizer, self.size, self._ends = tokenizer, size, sorted(ends)

    @functools.cached_property
    def tokens(self) -> llguidance.LLTokenizer:
        backend = self._tokenizer.backend_tokenizer
        size = max(self.size, max(backend.get_vocab().values()) + 1)
        return llguidance.LLTokenizer(backend.to_str(), size, self._ends or None)

    def bytes_of(self, token: int) -> bytes:
        return self.tokens.decode_bytes([token]).removeprefix(b"\xff")  # it marks special ones


class Grammar:
    """Where one text is within a schema."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary

    @classmethod
    def of(cls, schema: Json, vocabulary: Vocabulary) -> Grammar:
        """Raises ValueError if the schema is wrong, or has what cannot be enforced."""
        source = llguidance.LLMatcher.grammar_from_json_schema(
            json.dumps(schema), overrides=_LAYOUT
        )
        grammar = cls(llguidance.LLMatcher(vocabulary.tokens, source, log_level=0), vocabulary)
        grammar.allowed()
        return grammar

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self._vocabulary)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(bool)

    def permits(self, text: str) -> bool:
        tokens = self._vocabulary.tokens.tokenize_str(text)
        return self._matcher.deep_copy().validate_tokens(tokens) == len(tokens)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(self._matcher.get_error().partition("\n<state>")[0])
