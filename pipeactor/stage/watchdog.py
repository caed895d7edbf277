"""Ends a rank when its caller is gone.

The main one is a silent connection to the caller. It has no heartbeat: a caller that is suspended
or busy is not gone. TCP keep-alives, which the caller's kernel answers, notice a vanished host.
"""

from __future__ import annotations

import asyncio
import ctypes
import fcntl
import os
import signal
import sys
from collections.abc import Callable

import zmq

from pipeactor.transport.sockets.auth import SocketAuth
from pipeactor.transport.sockets.monitor import Monitor

_REFUSALS_BELIEVED = 3
_LAST_WORDS_SECONDS = 0.2
_PARENT_CHECK_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1
_GONE = "the program that started this stage is gone"


class ParentWatchdog:
    """Calls `on_end(reason)` if the caller refuses the handshake, or later goes away."""

    def __init__(
        self,
        context: zmq.Context,
        auth: SocketAuth,
        coordinator: str,
        on_connected: Callable[[], None],
        on_end: Callable[[str], None],
    ) -> None:
        self._coordinator, self._on_connected, self._on_end = coordinator, on_connected, on_end
        self._socket = socket = context.socket(zmq.PUSH)
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 15
        socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 5, 9
        self._monitor = Monitor(socket)
        self._fd = -1
        self.connected = False
        self._refusals = 0
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._monitor.fd, self._read)
        self._loop.call_soon(self._read)
        auth.connect(socket, coordinator)

    def _read(self) -> None:
        for event, value in self._monitor.events():
            if self.connected:
                if event == zmq.EVENT_DISCONNECTED:
                    self._fd = -1
                    self.report(_GONE)
            elif event == zmq.EVENT_CONNECTED:
                self._fd = value
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.connected = True
                self._on_connected()
            elif event == zmq.EVENT_DISCONNECTED:
                self._refusals += 1
                if self._refusals == _REFUSALS_BELIEVED:
                    self.report(
                        f"the coordinator at {self._coordinator.removeprefix('tcp://')} refused "
                        "the handshake: it has another token (see PIPEACTOR_TOKEN), or it is not "
                        "a pipeactor program"
                    )

    def report(self, reason: str) -> None:
        """End the rank in a moment, since a `Shutdown` may be on its way on another connection."""
        self._loop.call_later(_LAST_WORDS_SECONDS, self._on_end, reason)

    def watch_parent(self, pid: int, *, tied: bool = False) -> None:
        """Watch the process too, since a child that it forks would keep the connection open.

        If `tied`, the kernel kills this process with it, even if it is stopped or holds the GIL.
        """
        if tied and sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != pid:
            self._on_end(_GONE)
        self._loop.call_later(_PARENT_CHECK_SECONDS, self.watch_parent, pid)

    def end_process_with_caller(self) -> None:
        """Have the kernel end this process 3 s after the line drops, even if the GIL is held.

        The drop raises SIGQUIT, whose number is 3 and whose handler is libc's `alarm`. So does any
        byte on the line, and the kernel may signal the handshake's after they have been read:
        call this only once a later message of the caller's has come.
        """
        if sys.platform != "linux" or self._fd < 0:
            return
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGQUIT, libc.alarm)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        fcntl.fcntl(self._fd, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._fd, fcntl.F_SETSIG, signal.SIGQUIT)
        fcntl.fcntl(self._fd, fcntl.F_SETFL, fcntl.fcntl(self._fd, fcntl.F_GETFL) | os.O_ASYNC)

    def close(self) -> None:
        self._loop.remove_reader(self._monitor.fd)
        self._monitor.close()
        self._socket.close(0)
