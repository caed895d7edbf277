"""Checking that a checkpoint's leaves fit the model that restores it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeactor.checkpoint.format.records import LeafKey, Record
from pipeactor.errors import CheckpointError


class Matcher:
    """Compares a model with the checkpoint in `folder`, and collects the names of what it lacks.

    Unless `strict`, either may have leaves that the other lacks. What both have must always agree.
    """

    def __init__(self, folder: Path, strict: bool, layer_names: Sequence[str] | None) -> None:
        self.folder, self.strict, self._layer_names = folder, strict, layer_names
        self.missing: list[str] = []

    def match(
        self, theirs: Mapping[LeafKey, Record], ours: Mapping[LeafKey, Record]
    ) -> set[LeafKey]:
        """Those of our leaves for which there is data. Raises CheckpointError for a misfit."""
        for key in {**ours, **theirs}:
            there, here = (_describe(s[key]) if key in s else "absent" for s in (theirs, ours))
            if there == here:
                continue
            one_sided = "absent" in (there, here)
            if self.strict or not one_sided:
                raise self._misfit(key, there, here, one_sided)
            if key in ours and "tied_to" not in ours[key]:  # that follows its earliest place
                self.missing.append(self.name(key))
        return {k for k in ours if k in theirs and not theirs[k].keys() & {"tied_to", "omitted"}}

    def name(self, key: LeafKey) -> str:
        return key.describe(self._layer_names)

    def _misfit(self, key: LeafKey, there: str, here: str, one_sided: bool) -> CheckpointError:
        what, hint = "model", "; strict=False restores the leaves that both have" * one_sided
        if key.kind == "optimizer":
            what, hint = "optimizer, or other frozen leaves", "; optimizer=False leaves it out"
        return CheckpointError(
            f"{self.folder} is for another {what}: {self.name(key)} is {there} there, but {here} "
            f"here{hint}"
        )


def _describe(leaf: Record) -> str:
    tie = " tied to {1} of layer {0}".format(*leaf["tied_to"]) if "tied_to" in leaf else ""
    return f"{leaf['dtype']}{leaf['shape']}{tie}"
