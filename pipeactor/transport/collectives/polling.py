"""How a rank program waits for the small messages of its collectives."""

from __future__ import annotations

import asyncio
import time

from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.communicator import Communicator
from pipeactor.transport.mailbox import Key
from pipeactor.transport.sockets.datagrams import DatagramInbox

_MILLISECONDS = 1
_TURN_SECONDS = 0.005


class Poller:
    """Lives on the rank program's loop, and reads the datagrams of the ranks on its host.

    Suspending and resuming take longer than such a message does. So a program that has only one
    task first blocks for a moment, and gives its loop a turn now and then, for timers and
    cancellation.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._inbox: DatagramInbox | None = None
        self._may_block_until = 0.0

    async def receive(self, key: Key) -> Payload:
        """The message, which nobody else may be waiting for."""
        comm = self._comm
        if comm.channel.on_one_host:
            inbox = comm.channel.waiter(key.source)
            assert isinstance(inbox, DatagramInbox)
            if self._inbox is None:
                self._inbox = inbox
                asyncio.get_running_loop().add_reader(inbox.fd, inbox.drain)
            if time.monotonic() > self._may_block_until:
                await asyncio.sleep(0)
                self._may_block_until = time.monotonic() + _TURN_SECONDS
            if (payload := self._take_soon(key, inbox)) is not None:
                return payload
        return await comm.mailbox.receive(key)

    def _take_soon(self, key: Key, inbox: DatagramInbox) -> Payload | None:
        mailbox = self._comm.mailbox
        while (payload := mailbox.poll(key, inbox.wake)) is None:
            if not (inbox.wait(0) or (len(asyncio.all_tasks()) == 1 and inbox.wait(_MILLISECONDS))):
                mailbox.stop_waking(key, inbox.wake)
                break
        return payload
