"""The keywords of `save` and `restore`. A field here is a keyword there, and reaches every rank."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from pipeactor.core import checks
from pipeactor.protocol.messages import Restore, Save


class SaveOptions(NamedTuple):
    """How a checkpoint is written.

    Attributes:
        keep: Write into `folder/step-00000120`, and keep only so many such checkpoints.
        wait: With False, `save` returns once the state is captured. A failure then raises from
            `saved()`, the next `save` or the close.
        only: "trainable" leaves out the frozen parameters, but for a digest of each.
    """

    keep: int | None = None
    wait: bool = True
    only: Literal["trainable"] | None = None

    @classmethod
    def checked(cls, keywords: dict[str, Any]) -> SaveOptions:
        checks.keywords("save", keywords, cls._fields)
        given = cls(**keywords)
        if given.only not in (None, "trainable"):
            raise ValueError(f"only must be 'trainable' or None, not {given.only!r}")
        checks.flag("wait", given.wait)
        return given._replace(
            keep=None if given.keep is None else checks.integer("keep", given.keep)
        )

    @classmethod
    def of(cls, request: Save) -> SaveOptions:
        return cls(*request.options)

    @property
    def trainable_only(self) -> bool:
        return self.only is not None


class RestoreOptions(NamedTuple):
    """How a checkpoint is read.

    Attributes:
        missing_ok: Give None if there is no checkpoint yet.
        optimizer: With False, a `Trainer` takes only what a `Pipeline` does.
        strict: With False, leaves that the checkpoint lacks keep their values, and are logged,
            and frozen leaves may differ from those of an `only="trainable"` checkpoint.
    """

    missing_ok: bool = False
    optimizer: bool = True
    strict: bool = True

    @classmethod
    def checked(cls, keywords: dict[str, Any]) -> RestoreOptions:
        checks.keywords("restore", keywords, cls._fields)
        return cls(**{name: checks.flag(name, value) for name, value in keywords.items()})

    @classmethod
    def of(cls, request: Restore) -> RestoreOptions:
        return cls(*request.options)
