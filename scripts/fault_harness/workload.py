"""What a program does with its trainer, with a digest of every result that it was given."""

from __future__ import annotations

import asyncio
import hashlib
import random
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pipeactor as pa
from scripts.fault_harness import model

Observation = tuple[int, str, str]
"""The step count before an operation, the operation, and the digest of its result."""


class Workload:
    def __init__(self, trainer: pa.Trainer, folder: Path) -> None:
        self.trainer, self._folder = trainer, folder / "checkpoint"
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
        }

    async def run(self, rng: random.Random) -> None:
        """Random operations, one at a time, until `stopping` is set."""
        while not self.stopping:
            (name,) = rng.choices(list(self._operations), weights=(60, 30, 8, 2))
            self.current = task = asyncio.create_task(self.observe(name))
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

    async def observe(self, name: str) -> None:
        step = self.trainer.step_count
        result = await self._operations[name](step)
        self.observations.append((step, name, digest(result)))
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

    async def disagreements(self, others: list[Observation]) -> list[str]:
        """Do the same operations at the same steps, and name those that gave other bits."""
        expected: dict[tuple[int, str], str] = {}
        wrong = []
        for step, name, seen in sorted(others, key=lambda other: (other[0], other[1] == "step")):
            while self.trainer.step_count < step:
                await self.observe("step")
            if (step, name) not in expected:
                await self.observe(name)
                expected[step, name] = self.observations[-1][2]
            if seen != expected[step, name]:
                wrong.append(f"{name} at step {step} differs from the undisturbed run's")
        return wrong


def digest(tree: Any) -> str:
    data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
    return hashlib.sha256(data).hexdigest()
