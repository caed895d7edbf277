"""Text files, however they were saved, as clean UTF-8 bytes."""

import codecs
import re
import unicodedata
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import charset_normalizer

# UTF-32's marks come first, because one of them begins with one of UTF-16's.
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]
_LINE_ENDING = re.compile("\r*\n|[\r\x85\u2028\u2029]")
_DOS_END_OF_FILE = "\x1a"


@dataclass(frozen=True)
class Text:
    utf8: bytes
    guessed_encoding: str | None = None  # None when there was no need to guess


def built_in_text() -> Text:
    return Text(_normalize(resources.files(__package__).joinpath("story.txt").read_text("utf-8")))


def read_text(path: Path, encoding: str | None = None) -> Text:
    """The file's text, with newlines for line endings and no byte-order marks."""
    raw = path.expanduser().read_bytes()
    known = encoding or _evident_encoding(raw)
    chosen = known or _guess_encoding(raw)
    if chosen is None:
        raise ValueError(f"{path} does not look like text; if it is, name its --encoding")
    try:
        text = raw.decode(chosen)
    except LookupError:
        raise ValueError(f"--encoding {chosen} is not a text encoding that Python knows") from None
    except UnicodeDecodeError as error:
        line = _normalize(raw[: error.start].decode(chosen, "ignore")).count(b"\n") + 1
        raise ValueError(
            f"{path} is not valid {chosen} on line {line}; repair it, or name another --encoding"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} does not look like text: read as {chosen}, it holds zero bytes")
    return Text(_normalize(text), None if known else chosen)


def _evident_encoding(raw: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if raw.startswith(mark):
            return encoding
    if b"\0" in raw:  # UTF-16 without a mark can be valid UTF-8 too
        return None
    # Other encodings seldom form UTF-8's sequences. A file that mostly does is UTF-8, perhaps
    # damaged, and guessing would garble all of it.
    text = raw.decode("utf-8", "ignore")
    damaged = len(raw) - len(text.encode())
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return "utf-8" if damaged <= beyond_ascii else None


def _guess_encoding(raw: bytes) -> str | None:
    matches = charset_normalizer.from_bytes(raw)
    best = matches.best()
    if best is None:
        return None
    # A few accents fit many code pages equally well, and Western Windows is by far the commonest.
    for match in matches:
        if (
            "cp1252" in match.could_be_from_charset
            and match.chaos <= best.chaos + 0.02
            and match.coherence >= best.coherence - 0.1
        ):
            return "cp1252"
    return best.encoding


def _normalize(text: str) -> bytes:
    text = text.replace("\ufeff", "").removesuffix(_DOS_END_OF_FILE)
    return unicodedata.normalize("NFC", _LINE_ENDING.sub("\n", text)).encode()
