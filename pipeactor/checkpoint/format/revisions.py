"""Replacing the checkpoint in a folder, all or nothing.

A revision is the data folder of one save, and its ticket is the file `<revision>.saving` beside it.
A save first makes a ticket, then fills a new revision, and last renames the ticket, which by then
holds the new manifest, over the old manifest. A revision is deleted only once its ticket is gone
and the manifest does not name it. So no lock is needed: a save that was overtaken, or a frozen
process that wakes up in the middle of one, has lost its ticket and can do no harm.

An object store may not rename, and writing to a lost ticket makes it anew. There the manifest
goes into a draft; the save then checks its ticket, and has the store copy the draft over the old
manifest. Whoever takes a ticket away deletes the draft next, so a late copy finds no source.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from pipeactor.checkpoint.format import files, locations, manifest
from pipeactor.checkpoint.format.manifest import Manifest
from pipeactor.errors import CheckpointError

_TICKET, _DRAFT = ".saving", ".draft"


def new_name() -> str:
    return f"pipeactor-{secrets.token_hex(8)}"


def is_unused(folder: Path) -> bool:
    """Whether it holds nothing, or only what a first save left when it was killed."""
    return not locations.exists(folder / manifest.NAME) and not _foreign(folder)


def begin(folder: Path, revision: str, *, alone: bool = True) -> None:
    """Make room for a revision. If `alone`, the folder may hold nothing but a checkpoint."""
    with files.writing(folder):
        if not locations.is_remote(folder):
            created = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            for path in created:
                files.sync(path.parent)
        if foreign := _foreign(folder) if alone else in_the_way(folder):
            raise CheckpointError(
                f"{folder} holds {foreign[0]}, which is no part of a checkpoint; "
                + (
                    "save into a folder that is new, empty, or holds only an earlier checkpoint, "
                    "or pass keep= to save into a subfolder for each step"
                    if alone
                    else "move it away"
                )
            )
        discard(folder, listed(folder))
        with locations.accessing(folder):
            _ticket(folder, revision).write_bytes(b"")
        if not locations.is_remote(folder):
            (folder / revision).mkdir()


def is_open(folder: Path, revision: str) -> bool:
    """Whether that save has begun, and has been neither committed nor given up."""
    return locations.exists(_ticket(folder, revision))


def commit(folder: Path, new: Manifest) -> None:
    with files.writing(folder / manifest.NAME):
        try:
            (_copy_in if locations.is_remote(folder) else _rename_in)(folder, new)
        except FileNotFoundError:
            raise CheckpointError(f"another save into {folder} has overtaken this one") from None
    with contextlib.suppress(OSError):  # the next save tries again
        discard(folder, [each for each in listed(folder) if not is_open(folder, each)])


def _rename_in(folder: Path, new: Manifest) -> None:
    ticket = _ticket(folder, new.revision)
    with open(ticket, "r+b") as file:
        file.write(manifest.encode(new))
    for path in (ticket, folder / new.revision, folder):
        files.sync(path)
    os.replace(ticket, folder / manifest.NAME)
    files.sync(folder)


def _copy_in(folder: Path, new: Manifest) -> None:
    draft = _draft(folder, new.revision)
    with locations.accessing(draft):
        draft.write_bytes(manifest.encode(new))
    if not is_open(folder, new.revision):
        raise FileNotFoundError
    # Some clients ignore a missing source, and some a missing draft to delete: see what it did.
    with contextlib.suppress(FileNotFoundError), locations.accessing(draft):
        draft.replace(folder / manifest.NAME)
    if _current(folder) != new.revision:
        raise FileNotFoundError
    with contextlib.suppress(OSError):
        locations.remove(_ticket(folder, new.revision))


def discard(folder: Path, revisions: Iterable[str]) -> None:
    """Delete these revisions, unless one is, or may be, the checkpoint."""
    for revision in revisions:
        with contextlib.suppress(OSError):  # the next save tries again
            had_ticket = locations.remove(_ticket(folder, revision))
            locations.remove(_draft(folder, revision))
            try:
                unused = _current(folder) != revision
            except CheckpointError:  # only a rename takes the ticket away as it commits
                unused = had_ticket and not locations.is_remote(folder)
            if unused and not locations.is_link(folder / revision):
                locations.remove_tree(folder / revision)


def listed(folder: Path) -> list[str]:
    """The revisions of which the folder holds anything."""
    names = {name.removesuffix(_TICKET).removesuffix(_DRAFT) for name in locations.names(folder)}
    return sorted(filter(manifest.REVISION.fullmatch, names))


def in_the_way(folder: Path) -> list[str]:
    """The user's files that replacing the checkpoint would remove. A newer format raises."""
    try:
        current = manifest.read(folder)
    except manifest.NewerFormatError:
        raise
    except manifest.MissingError:
        return []
    except manifest.DamagedError:
        return [] if listed(folder) else [manifest.NAME]  # no sign that it ever was a manifest
    written = {f"{name}/{file}" for name, part in current.parts.items() for file in part["files"]}
    inside = locations.within(folder / current.revision)
    return [f"{current.revision}/{file}" for file in inside if file not in written]


def _foreign(folder: Path) -> list[str]:
    """The names of all that the folder holds and no save wrote."""
    ours = {name + suffix for name in listed(folder) for suffix in ("", _TICKET, _DRAFT)}
    ours.add(manifest.NAME)
    beside = [n for n in locations.names(folder) if n not in ours or locations.is_link(folder / n)]
    beside = [name for name in beside if not locations.is_leftover_folder(folder / name)]
    return beside + in_the_way(folder)


def _current(folder: Path) -> str | None:
    try:
        return manifest.read(folder).revision
    except manifest.MissingError:
        return None


def _ticket(folder: Path, revision: str) -> Path:
    return folder / f"{revision}{_TICKET}"


def _draft(folder: Path, revision: str) -> Path:
    return folder / f"{revision}{_DRAFT}"
