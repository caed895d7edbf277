"""An exception in a form that can cross processes, whatever its class."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any, NamedTuple

from pipeactor import errors
from pipeactor.core import pickling
from pipeactor.core.topology import Topology

LOSS = -1
"""Stands for the loss, in place of a layer's index."""

_LONGEST_TEXT = 1 << 16
_LARGEST_PICKLE = 1 << 20
_REMEDIES = (
    "The rank ran out of memory. To need less for activations, use a smaller batch, more "
    "microbatches with stack=1, the '1f1b' schedule, or jax.checkpoint. To need less for weights "
    "and the optimizer, use more stages or devices, or replicas with shard_optimizer=True. Ranks "
    "that share a GPU also share its memory, and so does a caller that has made arrays on it: "
    "give the model init= instead of weights."
)
_CLASSES: dict[str, type[errors.StageError]] = {
    "": errors.StageError,
    "value": errors.StageValueError,
    "type": errors.StageTypeError,
}


class Blame(Exception):
    """Carries an exception from user code, as its cause, up to where it is reported."""

    def __init__(self, where: str, layer: int | None = None, *, argument: bool = False) -> None:
        super().__init__(where)
        self.where = where
        self.layer = layer
        self.argument = argument


class blame:
    """Name the place of whatever the block raises, unless a block inside it has.

    With `argument`, a ValueError or TypeError reaches the caller as one, too.
    """

    def __init__(self, where: str, layer: int | None = None, *, argument: bool = False) -> None:
        self._where, self._layer, self._argument = where, layer, argument

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        # Not only an Exception: sys.exit() in a layer fails only its request.
        if error is not None and not isinstance(error, Blame):
            raise Blame(self._where, self._layer, argument=self._argument) from error


def is_out_of_memory(error: BaseException) -> bool:
    """XLA has no class for it, and gives it another status once it has passed through a program."""
    if type(error).__name__ not in ("JaxRuntimeError", "XlaRuntimeError", "ValueError"):
        return isinstance(error, MemoryError)
    text = str(error.args[0]) if error.args and isinstance(error.args[0], str) else ""
    return "RESOURCE_EXHAUSTED" in text or "Out of memory" in text


class RemoteError(Exception):
    """Stands in for an exception that could not be rebuilt in this process."""


class Failure(NamedTuple):
    """An exception on a rank, with where it was raised and its traceback as text."""

    rank: int
    stage: int
    layer: int | None
    kind: str
    summary: str
    message: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException, rank: int, topology: Topology) -> Failure:
        if isinstance(known := vars(error).get("_failure"), Failure):
            return known  # another rank's failure, passed on
        place, layer, kind = topology.describe(rank), None, ""
        if isinstance(error, Blame) and error.__cause__ is not None:
            place, layer, argument = f"{error.where} on {place}", error.layer, error.argument
            error = error.__cause__
            if argument and isinstance(error, (ValueError, TypeError)):
                kind = "value" if isinstance(error, ValueError) else "type"
        if isinstance(error, errors.CheckpointError):
            kind = "checkpoint"
        summary, remote = map(_printable, _formatted(error))
        remedies = f"{_REMEDIES}\n\n" if is_out_of_memory(error) else ""
        message = f"{place} raised {summary}\n\n{remedies}On rank {rank}:\n{remote}"
        return cls(rank, topology.coords(rank)[0], layer, kind, summary, message, _pickle(error))

    def error(self) -> errors.PipelineError:
        cause = _rebuilt(self.pickled, self.summary)
        if self.kind == "checkpoint" and isinstance(cause, errors.CheckpointError):
            return cause
        cls = _CLASSES.get(self.kind, errors.StageError)
        layer = None if self.layer == LOSS else self.layer
        error = cls(self.message, rank=self.rank, stage=self.stage, layer=layer)
        error.__cause__ = cause
        vars(error)["_failure"] = self
        return error


class PickledError(NamedTuple):
    """An exception in the caller, for the rank on whose behalf it was raised."""

    summary: str
    traceback: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException) -> PickledError:
        summary, text = map(_printable, _formatted(error))
        return cls(summary, text, _pickle(error))

    def error(self) -> BaseException:
        error = _rebuilt(self.pickled, self.summary)
        error.__cause__ = RemoteError(f"in the caller:\n{self.traceback}")
        return error


def _rebuilt(pickled: bytes, summary: str) -> BaseException:
    with contextlib.suppress(Exception):
        whole, parts = pickling.loads(pickled)
        cls, args, attributes = pickling.loads(parts)
        with contextlib.suppress(Exception):
            if repr((cause := pickling.loads(whole)).args) == repr(args):
                return cause
        # Pickle calls the constructor with `args`, which suits few custom exceptions.
        cause = cls.__new__(cls)
        cause.args = args
        vars(cause).update(attributes)
        return cause
    return RemoteError(summary)


def _formatted(error: BaseException) -> tuple[str, str]:
    """Its last line and its traceback, even if the class raises when it is looked at."""
    try:
        parts = traceback.format_exception_only(error), traceback.format_exception(error)
    except Exception:
        parts = [type(error).__name__], traceback.format_tb(error.__traceback__)
    return "".join(parts[0]).strip(), "".join(parts[1]).rstrip()


def _printable(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]} [...] {text[-_LONGEST_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _pickle(error: BaseException) -> bytes:
    def attempt(value: Any) -> bytes:
        try:
            data = pickling.dumps(value)
        except Exception:
            return b""
        return data if len(data) <= _LARGEST_PICKLE else b""

    parts = attempt((type(error), error.args, vars(error))) or attempt(
        (type(error), error.args, {})
    )
    return pickling.dumps((attempt(error), parts))
