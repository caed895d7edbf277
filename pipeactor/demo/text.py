"""The text that the demo trains on, as UTF-8 bytes."""

from importlib import resources
from pathlib import Path


def built_in_text() -> bytes:
    return resources.files(__package__).joinpath("story.txt").read_bytes()


def read_text(path: Path, encoding: str | None = None) -> bytes:
    """The file's text, with newlines for line endings and no byte-order mark."""
    encoding = encoding or "utf-8"
    advice = "save it as UTF-8, or give its --encoding"
    try:
        text = path.expanduser().read_text(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is no text encoding that Python knows") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}); {advice}") from None
    if "\0" in text:  # UTF-16 and many binary files are valid UTF-8 too
        raise ValueError(f"{path} is not {encoding} text (it holds zero bytes); {advice}")
    return text.removeprefix("\ufeff").encode()
