"""Checks of what a caller gives to `save` and `restore`."""

from __future__ import annotations

import json
import os
import re
import shutil
from typing import Any

import numpy as np

_LARGEST_EXTRA = 1 << 20


def folder(name: str, value: Any) -> str:
    """An absolute path, since the ranks may have another working directory or home."""
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a str or a Path, not {type(value).__name__}")
    path = os.fsdecode(value)
    if not path or re.search("[\0\ud800-\udfff]", path):
        raise ValueError(f"{name} must be a path in valid Unicode, not {path!r}")
    if re.match(r"\w+://", path):
        raise ValueError(f"{name} must be on a mounted file system, not at the URL {path}")
    path = os.path.expanduser(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def join(folder: str, name: str) -> str:
    return os.path.join(folder, name)


def remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def extra_as_json(extra: Any) -> str:
    try:
        text = json.dumps(extra, default=_number)
        _check_keys(extra)
    except (TypeError, ValueError, RecursionError) as error:
        cls = TypeError if isinstance(error, TypeError) else ValueError
        raise cls(f"extra must be JSON data: {error}") from None
    if len(text) > _LARGEST_EXTRA:
        raise ValueError(f"extra takes {len(text):,} bytes as JSON; at most {_LARGEST_EXTRA:,} fit")
    return text


def _number(value: Any) -> Any:
    if isinstance(value, np.generic) and isinstance(value.item(), (bool, int, float)):
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not a str, and would come back as one")
        value = list(value.values())
    for item in value if isinstance(value, (list, tuple)) else ():
        _check_keys(item)
