"""The Ray actor of one rank.

The stage is its child, not itself: a Ray worker has imported JAX before its environment can be set,
and reports neither exit codes nor last words.
"""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence

import ray

from pipeactor.launch import environment, tpu
from pipeactor.launch.base import ExitInfo
from pipeactor.launch.process import StageProcess
from pipeactor.transport.sockets import addresses


class Supervisor:
    """Starts a rank's process on its node, and reports its output and its end."""

    _process: StageProcess

    def __init__(self) -> None:
        self._lines: list[tuple[int, str]] = []
        self._ended = False
        self._changed = asyncio.Event()

    async def address(self, coordinator: str) -> str:
        """Where the stage will listen."""
        return addresses.route_to(addresses.split_address(coordinator)[0])

    async def gpus(self) -> tuple[str, tuple[str, ...]]:
        """This node's id, and the GPUs that Ray has assigned, by the names that CUDA takes."""
        return ray.get_runtime_context().get_node_id(), _accelerators("GPU")

    async def start(
        self,
        rank: int,
        coordinator: str,
        env: Mapping[str, str],
        platform: str,
        assignment: environment.Assignment,
        token: str,
        callers_path: Sequence[str],
        owns_chips: bool,
    ) -> None:
        """Ray has set this process's visible accelerators, and put the job's code on its path."""
        if environment.chosen_platform({**os.environ, **env}, platform) != "cpu":
            assignment = assignment._replace(threads=None)
        if owns_chips:
            assignment = await asyncio.to_thread(_with_chips, assignment, _accelerators("TPU"))
        path = [*map(os.path.abspath, sys.path), *filter(os.path.exists, callers_path)]
        loop = asyncio.get_running_loop()

        def on_line(stream: int, line: str) -> None:
            loop.call_soon_threadsafe(self._note, (stream, line))

        def on_exit() -> None:
            loop.call_soon_threadsafe(self._note, None)

        env = environment.worker_environment(os.environ, env, platform, assignment, token, path)
        self._process = StageProcess(rank, coordinator, env, on_line, on_exit, tied=True)

    def _note(self, line: tuple[int, str] | None) -> None:
        if line is None:
            self._ended = True
        else:
            self._lines.append(line)
        self._changed.set()

    async def news(self) -> tuple[list[tuple[int, str]], ExitInfo | None]:
        """Waits for new (stream, line) pairs, or for the stage's end."""
        await self._changed.wait()
        self._changed.clear()
        lines, self._lines = self._lines, []
        return lines, self._process.exit_info() if self._ended else None

    async def kill(self) -> None:
        if hasattr(self, "_process"):
            self._process.kill()


def _accelerators(kind: str) -> tuple[str, ...]:
    return tuple(sorted(ray.get_runtime_context().get_accelerator_ids()[kind]))


def _with_chips(assignment: environment.Assignment, ids: Sequence[str]) -> environment.Assignment:
    """Ray sets no variables for a whole host, which would then wait for the rest of its slice."""
    here, host = ray.get_runtime_context().get_node_id(), tpu.find_host()
    total = next(node["Resources"]["TPU"] for node in ray.nodes() if node["NodeID"] == here)
    chips = host.own_chips(ids, total, int(os.environ.get("RAY_TPU_RESOURCE_PER_CHIP", 1)))
    (port,) = tpu.free_ports(1)
    return assignment._replace(chips=chips, chip_bounds=host.bounds(len(chips)), chip_port=port)
