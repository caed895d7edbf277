"""The channel over ZeroMQ, with large arrays pulled beside it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import secrets
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import zmq

from pipeactor.core.compat import UnsupportedJaxError
from pipeactor.core.topology import CALLER
from pipeactor.transport.channel import OnLost, OnMessage, Peer
from pipeactor.transport.codec.mesh import StageMesh
from pipeactor.transport.codec.payload import Payload
from pipeactor.transport.codec.wire import Codec, MalformedError, Message
from pipeactor.transport.mailbox import AbandonedError
from pipeactor.transport.pulls import bulk
from pipeactor.transport.records import Ack, Bundle, Invite
from pipeactor.transport.sockets.auth import SocketAuth
from pipeactor.transport.sockets.datagrams import DatagramInbox, DatagramLink
from pipeactor.transport.sockets.direct_inbox import DirectInbox
from pipeactor.transport.sockets.link import Link

logger = logging.getLogger("pipeactor")

_MESSAGES_PER_TURN = 256
_BUNDLED_BYTES = 16 << 10
_EVENTS = int(zmq.EVENTS)


class SocketChannel:
    """A `Channel` with one inbox, and a link to each peer that is opened at the first send.

    `on_message` gets a message once its bulk is in place: on the loop, on a thread that waited for
    the pull, or on the thread that reads the direct inbox. `on_lost` runs on the loop.
    """

    def __init__(
        self,
        auth: SocketAuth,
        records: Sequence[type[Any]],
        rank: int,
        on_message: OnMessage,
        on_lost: OnLost,
        port: int = 0,
    ) -> None:
        self.auth, self.rank, self.generation = auth, rank, 0
        self.heartbeat_timeout = 10.0
        self.inline_bytes, self.spin_seconds = 0, 0.0
        self.on_send: Callable[[int, Message], None] | None = None
        self.on_one_host = auth.folder is not None
        self.direct_inbox: DirectInbox | DatagramInbox | None = None
        self.codec = Codec(records, auth.auth_tag)
        self.bulk = bulk.BulkTransport(auth, self._on_pulled, on_lost, self.send)
        self._on_message, self._on_lost = on_message, on_lost
        self._loop = asyncio.get_running_loop()
        self._peers: dict[int, Peer] = {}
        self._links: dict[int, Link] = {}
        self._direct_links: dict[int, Link | DatagramLink] = {}
        self._bundles: dict[int, list[bytes]] = {}
        self._invited = {rank} if self.on_one_host else {rank, CALLER}
        self._parting: list[Link] = []
        self._closed = False
        self._lock = threading.RLock()
        self.context = _new_context()
        self._heartbeats = _new_context()  # its own thread, which data never keeps busy
        self._inbox = self.context.socket(zmq.PULL)
        self._heartbeat = self._heartbeats.socket(zmq.PUSH)
        try:
            self.listen(port)
        except BaseException:
            self._end_contexts()
            raise
        # libzmq frees a closed connection only once its socket is looked at.
        self._loop.add_reader(self._heartbeat.fileno(), self._heartbeat.get, _EVENTS)
        self._loop.add_reader(self._inbox.fileno(), self._read)
        self._loop.call_soon(self._read)

    @property
    def mesh(self) -> StageMesh | None:
        return self.bulk.mesh

    def listen(self, port: int = 0) -> None:
        """Listen on the host that `auth` names, besides any earlier one."""
        inbox = self.auth.listen(self._inbox, port)
        self.address = Peer(
            inbox, None if self.rank == CALLER else self.auth.listen(self._heartbeat)
        )

    def connected(self) -> list[int]:
        return [peer for peer, link in list(self._links.items()) if not link.lost]

    def add_peers(self, peers: Mapping[int, Peer]) -> None:
        self._peers.update(peers)

    def _drop_peer(self, peer: int, linger: float = 0.0) -> None:
        """What was sent to it has `linger` seconds to leave."""
        with self._lock:
            self._peers.pop(peer, None)
            self._invited.discard(peer)
            self._bundles.pop(peer, None)
            if link := self._links.pop(peer, None):
                link.close(linger)
            if direct_link := self._direct_links.pop(peer, None):
                direct_link.close()
            self.bulk.drop(peer)

    def dismiss(self, peer: int, record: Any) -> None:
        with self._lock:
            if link := self._links.pop(peer, None):
                link.part(self.codec.encode(Message(self.rank, self.generation, record)))
                self._parting.append(link)
            self._drop_peer(peer)

    def refuse(self, inbox: str, record: Any) -> None:
        alias = -2 - secrets.randbits(32)
        self.add_peers({alias: Peer(inbox)})
        self.send(alias, record)
        self._drop_peer(alias, linger=1.0)

    def begin_generation(
        self, number: int, peers: Mapping[int, Peer], keep: Collection[int]
    ) -> None:
        with self._lock:
            self.generation, self.bulk.patience = number, self.heartbeat_timeout
            for peer in set(self._peers) - set(keep):
                self._drop_peer(peer)
            if self.on_one_host:  # there the caller's heartbeats are enough
                peers = {rank: Peer(peer.inbox) for rank, peer in peers.items()}
            self.add_peers(peers)

    def send(
        self,
        to: int,
        record: Any,
        payload: Payload | None = None,
        generation: int | None = None,
        *,
        unordered: bool = False,
        more: bool = False,
    ) -> None:
        with self._lock:
            if to not in self._peers or (generation is not None and generation != self.generation):
                return
            offer = self.bulk.sender(to).offer(payload.bulk) if payload and payload.bulk else None
            message = Message(self.rank, self.generation, record, payload, offer)
            frames = self.codec.encode(message)
            if (on_send := self.on_send) is not None:
                on_send(to, message)
            tiny = unordered and len(frames) == 1 and offer is None
            direct_link = self._direct_links.get(to) if tiny else None
            if direct_link is not None and direct_link.try_send(frames[0]):
                return
            if more or to in self._bundles:
                self._bundle(to, frames, more)
            else:
                self.watch(to).send(frames)
        if unordered and self.spin_seconds:
            # The peer waits for it, and ZeroMQ's thread would wait for the next program's core.
            os.sched_yield()

    def _bundle(self, to: int, frames: list[Any], more: bool) -> None:
        """Small messages leave as one, since waking the peer costs more than their bytes."""
        headers = self._bundles.setdefault(to, [])
        if fits := len(frames) == 1 and len(frames[0]) <= _BUNDLED_BYTES:
            headers += frames
        if fits and more and len(headers) < _MESSAGES_PER_TURN:
            return
        link, bundle = self.watch(to), Bundle(self._bundles.pop(to))
        if headers:
            link.send(self.codec.encode(Message(self.rank, self.generation, bundle)))
        if not fits:
            link.send(frames)

    def watch(self, peer: int) -> Link:
        with self._lock:
            if (link := self._links.get(peer)) is None:
                inbox, heartbeat = self._peers[peer]
                link = self._links[peer] = self._new_link(peer, inbox)
                if heartbeat is not None:
                    link.listen_for_heartbeat(self._heartbeats, heartbeat)
            return link

    def _new_link(self, peer: int, address: str) -> Link:
        on_lost = functools.partial(self._on_lost, peer)
        return Link(self.context, self.auth, self._loop, address, on_lost, self.heartbeat_timeout)

    def waiter(self, source: int) -> DirectInbox | DatagramInbox:
        if self.direct_inbox is None or source not in self._invited:
            with self._lock:
                if self._closed:
                    raise AbandonedError
                if self.direct_inbox is None:
                    self.direct_inbox = self._new_direct_inbox()
                if source not in self._invited:
                    self._invited.add(source)
                    self.send(source, Invite(self.direct_inbox.address))
        return self.direct_inbox

    def _new_direct_inbox(self) -> DirectInbox | DatagramInbox:
        if self.auth.folder is None:
            return DirectInbox(self.context, self.auth, self._receive)
        return DatagramInbox(self.auth.folder, self._receive, self.spin_seconds)

    def _accept(self, peer: int, invite: Invite) -> None:
        if not self.on_one_host:
            self._direct_links[peer] = self._new_link(peer, invite.address)
            return
        with contextlib.suppress(OSError):  # the ordinary link serves, or reports the peer lost
            self._direct_links[peer] = DatagramLink(invite.address)

    def _read(self) -> None:
        inbox = self._inbox
        for _ in range(_MESSAGES_PER_TURN):
            if inbox.closed or not inbox.get(_EVENTS):
                return
            frames = [inbox.recv(copy=False)]
            while frames[-1].more:
                frames.append(inbox.recv(copy=False))
            try:
                self._receive(frames[0].buffer, frames[1:])
            except Exception:  # the descriptor is edge-triggered, so reading must go on
                logger.exception("could not handle a message at %s", self.address.inbox)
        self._loop.call_soon(self._read)

    def _receive(self, header: bytes | memoryview, frames: list[Any] | None = None) -> None:
        """`frames` is None for the direct inbox, whose messages wait for no earlier pull."""
        try:
            message = self.codec.decode(header, frames or [])
        except MalformedError as error:
            logger.warning("ignored a message at %s: %s", self.address.inbox, error)
            return
        source, generation, record, payload, offer = message
        current, receiver = generation == self.generation, self.bulk.receivers.get(source)
        if payload is not None and source != CALLER:
            self.inline_bytes += payload.inline_bytes
        if type(record) is Bundle:
            for each in record.headers:
                self._receive(each, [])
        elif type(record) in bulk.RECORDS:
            with self._lock:
                self.bulk.handle(source, record, payload)
        elif type(record) is Invite:
            with self._lock:
                if current and source in self._peers and source not in self._direct_links:
                    self._accept(source, record)
        elif offer is None and (frames is None or receiver is None or not receiver.busy):
            self._on_message(message)
        elif current or offer is None:  # a past generation's server is gone
            with self._lock:
                receiver = self.bulk.receiver(source)
            receiver.receive(message)

    def _on_pulled(self, message: Message) -> None:
        if message.offer is not None:
            self.send(message.source, Ack(message.offer.uuid), None, message.generation)
        if message.record is not None:  # else it was pulled only to be discarded
            self._on_message(message)

    def close(self) -> None:
        """On the loop. `bulk.join` then waits for the transfer servers to go."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        if self.direct_inbox is not None:
            self.direct_inbox.close()
        for peer in list(self._peers):
            with contextlib.suppress(UnsupportedJaxError):  # no program is left to hold up
                self._drop_peer(peer)
        for link in self._parting:
            link.close()
        if not self._loop.is_closed():
            self._loop.remove_reader(self._inbox.fileno())
            self._loop.remove_reader(self._heartbeat.fileno())
        self._end_contexts()

    def _end_contexts(self) -> None:
        self._inbox.close(0)
        self._heartbeat.close(0)
        self.context.term()
        self._heartbeats.term()


def _new_context() -> zmq.Context:
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 8192)
    return context
