"""The faults. Signals go only to this process's own children, which are the stages."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import random
from collections import Counter
from pathlib import Path

import psutil

from scripts.fault_harness import model
from scripts.fault_harness.workload import Workload

HEARTBEAT_SECONDS = 2.0
_ROUND = (
    *("kill", "freeze briefly", "raise", "cancel", "freeze until replaced"),
    *("kill", "freeze briefly", "raise", "cancel", "cancel"),
    *("kill", "freeze briefly", "raise", "cancel", "kill during a recovery"),
    *("kill", "freeze briefly", "raise", "cancel", "raise"),
)
_LONGEST_CALM_SECONDS = 0.25
_RECOVERY_SECONDS = 4.0
_POLL_SECONDS = 0.01


class Injector(logging.Handler):
    """It listens to the log, where each restart has one line.

    It strikes only while there are at least `fewest` stages.
    """

    def __init__(self, workload: Workload, folder: Path, rng: random.Random, fewest: int) -> None:
        super().__init__()
        self._fewest = fewest
        self._workload, self._folder, self._rng = workload, folder, rng
        self.injected: Counter[str] = Counter()
        self.restarts = self.shrinks = 0
        self.processes: set[psutil.Process] = set()

    def emit(self, record: logging.LogRecord) -> None:
        self.restarts += "restarting it" in record.getMessage()
        self.shrinks += "going on with" in record.getMessage()

    def plan(self, count: int) -> list[str]:
        """Five or more faults are of every kind but the second kill, which needs fifteen."""
        faults = [_ROUND[index % len(_ROUND)] for index in range(count)]
        self._rng.shuffle(faults)
        if "kill during a recovery" in faults:
            later = [fault for fault in faults if fault == "kill during a recovery"]
            faults = [fault for fault in faults if fault not in later]
            kills = [index for index, fault in enumerate(faults) if fault == "kill"]
            for index in sorted(self._rng.sample(kills, len(later)), reverse=True):
                faults.insert(index + 1, later.pop())
        return faults

    async def inject(self, fault: str) -> None:
        if fault == "kill during a recovery":
            # Early enough for the replacement to be starting, loading, restoring or replaying.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.progress(), self._rng.uniform(0, _RECOVERY_SECONDS))
        else:
            await self.progress()
            await asyncio.sleep(self._rng.uniform(0, _LONGEST_CALM_SECONDS))
        if fault == "raise":
            await self._raise()
        elif fault == "cancel":
            while not (self._workload.current and self._workload.current.cancel()):
                await asyncio.sleep(0)
        else:
            await self._signal(fault)
        self.injected[fault] += 1

    async def progress(self) -> None:
        self._workload.progress.clear()
        await self._workload.progress.wait()

    async def _raise(self) -> None:
        wire = model.tripwire(self._folder, self._rng.randrange(model.BLOCKS))
        wire.touch()
        while wire.exists():
            await asyncio.sleep(_POLL_SECONDS)

    async def _signal(self, fault: str) -> None:
        choice, pause = self._rng.random(), self._rng.uniform(0.05, HEARTBEAT_SECONDS / 4)
        while len(stages := self.stages()) < self._fewest:
            await asyncio.sleep(_POLL_SECONDS)
        victim = stages[int(choice * len(stages))]
        with contextlib.suppress(psutil.NoSuchProcess):
            if fault.startswith("kill"):
                victim.kill()
            else:
                victim.suspend()
            try:
                if fault == "freeze briefly":
                    await asyncio.sleep(pause)
                while fault != "freeze briefly" and is_running(victim):
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                victim.resume()

    def stages(self) -> list[psutil.Process]:
        running = [child for child in psutil.Process().children() if is_running(child)]
        self.processes.update(running)
        return sorted(running, key=lambda child: child.pid)


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
