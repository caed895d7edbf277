"""What a caller can catch. Each class means one thing."""

from __future__ import annotations


class PipelineError(Exception):
    """The base of every error that pipeactor reports about a running program."""


class RankError(PipelineError):
    """An error that one rank answers for."""

    def __init__(self, message: str, *, rank: int | None = None, stage: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.stage = stage


class StageError(RankError):
    """User code raised in a stage. The original exception is the `__cause__`.

    `layer` is the index of the layer that raised, or None if no single layer did.
    """

    def __init__(
        self,
        message: str,
        *,
        rank: int | None = None,
        stage: int | None = None,
        layer: int | None = None,
    ) -> None:
        super().__init__(message, rank=rank, stage=stage)
        self.layer = layer


class StageLost(RankError):
    """A process died, froze or became unreachable.

    `exit_code` is negative for a signal and None if unknown; `stderr` holds the last lines.
    """

    def __init__(
        self,
        message: str,
        *,
        rank: int | None = None,
        stage: int | None = None,
        exit_code: int | None = None,
        stderr: str = "",
    ) -> None:
        super().__init__(message, rank=rank, stage=stage)
        self.exit_code = exit_code
        self.stderr = stderr


class StageTimeout(RankError, TimeoutError):
    """`timeout` or `start_timeout` passed. `rank` is the one that held the work."""


class PipelineClosed(PipelineError):
    """The pipeline was used before it started or after it closed."""


class CheckpointError(PipelineError):
    """A checkpoint is missing, damaged or for another model."""


class MismatchError(PipelineError, ValueError):
    """The ranks of a group disagree about a collective."""


class StageValueError(StageError, ValueError):
    """A wrong argument that only a stage could notice."""


class StageTypeError(StageError, TypeError):
    """An argument of the wrong type that only a stage could notice."""
