"""`save(keep=n)`: a subfolder for each of the last n steps, beside whatever the user puts there.

A step is whole from the moment that its manifest appears until the moment that it goes, so the
manifest is written last and removed first.
"""

from __future__ import annotations

import contextlib
import logging
import re
from pathlib import Path

from pipeactor.checkpoint.format import files, locations, manifest, revisions
from pipeactor.checkpoint.format.manifest import Manifest
from pipeactor.errors import CheckpointError

logger = logging.getLogger("pipeactor")

_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")


def step_folder(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def newest(folder: Path) -> tuple[Path, Manifest]:
    """The folder's own checkpoint, or else its whole step with the highest number."""
    try:
        return folder, manifest.read(folder)
    except manifest.MissingError:
        with files.reading(folder):
            steps = _steps(folder)
        for step in steps:
            with contextlib.suppress(manifest.MissingError):
                return step_folder(folder, step), manifest.read(step_folder(folder, step))
        raise


def begin(folder: Path, step: int, revision: str) -> None:
    """Make room for a step, and remove what killed saves and killed rotations have left."""
    with files.writing(folder):
        if locations.exists(folder / manifest.NAME):
            raise CheckpointError(
                f"{folder} holds a checkpoint that was saved without keep=; save into another "
                f"folder, or move its files into a subfolder such as {step_folder(folder, 0).name}"
            )
        for other in _steps(folder):
            if other != step:
                _sweep(step_folder(folder, other))
    revisions.begin(step_folder(folder, step), revision, alone=False)


def rotate(folder: Path, saved: int, keep: int) -> None:
    """Leave the step `saved` and the `keep - 1` whole ones before it. This never fails the save.

    Later steps, which exist after a restore of an older one, neither count nor go.
    """
    try:
        paths = {step: step_folder(folder, step) for step in _steps(folder)}
        whole = [step for step, path in paths.items() if _is_whole(path)]
    except OSError as error:
        logger.warning("cannot remove older steps from %s: %s", folder, locations.reason(error))
        return
    if whole and whole[0] > saved:
        logger.warning(
            "saved step %d, but a restore of %s will take the later %s unless you remove that",
            *(saved, folder, paths[whole[0]].name),
        )
    for step in reversed([step for step in whole if step < saved][keep - 1 :]):
        try:
            _remove(paths[step])
        except (OSError, CheckpointError) as error:
            logger.warning("did not remove %s: %s", paths[step], error)


def _steps(folder: Path) -> list[int]:
    """The numbers of the folder's steps, whole or not, highest first."""
    matches = map(_STEP.fullmatch, locations.names(folder))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def _is_whole(path: Path) -> bool:
    """Whether its manifest can be read. A damaged step must not count among those kept."""
    try:
        manifest.read(path)
    except CheckpointError:
        return False
    return True


def _remove(path: Path) -> None:
    if locations.is_link(path):
        return
    if foreign := revisions.in_the_way(path):
        raise CheckpointError(f"it holds {foreign[0]}, which is no part of a checkpoint")
    locations.remove(path / manifest.NAME)
    if not locations.is_remote(path):
        files.sync(path)
    _sweep(path)


def _sweep(path: Path) -> None:
    """Remove the data that no manifest names."""
    with contextlib.suppress(OSError):  # the next save tries again
        names = locations.names(path)
        if len(names) == 2 and manifest.NAME in names:  # the usual case, in one request to a store
            return
        if not locations.is_link(path) and (found := revisions.listed(path)):
            revisions.discard(path, found)
            locations.remove_if_empty(path)
        elif not names and locations.is_remote(path):  # a folder that the store has kept
            locations.remove_if_empty(path)
