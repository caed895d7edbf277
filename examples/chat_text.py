"""From messages to a prompt, and from generated tokens to text that can be sent at once."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from llama_checkpoint import read_json


def load_chat_template(folder: Path) -> Callable[..., str] | None:
    """The model's own template as a function of `messages=`, or None if it has none."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    config = read_json(folder / "tokenizer_config.json", optional=True)
    file = folder / "chat_template.jinja"
    source = file.read_text("utf-8-sig") if file.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    if not source:
        return None
    # A template is code that came with the model. These settings are those it was written for.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    names = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and token
    }
    names |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    try:
        return partial(sandbox.from_string(source, names).render, add_generation_prompt=True)
    except jinja2.TemplateError as error:
        raise ValueError(f"cannot use the chat template in {folder}: {error}") from error


class TextStream:
    """Decodes tokens as they come. It holds back half a character, and what may begin a stop.

    Args:
        context: The tokens that the text continues. A word may decode with a space only after one.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str], context: Sequence[int] = ()) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        self._context, self._pending, self._held = list(context), [], ""
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain. Once `stopped` is set, there is no more."""
        self._pending.append(token)
        text = self._decode_pending()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._context, self._pending = self._pending, []
        text = self._until_stop(self._held + text)
        certain = len(text) if self.stopped else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What was held back for tokens that never came."""
        return self._until_stop(self._held + self._decode_pending())

    def _decode_pending(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _until_stop(self, text: str) -> str:
        found = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped |= bool(found)
        return text[: min(found, default=len(text))]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        return next(starts, len(text))
