"""The `Local` launcher, which starts one child process for each rank."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pipeactor.compute import memory
from pipeactor.core.topology import Topology
from pipeactor.launch import assignment, caller, environment, output, resources, tpu
from pipeactor.launch.base import ExitInfo, Fleet, Launcher
from pipeactor.launch.environment import Assignment
from pipeactor.launch.folder import PrivateFolder
from pipeactor.launch.preloading import Preloaded
from pipeactor.launch.process import StageProcess
from pipeactor.launch.waiting import until
from pipeactor.transport.sockets import token
from pipeactor.transport.sockets.auth import SocketAuth

_EXIT_CODE_SECONDS = 0.4
_KILL_SECONDS = 2.0
_MOST_RANKS_PRELOADED = 256  # the cut has not yet checked the number of stages


@dataclass(frozen=True)
class Local(Launcher):
    """Starts one child process per rank on this machine. Nothing forks or imports your script.

    >>> Pipeline(layers, launcher=Local(platform="cpu", env={"OMP_NUM_THREADS": "1"}))

    Args:
        platform: "cpu", "gpu" or "tpu", unless JAX_PLATFORMS is set. By default JAX chooses.
            Each rank gets its own accelerators, or else its share of the cores.
        env: Environment variables for the ranks, on top of this process's own.
    """

    platform: str | None = None
    env: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        environment.check_platform(self.platform)
        object.__setattr__(self, "env", environment.checked_env(self.env))

    async def _open(self, topology: Topology, devices: int) -> Fleet:
        return _LocalFleet(self, topology, devices, await asyncio.to_thread(self._hardware))

    def _preload(self, topology: Topology, devices: int) -> Callable[[], None]:
        hardware = self._hardware()
        # A TPU rank's environment names ports, which are chosen at the start.
        if hardware.chips or topology.size > _MOST_RANKS_PRELOADED:
            return lambda: None
        try:
            assignments = assignment.assign(hardware, topology, devices)
            return Preloaded(
                (
                    self._environment(os.environ, each, "", _import_path()),
                    assignment.cores_of(hardware, rank, len(assignments)),
                )
                for rank, each in enumerate(assignments[: os.cpu_count()])
            ).close
        except (ValueError, OSError):  # the start will meet it again, and raise it
            return lambda: None

    def _environment(
        self, inherited: Mapping[str, str], own: Assignment, token: str, import_path: list[str]
    ) -> dict[str, str]:
        return environment.worker_environment(
            inherited, self.env or {}, self.platform, own, token, import_path
        )

    def _default_ranks(self, devices: int) -> int:
        return self._hardware().room(devices)

    def _expected(self, devices: int) -> tuple[float, str]:
        platform = self._hardware().platform
        return memory.share_of_host(devices) if platform == "cpu" else math.inf, platform

    def _uses_accelerators(self) -> bool:
        return self._hardware().platform != "cpu"

    def _hardware(self) -> resources.Hardware:
        return resources.detect({**os.environ, **(self.env or {})}, self.platform)


def _import_path() -> list[str]:
    """The ranks import what the caller can, such as the modules beside its script."""
    return [os.path.abspath(folder) for folder in sys.path]


class _LocalFleet(Fleet):
    def __init__(
        self, launcher: Local, topology: Topology, devices: int, hardware: resources.Hardware
    ) -> None:
        if hardware.platform == "tpu":
            caller.require_no_chips()
        self._launcher, self._hardware, self._devices = launcher, hardware, devices
        self._all_hardware = hardware
        self._assignments = assignment.assign(hardware, topology, devices)
        # Kept, so that a replacement starts as the first did, whatever the caller changes.
        self._inherited = dict(os.environ)
        self._import_path = _import_path()
        self._folder = PrivateFolder()
        self.auth = SocketAuth(token.fresh(), folder=self._folder.path)
        self._processes: dict[int, StageProcess] = {}
        self._launches: dict[int, object] = {}
        self._ending: list[StageProcess] = []
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._folder.remove)
        if hardware.platform != "cpu":
            caller.warn_if_on_accelerator()
            self._cleanup.enter_context(caller.on_cpu())

    async def start(self, ranks: Sequence[int], coordinator: str) -> None:
        for rank in ranks:
            self._launches.pop(rank, None)
        await self._end([self._processes.pop(r) for r in ranks if r in self._processes], 0.0)
        if self._hardware.chips:
            for rank, port in zip(ranks, tpu.free_ports(len(ranks)), strict=True):
                self._assignments[rank] = self._assignments[rank]._replace(chip_port=port)
        for rank in ranks:
            self._start(rank, coordinator)

    def _start(self, rank: int, coordinator: str) -> None:
        launch = self._launches[rank] = object()

        def on_exit() -> None:
            if self._launches.get(rank) is launch:  # else it was we who ended it
                self.on_exit(rank)

        env = self._launcher._environment(
            self._inherited, self._assignments[rank], self.auth.token, self._import_path
        )
        cores = assignment.cores_of(self._hardware, rank, len(self._assignments))
        show = functools.partial(output.show, rank)
        self._processes[rank] = StageProcess(
            rank, coordinator, env, show, on_exit, cores, child=Preloaded.take(env, cores)
        )

    async def resize(
        self, topology: Topology, moves: Mapping[int, int], gone: Sequence[int]
    ) -> None:
        self._launches.clear()
        processes, self._processes = list(self._processes.values()), {}
        await self._end(processes, 0.0)
        grows = topology.size > len(self._assignments) and not gone  # so the user has mended it
        hardware = assignment.without(self._hardware, self._assignments, gone)
        hardware = self._all_hardware if grows else hardware
        self._assignments = assignment.assign(hardware, topology, self._devices)
        self._hardware = hardware

    async def exit_info(self, rank: int) -> ExitInfo:
        if (process := self._processes.get(rank)) is None:
            return ExitInfo()
        await until(lambda: not process.running, _EXIT_CODE_SECONDS)
        return process.exit_info()

    async def close(self, grace: float) -> None:
        self._launches.clear()
        processes, self._processes = list(self._processes.values()), {}
        with self._cleanup:
            await self._end(processes, grace)

    async def _end(self, processes: Sequence[StageProcess], grace: float) -> None:
        self._ending = ending = [*(p for p in self._ending if p.running), *processes]
        try:
            await until(lambda: not any(process.running for process in ending), grace)
        finally:
            for process in ending:
                process.kill()
        await until(lambda: not any(process.running for process in ending), _KILL_SECONDS)
