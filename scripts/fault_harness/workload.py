"""What a program does with its trainer, with a record of every result that it was given."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pipeactor as pa
from scripts.fault_harness import model

Observation = tuple[int, str, np.ndarray]
"""The step count before an operation, the operation, and all the numbers of its result."""

_WEIGHTS = {"step": 60, "calls": 30, "params": 8, "reload": 1, "background reload": 2}
_ROUNDING = 1e-3


class Workload:
    """With `stages`, it asks for that many again whenever the trainer has fewer."""

    def __init__(self, trainer: pa.Trainer, folder: Path, stages: int | None = None) -> None:
        self.trainer, self._folder, self._stages = trainer, folder / "checkpoint", stages
        self.resizes = 0
        self.observations: list[Observation] = []
        self.surprises: list[str] = []
        self.current: asyncio.Task[None] | None = None
        self.progress = asyncio.Event()
        """Set by each operation that succeeds."""
        self.stopping = False
        self._operations: dict[str, Callable[[int], Awaitable[Any]]] = {
            "step": self._step,
            "calls": self._calls,
            "params": lambda _: trainer.params(),
            "reload": self._reload,
            "background reload": self._background_reload,
        }

    async def run(self, rng: random.Random) -> None:
        """Random operations, one at a time, until `stopping` is set."""
        while not self.stopping:
            (name,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
            resizes = self._stages and rng.random() < (0.3 if self._is_short() else 0.02)
            operation = self._resize() if resizes else self.observe(name)
            self.current = task = asyncio.create_task(operation)
            try:
                await asyncio.wait([task])
            finally:
                task.cancel()
            if task.cancelled():
                continue
            error = task.exception()
            if isinstance(error, pa.StageLost):  # it is final
                raise error
            if error and not (isinstance(error, pa.StageError) and model.INJECTED in str(error)):
                self.surprises.append(f"{name} raised {error!r}")

    def _is_short(self) -> bool:
        return len(self.trainer.workers) != self._stages

    async def _resize(self) -> None:
        assert self._stages is not None
        self.resizes += 1
        await self.trainer.resize(self._stages - (not self._is_short()))

    async def observe(self, name: str) -> None:
        step = self.trainer.step_count
        result = await self._operations[name](step)
        self.observations.append((step, name, numbers(result)))
        self.progress.set()

    async def _step(self, step: int) -> Any:
        result = await self.trainer.step(*model.batch(step))
        return result.loss, result.grad_norm, result.step

    async def _calls(self, step: int) -> Any:
        calls = map(self.trainer, np.split(model.batch(step)[0], 2))
        outputs = await asyncio.gather(*calls, return_exceptions=True)
        for output in outputs:
            if isinstance(output, BaseException):
                raise output
        return outputs

    async def _reload(self, step: int) -> Any:
        await self.trainer.save(self._folder, step)
        return await self.trainer.restore(self._folder), self.trainer.step_count

    async def _background_reload(self, step: int) -> Any:
        await self.trainer.save(self._folder, step, wait=False)
        await self._calls(step)
        await self.trainer.saved()
        return await self.trainer.restore(self._folder), self.trainer.step_count

    async def disagreements(self, others: list[Observation], *, exact: bool = True) -> list[str]:
        """Do the same operations at the same steps, and name those that gave other results."""
        expected: dict[tuple[int, str], np.ndarray] = {}
        tolerance = 0.0 if exact else _ROUNDING
        wrong = []
        for step, name, seen in sorted(others, key=lambda other: (other[0], other[1] == "step")):
            while self.trainer.step_count < step:
                await self.observe("step")
            if (step, name) not in expected:
                await self.observe(name)
                expected[step, name] = self.observations[-1][2]
            if not np.allclose(seen, expected[step, name], tolerance, tolerance):
                wrong.append(f"{name} at step {step} differs from the undisturbed run's")
        return wrong


def numbers(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.float64)
