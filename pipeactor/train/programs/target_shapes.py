"""Guessing the targets of an example that has none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeactor.compute.programs import CompileContext, DryRun
from pipeactor.compute.segments import Call, Segment
from pipeactor.core import signature
from pipeactor.core.signature import Abstract
from pipeactor.core.trees import Flat
from pipeactor.frontend.objective import Objective, guess_targets
from pipeactor.plan.profile import ChunkProfile
from pipeactor.train.programs.chunk import ChunkProbe, Microbatch, TrainingChunk


class TargetGuesser:
    """Stands in for the chunk with the loss, and gives it targets that fit the shapes of its y.

    If the loss takes none of the usual targets, the chunk is `left_out`.
    """

    def __init__(
        self,
        chunk: TrainingChunk,
        segments: Sequence[Segment],
        context: CompileContext,
        objective: Objective,
    ) -> None:
        self._chunk, self._segments, self._context = chunk, segments, context
        self._objective = objective
        self._guesses: dict[signature.Signature, Flat | None] = {}
        self.left_out = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chunk, name)

    def forward(
        self, x: Flat, active: tuple[int, ...], call: Call, targets: Any, *more: Any
    ) -> tuple[Flat, Microbatch | None]:
        if (guessed := self._targets_for(x, call)) is None:
            self.left_out = True
            return x, None
        if call.stack > 1:
            leaves = [
                replace(a, shape=(call.stack, *a.shape)) if type(a) is Abstract else a
                for a in guessed.leaves
            ]
            guessed = Flat(guessed.skeleton, leaves)
        return self._chunk.forward(x, active, call, (guessed, targets[1]), *more)

    def probe(self, x: Flat, active: Sequence[int], call: Call, targets: Any) -> ChunkProbe:
        if (guessed := self._targets_for(x, call)) is None:
            return ChunkProbe(x, (), ChunkProfile(stackable=False))
        return self._chunk.probe(x, active, call, (guessed, targets[1]))

    def _targets_for(self, x: Flat, call: Call) -> Flat | None:
        """For one microbatch."""
        layout = signature.split(x)[0]
        if call.stack > 1:
            layout = layout.unstacked()
            x = layout.fill(map(signature.abstract, layout.shapes()))
            if call.key is not None:
                call = call._replace(key=Abstract((), call.key.dtype, False))
        if layout not in self._guesses:
            call = call._replace(states=dict(call.states), dry_run=DryRun())
            for segment in self._segments:
                x = segment(x, call)
            with self._context.placement.tracing():
                self._guesses[layout] = guess_targets(self._objective, x)
        return self._guesses[layout]
