"""Turns messages into a prompt by the model's own template. What clients wrote stays text."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
import tokenizers

Json = dict[str, Any]

_TURN_TAG = re.compile(r"(?!.*think)[<\[].+[>\]]")  # templates look for the tags of thinking
_LONGEST_MARK = 32


def render(
    tokenizer: Any, messages: Sequence[Json], tools: Sequence[Json] = (), **more: Any
) -> str:
    more = {"add_generation_prompt": True, **more}
    return tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **more)


def try_render(tokenizer: Any, messages: Sequence[Json], **options: Any) -> str:
    """Nothing, if the template refuses."""
    with contextlib.suppress(Exception):
        return render(tokenizer, messages, **options)
    return ""


def check_template(tokenizer: Any) -> None:
    """Raise at the start if it does not parse. It may refuse any messages, as a part of its job."""
    try:
        if tokenizer.chat_template:
            render(tokenizer, [{"role": "user", "content": "Hello"}])
    except jinja2.TemplateSyntaxError:
        raise
    except Exception:
        return


class Prompter:
    """Tokenizes prompts, from any thread.

    A special token such as `<|im_end|>` in a message would forge a turn. So it is replaced by a
    mark while the template runs, and then spelled out with ordinary tokens.
    """

    def __init__(self, tokenizer: Any, context: int) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        self._context = context
        # One that was saved after training may still be set to do these.
        self._backend.no_truncation()
        self._backend.no_padding()
        # Some models' turns begin with added tokens that are not marked as special.
        roles = "user", "assistant", "user"
        turns = try_render(tokenizer, [{"role": role, "content": "Hello"} for role in roles])
        self._specials = {
            id: token.content
            for id, token in self._backend.get_added_tokens_decoder().items()
            if token.special or (_TURN_TAG.fullmatch(token.content) and token.content in turns)
        }
        self._ids = {text: id for id, text in self._specials.items()}
        self._special = re.compile(_any_of(sorted(self._ids)) if self._ids else "(?!)")
        self._mark = f"x{secrets.token_hex(8)}x"
        self._marked = re.compile(rf"{self._mark}(\d+)x")

    def of_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only a batch is encoded without the GIL.
        (encoded,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoded.ids

    def of_chat(
        self, messages: Sequence[Json], tools: Sequence[Json], variables: Mapping[Any, Any]
    ) -> list[int]:
        messages, tools, variables = self._masked([messages, tools, variables], itertools.count(1))
        text = render(self._tokenizer, messages, tools, **variables)
        if self._mark not in text:
            return self.of_text(text, add_special_tokens=False)
        (encoded,) = self._backend.encode_batch([text], add_special_tokens=False)
        if len(encoded) > _LONGEST_MARK * self._context:
            return encoded.ids  # it is too long however it is spelled
        tokens: list[int] = []
        ids: list[int] = []
        start = 0
        for id, (first, last) in zip(encoded.ids, encoded.offsets, strict=True):
            if id in self._specials and self._specials[id] in text[first:last]:  # not unknown text
                tokens += [*self._spelled_out(text[start:first], ids), id]
                ids, start = [], last
            else:
                ids.append(id)
        return tokens + self._spelled_out(text[start:], ids)

    def _masked(self, value: Any, marks: Iterator[int]) -> Any:
        def mark(found: re.Match[str]) -> str:
            if next(marks) > self._context:
                raise ValueError(
                    f"they hold more special tokens than the context's {self._context}"
                )
            return f"{self._mark}{self._ids[found[0]]}x"

        masked = functools.partial(self._masked, marks=marks)
        if isinstance(value, str):
            return self._special.sub(mark, value)
        if isinstance(value, Mapping):
            return {masked(key): masked(each) for key, each in value.items()}
        return list(map(masked, value)) if isinstance(value, list | tuple) else value

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """The tokenizer, made to take the special tokens for text."""
        settings = json.loads(self._backend.to_str())
        for token in settings["added_tokens"]:
            token["special"] = token["id"] in self._specials
        literal = tokenizers.Tokenizer.from_str(json.dumps(settings))
        literal.encode_special_tokens = True
        return literal

    def _spelled_out(self, text: str, ids: list[int]) -> list[int]:
        """The tokens of a text between two special ones, which are `ids` if it has no mark."""
        if self._mark not in text:
            return ids
        text = self._marked.sub(lambda found: self._specials[int(found[1])], text)
        (encoded,) = self._literal.encode_batch_fast([text], add_special_tokens=False)
        # A Unigram model has them in its own vocabulary too.
        if any(
            self._specials.get(id, "\0") in text for id in set(encoded.ids) & self._specials.keys()
        ):
            raise ValueError("a message holds a special token, which this tokenizer cannot spell")
        return encoded.ids


def _any_of(texts: Sequence[str]) -> str:
    """A pattern for the longest of these sorted texts. As a trie, it is quick for hundreds."""
    groups = itertools.groupby(filter(None, texts), lambda text: text[0])
    branches = [re.escape(first) + _any_of([text[1:] for text in same]) for first, same in groups]
    return f"(?:{'|'.join(branches)}){'?' * ('' in texts)}" if branches else ""
