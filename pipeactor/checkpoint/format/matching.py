"""Which of a model's leaves a checkpoint provides."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from pipeactor.checkpoint.format.arrays import Record
from pipeactor.errors import CheckpointError


def omitted(leaf: Record) -> Record:
    """The record of a frozen leaf that a checkpoint describes, but does not store."""
    return leaf | {"omitted": True}


class Matcher:
    """Compares a model with the checkpoint in `folder`, and collects the names of what it lacks.

    Unless `strict`, either may have leaves that the other lacks. What both have must always agree.
    """

    def __init__(self, folder: Path, strict: bool) -> None:
        self.folder, self.strict = folder, strict
        self.missing: list[str] = []

    def match(
        self, theirs: Mapping[str, Record], ours: Mapping[str, Record], where: str = ""
    ) -> set[str]:
        """The names of our leaves for which there is data. Raises CheckpointError for a misfit."""
        for name in sorted({**ours, **theirs}, key=lambda name: name.startswith("optimizer")):
            there, here = (_describe(s[name]) if name in s else "absent" for s in (theirs, ours))
            if there == here:
                continue
            one_sided = "absent" in (there, here)
            if self.strict or not one_sided:
                raise self._misfit(f"{name}{where}", there, here, one_sided)
            if name in ours and "tied_to" not in ours[name]:  # that follows its earliest place
                self.missing.append(f"{name}{where}")
        return {n for n in ours if n in theirs and not theirs[n].keys() & {"tied_to", "omitted"}}

    def _misfit(self, name: str, there: str, here: str, one_sided: bool) -> CheckpointError:
        what, hint = "model", "; strict=False restores the leaves that both have" * one_sided
        if name.startswith("optimizer"):
            what, hint = "optimizer, or other frozen leaves", "; optimizer=False leaves it out"
        return CheckpointError(
            f"{self.folder} is for another {what}: {name} is {there} there, but {here} here{hint}"
        )


def _describe(leaf: Record) -> str:
    tie = " tied to {1} of layer {0}".format(*leaf["tied_to"]) if "tied_to" in leaf else ""
    return f"{leaf['dtype']}{leaf['shape']}{tie}"
