"""The secret that a program shares with stages that it did not start itself."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

VARIABLE = "PIPEACTOR_TOKEN"


def fresh() -> str:
    return secrets.token_urlsafe(32)


def find(given: str | None) -> str:
    """`given`, else the environment's, else the one in the user's configuration folder."""
    if token := (given or os.environ.get(VARIABLE, "")).strip():
        return token
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "pipeactor", "token")
    if not path.exists():
        _create(path)
    if path.stat().st_mode & 0o077:
        raise PermissionError(f"other users can read the token in {path}; run: chmod 600 {path}")
    if token := path.read_text(encoding="utf-8-sig", errors="surrogateescape").strip():
        return token
    raise ValueError(f"the token file {path} is empty; delete it to have a new one made")


def _create(path: Path) -> None:
    """Of several processes that start at once, one wins, and none reads half a file."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(fresh() + "\n")
        draft.flush()
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
