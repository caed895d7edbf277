"""Explains why a rank has ended, from its exit status and its last output."""

from __future__ import annotations

import signal
from collections import defaultdict, deque

from pipeactor.core.topology import Topology
from pipeactor.errors import StageLost
from pipeactor.launch import output
from pipeactor.launch.base import Fleet
from pipeactor.launch.process import STDERR_LINES
from pipeactor.protocol.messages import Output


class Supervision:
    """Keeps the last lines that each rank has forwarded, for launchers that cannot read them."""

    def __init__(self, topology: Topology, fleet: Fleet) -> None:
        self._topology, self._fleet = topology, fleet
        self._stderr: dict[int, deque[str]] = defaultdict(lambda: deque(maxlen=STDERR_LINES))

    def on_output(self, rank: int, record: Output) -> None:
        if record.stream == output.STDERR:
            self._stderr[rank].append(record.line)
        if record.show:
            output.show(rank, record.stream, record.line)

    def forget(self, rank: int) -> None:
        self._stderr.pop(rank, None)

    async def diagnose(self, rank: int, reason: str) -> StageLost:
        code, captured = await self._fleet.exit_info(rank)
        if code is not None and code >= 0:
            reason = f"its process ended with exit code {code}"
        elif code is not None:
            known = -code in signal.Signals.__members__.values()
            name = signal.Signals(-code).name if known else ""
            reason = f"its process was killed by signal {-code} {name}".rstrip()
        stderr = "\n".join(captured or self._stderr.get(rank, ()))
        message = f"{self._topology.describe(rank)} is lost: {reason}"
        if stderr:
            message += f"\n\nIts last lines of stderr:\n{stderr}"
        stage = self._topology.coords(rank)[0]
        return StageLost(message, rank=rank, stage=stage, exit_code=code, stderr=stderr)
