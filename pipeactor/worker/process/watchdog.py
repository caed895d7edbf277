"""A silent connection to the caller, whose end tells a rank that nobody needs it any more.

It has no heartbeat: a caller that is suspended or busy is not gone. TCP keep-alives, which the
caller's kernel answers, notice a host that has vanished.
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


class ParentWatchdog:
    """`on_end(reason)` is called if the caller refuses the handshake, or later goes away."""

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
                    self._on_end("the program that started this stage is gone")
            elif event == zmq.EVENT_CONNECTED:
                self._fd = value
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.connected = True
                self._on_connected()
            elif event == zmq.EVENT_DISCONNECTED:
                self._refusals += 1
                if self._refusals == _REFUSALS_BELIEVED:
                    self._on_end(
                        f"the coordinator at {self._coordinator.removeprefix('tcp://')} refused "
                        "the handshake: it has another token (see PIPEACTOR_TOKEN), or it is not "
                        "a pipeactor program"
                    )

    def end_process_with_it(self) -> None:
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
