"""The interfaces of a launcher, and of the ranks that it has started."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeactor.core.topology import CALLER, Topology
from pipeactor.errors import PipelineError
from pipeactor.launch import caller
from pipeactor.protocol.messages import RECORDS
from pipeactor.transport.channel import Channel, OnLost, OnMessage
from pipeactor.transport.sockets.auth import SocketAuth
from pipeactor.transport.sockets.channel import SocketChannel


class ExitInfo(NamedTuple):
    """How a process ended. `exit_code` is negative for a signal, and None if unknown."""

    exit_code: int | None = None
    stderr: Sequence[str] = ()


class Fleet(abc.ABC):
    """The processes of one pipeline or `spawn`.

    Attributes:
        auth, port: Where the caller listens.
        shelf: If the ranks share the caller's process, objects are put here instead of pickled.
        starts_ranks: False if someone else does. The ranks that stay in a resize then rejoin.
        on_exit: Set by the caller. Call it, from any thread, when a rank's process ends by itself.
    """

    auth: SocketAuth
    port = 0
    starts_ranks = True
    shelf: dict[int, Any] | None = None
    on_exit: Callable[[int], None]

    @property
    def on_one_host(self) -> bool:
        return self.auth.folder is not None

    def open_channel(self, on_message: OnMessage, on_lost: OnLost) -> Channel:
        """The caller's end of the network that these ranks are on."""
        return SocketChannel(self.auth, RECORDS, CALLER, on_message, on_lost, self.port)

    @abc.abstractmethod
    async def start(self, ranks: Sequence[int], coordinator: str) -> None:
        """Start these ranks, after ending any that ran under their numbers before."""

    @abc.abstractmethod
    async def resize(
        self, topology: Topology, moves: Mapping[int, int], gone: Sequence[int]
    ) -> None:
        """End all ranks, and prepare to start those of `topology`.

        `moves` has the new rank for each old one whose place is kept. Those of `gone` are avoided.
        """

    async def exit_info(self, rank: int) -> ExitInfo:
        """What is known about a lost rank, within half a second."""
        return ExitInfo()

    @abc.abstractmethod
    async def close(self, grace: float) -> None:
        """Give the ranks `grace` seconds to leave, end those that remain, and free everything."""


class Launcher(abc.ABC):
    """A description of how to start ranks. One launcher can serve many pipelines."""

    @abc.abstractmethod
    async def _open(self, topology: Topology, devices: int) -> Fleet: ...

    def _default_ranks(self, devices: int) -> int | None:
        """How many ranks there is room for, or None if the user has to say."""
        return None

    def _expected(self, devices: int) -> tuple[float, str]:
        """The bytes that each of that many devices will report, if known, and their platform."""
        return math.inf, "cpu"

    def _preload(self, topology: Topology, devices: int) -> Callable[[], None]:
        """Begin whatever can go ahead of `_open`. Gives what ends all that was then not used."""
        return lambda: None

    def _uses_accelerators(self) -> bool:
        """Whether it starts processes that may take accelerators of the caller's host."""
        return False

    def _sparing_accelerators(self) -> contextlib.AbstractContextManager[None]:
        """A block in which the caller's JAX leaves alone what the ranks will need."""
        return caller.on_cpu() if self._uses_accelerators() else contextlib.nullcontext()

    def _explain_failed_start(self, error: BaseException) -> None:
        """A rank that got no device, or too little memory, cannot tell that the caller has it."""
        message = caller.held_accelerator() if isinstance(error, PipelineError) else None
        if message and message not in str(error) and self._uses_accelerators():
            error.add_note(f"It may be because {message}")
