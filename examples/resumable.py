"""What the fine-tuning commands need in order to be stopped and started again."""

import argparse
import contextlib
import hashlib
import math
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


def count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def rate(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be a positive number")
    return number


def seed(text: str) -> int:
    if not 0 <= (number := int(text)) < 2**32:
        raise argparse.ArgumentTypeError("must be from 0 to 2**32 - 1")
    return number


@contextlib.contextmanager
def noting_stop_signals() -> Iterator[list[int]]:
    """Put the first SIGTERM or Ctrl-C in the list. A second one acts as usual."""
    received: list[int] = []

    def note(number: int, _frame: Any) -> None:
        received.append(number)
        restore()

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    usual = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        restore()


def digest_of_files(paths: Iterable[Path]) -> str:
    digests = []
    for path in sorted(paths):
        with open(path, "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:12])
    return "".join(digests)


def require_same_settings(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    for name, value in now.items():
        if before.get(name) != value:
            raise ValueError(
                f"{folder} holds a run with another --{name.replace('_', '-')} "
                f"({before.get(name)}, not {value}); use that, or give a new folder"
            )
