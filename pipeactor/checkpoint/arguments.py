"""The `folder` and `extra` of `save` and `restore`: checking them, and using such a folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from pipeactor.checkpoint.format import locations

_LARGEST_EXTRA = 1 << 20
_STORES = ("gs", "s3", "az")


def folder(name: str, value: Any) -> str:
    """A URL or an absolute path, since the ranks may have another working directory or home."""
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a str or a Path, not {type(value).__name__}")
    path = os.fsdecode(value)
    if not path or re.search("[\0\ud800-\udfff]", path):
        raise ValueError(f"{name} must be a path in valid Unicode, not {path!r}")
    if url := locations.URL.match(path):
        return _url(name, url[1], path[url.end() :])
    if re.match(r"(gs|s3|az):/", path):
        raise ValueError(f"{name} is {path}, as pathlib spoils a URL; pass the URL as a str")
    path = os.path.expanduser(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def local_path(name: str, value: Any) -> Path:
    """`folder`, for what cannot be in an object store."""
    if isinstance(value, str) and locations.URL.match(value):
        raise ValueError(f"{name} must be on a file system, and not a URL such as {value}")
    return Path(folder(name, value))


def _url(name: str, scheme: str, rest: str) -> str:
    url, parts = f"{scheme}://{rest}", [part for part in rest.split("/") if part]
    if scheme not in _STORES:
        schemes = ", ".join(f"{each}://" for each in _STORES)
        raise ValueError(f"{name} must be a path, or a URL with one of {schemes}, not {url}")
    # A store's client takes these for patterns, and would delete all that matches.
    if not parts or {".", ".."} & set(parts) or re.search(r"[][*?#]", rest):
        raise ValueError(f"{name} must name a bucket, and hold no * ? [ ] # or /../: {url}")
    return f"{scheme}://{'/'.join(parts)}"


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def remove(folder: str) -> None:
    """Delete a folder that we have made, as far as that is possible."""
    with contextlib.suppress(OSError):
        locations.remove_tree(locations.locate(folder))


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
