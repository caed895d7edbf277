"""Replacing the checkpoint in a folder, all or nothing.

A save first makes a ticket, then fills a new revision, and last renames the ticket, which by then
holds the new manifest, over the old manifest. A revision is deleted only once its ticket is gone
and the manifest does not name it. So no lock is needed: a save that was overtaken, or a frozen
process that wakes up in the middle of one, has lost its ticket and can do no harm.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from pipeactor.checkpoint import files, manifest
from pipeactor.checkpoint.manifest import Manifest
from pipeactor.errors import CheckpointError

_TICKET = ".saving"


def new_name() -> str:
    return f"pipeactor-{secrets.token_hex(8)}"


def is_unused(folder: Path) -> bool:
    """Whether it holds nothing, or only what a first save left when it was killed."""
    return not (folder / manifest.NAME).exists() and not _foreign(folder)


def begin(folder: Path, revision: str) -> None:
    """Make room for a revision, in a folder that holds nothing but a checkpoint."""
    with files.writing(folder):
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for path in created:
            files.sync(path.parent)
        if foreign := _foreign(folder):
            raise CheckpointError(
                f"{folder} holds {foreign[0]}, which is no part of a checkpoint; save into a "
                "folder that is new, empty, or holds only an earlier checkpoint"
            )
        discard(folder, _revisions(folder))
        _ticket(folder, revision).touch(exist_ok=False)
        (folder / revision).mkdir()


def commit(folder: Path, new: Manifest) -> None:
    ticket = _ticket(folder, new.revision)
    with files.writing(ticket):
        try:
            with open(ticket, "r+b") as file:
                file.write(manifest.encode(new))
            for path in (ticket, folder / new.revision, folder):
                files.sync(path)
            os.replace(ticket, folder / manifest.NAME)
        except FileNotFoundError:
            raise CheckpointError(f"another save into {folder} has overtaken this one") from None
        files.sync(folder)
        discard(folder, [g for g in _revisions(folder) if not _ticket(folder, g).exists()])


def discard(folder: Path, revisions: Iterable[str]) -> None:
    """Delete these generations, unless one is, or may be, the checkpoint."""
    for revision in revisions:
        with contextlib.suppress(OSError, CheckpointError):  # the next save tries again
            unfinished = _revoke(_ticket(folder, revision))
            exists = (folder / manifest.NAME).exists()
            if unfinished or not exists or manifest.read(folder).revision != revision:
                shutil.rmtree(folder / revision)


def _revoke(ticket: Path) -> bool:
    try:
        ticket.unlink()
    except FileNotFoundError:
        return False
    return True


def _ticket(folder: Path, revision: str) -> Path:
    return folder / f"{revision}{_TICKET}"


def _revisions(folder: Path) -> list[str]:
    names = {name.removesuffix(_TICKET) for name in os.listdir(folder)}
    return sorted(filter(manifest.REVISION.fullmatch, names))


def _foreign(folder: Path) -> list[str]:
    """What no save wrote. A newer format raises, since its files are unknown."""
    ours = {manifest.NAME}.union(*((name, name + _TICKET) for name in _revisions(folder)))
    found = [p.name for p in sorted(folder.iterdir()) if p.name not in ours or p.is_symlink()]
    try:
        current = manifest.read(folder)
    except manifest.NewerFormatError:
        raise
    except CheckpointError:
        alone = os.listdir(folder) == [manifest.NAME]  # no sign that it ever was a manifest
        return [manifest.NAME] if alone else found
    listed = {f"{name}/{file}" for name, part in current.parts.items() for file in part["files"]}
    inside = files.within(folder / current.revision)
    return found + [f"{current.revision}/{file}" for file in inside if file not in listed]
