"""From generated tokens to text that can be sent at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_CONTEXT = 8
_HALF = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes tokens as they come, and holds back half a character.

    Args:
        context: The tokens that the text continues. A word may decode with a space only after one.
    """

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int] = ()) -> None:
        self._decode, self._context = decode, list(context[-_CONTEXT:])
        self._pending: list[int] = []
        # Some decoders give up on a whole run of bytes if it begins inside a character.
        while len(self._context) > 1 and decode(self._context).startswith(_HALF):
            del self._context[0]

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        is_cut = text.endswith(_HALF) and len(self._pending) < 4 * _CONTEXT
        if not text or is_cut:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


class Until:
    """Passes text on until one of the `stops`, and holds back what may begin one.

    Attributes:
        after: Once a stop has come, all the text from its beginning on.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.after: str | None = None

    def add(self, text: str, is_last: bool = False) -> str:
        """The text that is now certain to lie before any stop."""
        if self.after is not None:
            self.after += text
            return ""
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.after = text[min(found) :]
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        certain = len(text) if is_last else next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]
