"""The `InProcess` launcher, which runs every rank as threads of the caller's process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from pipeactor.compute import memory
from pipeactor.core.topology import Topology
from pipeactor.launch import resources
from pipeactor.launch.base import Fleet, Launcher
from pipeactor.launch.folder import PrivateFolder
from pipeactor.launch.waiting import until
from pipeactor.stage.server import RankServer
from pipeactor.transport.sockets import token
from pipeactor.transport.sockets.auth import SocketAuth

_END_SECONDS = 3.5


@dataclass(frozen=True)
class InProcess(Launcher):
    """Runs the same actors and channels inside this process, for debugging and quick tests.

    >>> Pipeline(layers, stages=2, launcher=InProcess())

    Layers are not pickled, so breakpoints and closures work. Inputs and results still travel.
    """

    async def _open(self, topology: Topology, devices: int) -> Fleet:
        if topology.shards > 1:
            raise ValueError("shards > 1 needs a process for each; with InProcess use devices=")
        return _InProcessFleet()

    def _default_ranks(self, devices: int) -> int:
        return resources.detect(os.environ, None).room(devices)

    def _expected(self, devices: int) -> tuple[float, str]:
        device = jax.local_devices()[0]
        return memory.usable_bytes(device, devices), device.platform


class _ActorThread(threading.Thread):
    def __init__(self, make: Callable[[], RankServer], on_crash: Callable[[], None]) -> None:
        super().__init__(name="pipeactor-actor", daemon=True)
        self._make, self._on_crash = make, on_crash
        self._loop = asyncio.new_event_loop()
        self._unwanted = asyncio.Event()

    def run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        except BaseException:
            self._on_crash()
            raise

    async def _serve(self) -> None:
        server = self._make()
        watcher = asyncio.create_task(self._unwanted.wait())
        watcher.add_done_callback(lambda _: server.end(""))
        await server.serve()

    def end(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has ended already
            self._loop.call_soon_threadsafe(self._unwanted.set)


class _InProcessFleet(Fleet):
    def __init__(self) -> None:
        self._folder = PrivateFolder()
        self.auth = SocketAuth(token.fresh(), folder=self._folder.path)
        self.shelf: dict[int, Any] = {}
        self._threads: dict[int, _ActorThread] = {}

    async def start(self, ranks: Sequence[int], coordinator: str) -> None:
        await self._end([self._threads[rank] for rank in ranks if rank in self._threads])
        for rank in ranks:
            self._start(rank, coordinator)

    def _start(self, rank: int, coordinator: str) -> None:
        self._threads[rank] = _ActorThread(
            lambda: RankServer(rank, self.auth, coordinator, shelf=self.shelf),
            lambda: self.on_exit(rank),
        )
        self._threads[rank].start()

    async def resize(
        self, topology: Topology, moves: Mapping[int, int], gone: Sequence[int]
    ) -> None:
        await self._end(list(self._threads.values()))
        self._threads.clear()
        self.shelf.clear()

    async def close(self, grace: float) -> None:
        try:
            await self._end(list(self._threads.values()))
        finally:
            self.shelf.clear()
            self._folder.remove()

    async def _end(self, threads: Sequence[_ActorThread]) -> None:
        for thread in threads:
            thread.end()
        await until(lambda: not any(thread.is_alive() for thread in threads), _END_SECONDS)
