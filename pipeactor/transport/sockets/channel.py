"""Ordered messages between the ranks and the caller."""

from __future__ import annotations

import asyncio
import functools
import logging
import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import zmq

from pipeactor.protocol import messages
from pipeactor.protocol.messages import CALLER
from pipeactor.transport.bulk import Transfers
from pipeactor.transport.codec import wire
from pipeactor.transport.codec.payload import Payload, pack_tree
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.mailbox import AbandonedError
from pipeactor.transport.sockets.auth import SocketAuth
from pipeactor.transport.sockets.direct_inbox import DirectInbox
from pipeactor.transport.sockets.link import Link

logger = logging.getLogger("pipeactor")

_MESSAGES_PER_TURN = 256
_EVENTS = int(zmq.EVENTS)


class Peer(NamedTuple):
    inbox: str
    heartbeat: str | None = None


class Channel:
    """One inbox, read on the loop, and a link to each peer, opened at the first send.

    `on_message` gets each peer's messages in order and with their bulk in place, on the loop or on
    a thread that waited for a pull; those that came by the `direct_inbox`, on the thread that reads it.
    `on_lost(peer, reason)` runs on the loop. Messages of another generation, left over from before a
    restart, are dropped.
    """

    def __init__(
        self,
        auth: SocketAuth,
        rank: int,
        on_message: Callable[[Message], None],
        on_lost: Callable[[int, str], None],
        port: int = 0,
    ) -> None:
        self.auth, self.rank = auth, rank
        self.generation = 0
        self.device: Any = None
        self.heartbeat_timeout = 10.0
        self.inline_bytes = 0
        self.on_send: Callable[[int, Message], None] | None = None
        self.direct_inbox: DirectInbox | None = None
        self.messages_sent = self.messages_received = 0
        self._on_message, self._on_lost = on_message, on_lost
        self._loop = asyncio.get_running_loop()
        self._peers: dict[int, Peer] = {}
        self._links: dict[int, Link] = {}
        self._direct_inbox_links: dict[int, Link] = {}
        self._transfers: dict[int, Transfers] = {}
        self._parting: list[Link] = []
        self._pulled_earlier = 0
        self._closed = False
        self._disposals: list[threading.Thread] = []
        self._lock = threading.RLock()
        self.context = _new_context()
        self._heartbeats = _new_context()  # its own thread, which data never keeps busy
        self._inbox = self.context.socket(zmq.PULL)
        self._heartbeat = self._heartbeats.socket(zmq.PUSH)
        try:
            self.address = Peer(auth.listen(self._inbox, port), self._light_heartbeat())
        except BaseException:
            self._end_contexts()
            raise
        self._loop.add_reader(self._inbox.fileno(), self._read)
        self._loop.call_soon(self._read)

    def _light_heartbeat(self) -> str | None:
        if self.rank == CALLER:
            return None
        address = self.auth.listen(self._heartbeat)
        # libzmq frees a closed connection only once its socket is looked at.
        self._loop.add_reader(self._heartbeat.fileno(), self._heartbeat.get, _EVENTS)
        return address

    @property
    def pulled_bytes(self) -> int:
        return self._pulled_earlier + sum(t.pulled_bytes for t in list(self._transfers.values()))

    @property
    def pinned_bytes(self) -> int:
        return sum(transfers.pinned_bytes for transfers in list(self._transfers.values()))

    @property
    def linked(self) -> list[int]:
        """The peers that a working link is open to."""
        return [peer for peer, link in list(self._links.items()) if not link.lost]

    def add_peers(self, peers: Mapping[int, Peer]) -> None:
        self._peers.update(peers)

    def drop_peer(self, peer: int, linger: float = 0.0) -> None:
        """Forget a peer. What was sent to it has `linger` seconds to leave."""
        with self._lock:
            self._peers.pop(peer, None)
            if link := self._links.pop(peer, None):
                link.close(linger)
            if link := self._direct_inbox_links.pop(peer, None):
                link.close(linger)
            if transfers := self._transfers.pop(peer, None):
                self._pulled_earlier += transfers.pulled_bytes
                transfers.stop()
                thread = threading.Thread(target=transfers.dispose, daemon=True)
                self._disposals = [*(t for t in self._disposals if t.is_alive()), thread]
                thread.start()

    def dismiss(self, peer: int, record: Any) -> None:
        """Forget a peer, after a last message that reaches it even if it is frozen for long."""
        with self._lock:
            if link := self._links.pop(peer, None):
                message = Message(self.rank, self.generation, record, None)
                link.part(wire.encode(message, self.auth.auth_tag))
                self._parting.append(link)
            self.drop_peer(peer)

    def begin_generation(
        self, generation: int, peers: Mapping[int, Peer], keep: Collection[int]
    ) -> None:
        """Start afresh, with new links and new transfer servers for all but the peers `keep`."""
        with self._lock:
            self.generation = generation
            for peer in set(self._peers) - set(keep):
                self.drop_peer(peer)
            self.add_peers(peers)

    def send(
        self,
        to: int,
        record: Any,
        payload: Payload | None = None,
        generation: int | None = None,
        *,
        unordered: bool = False,
    ) -> None:
        """Send from any thread, without waiting. Work of a past `generation` sends nothing.

        An `unordered` message takes the peer's direct inbox, if there is one and it is only a header.
        """
        with self._lock:
            if to not in self._peers or (generation is not None and generation != self.generation):
                return
            message = Message(self.rank, self.generation, record, payload)
            if payload is not None and payload.bulk:
                transfers = self._transfers_with(to)
                offer = transfers.offer(payload.bulk)
                try:
                    frames = wire.encode(message._replace(offer=offer), self.auth.auth_tag)
                except ValueError:
                    transfers.release(offer.uuid)
                    raise
            else:
                frames = wire.encode(message, self.auth.auth_tag)
            self.messages_sent += 1
            if (on_send := self.on_send) is not None:
                on_send(to, message)
            tiny = unordered and len(frames) == 1 and not (payload and payload.bulk)
            ((tiny and self._direct_inbox_links.get(to)) or self.link(to)).send(frames)

    def send_all(self, sendings: Iterable[tuple[int, Any, Payload | None]]) -> None:
        """Send each (peer, record, payload without bulk), or none if a header is too large."""
        with self._lock:
            encoded = [
                (
                    to,
                    wire.encode(
                        Message(self.rank, self.generation, record, payload), self.auth.auth_tag
                    ),
                )
                for to, record, payload in sendings
                if to in self._peers
            ]
            for to, frames in encoded:
                self.messages_sent += 1
                self.link(to).send(frames)

    def send_once(self, inbox: str, record: Any) -> None:
        """Send to a process that is no peer."""
        alias = -2 - secrets.randbits(32)
        self.add_peers({alias: Peer(inbox)})
        self.send(alias, record)
        self.drop_peer(alias, linger=1.0)

    def link(self, peer: int) -> Link:
        """The link to a peer, which is watched from now on."""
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

    def open_direct_inbox(self) -> DirectInbox:
        """For the calling thread. A peer may use it once it has been sent an `Invite`."""
        with self._lock:
            if self._closed:
                raise AbandonedError
            self.direct_inbox = DirectInbox(self.context, self.auth, self._read_from_direct_inbox)
            return self.direct_inbox

    def _read_from_direct_inbox(self, header: bytes) -> None:
        try:
            message = wire.decode(header, [], self.auth.auth_tag)
        except wire.MalformedError as error:
            logger.warning("ignored a message in rank %d's lane: %s", self.rank, error)
            return
        if message.generation == self.generation and message.payload is not None:
            self.messages_received += 1
            self.inline_bytes += message.payload.inline_bytes
            self._on_message(message)

    def _accept(self, peer: int, invitation: messages.Invite) -> None:
        with self._lock:
            if peer in self._peers and peer not in self._direct_inbox_links:
                self._direct_inbox_links[peer] = self._new_link(peer, invitation.address)

    def _transfers_with(self, peer: int) -> Transfers:
        with self._lock:
            if peer not in self._transfers:
                self._transfers[peer] = Transfers(
                    self.device,
                    self.auth.host,
                    self._loop,
                    self._hand_on,
                    functools.partial(self._on_lost, peer),
                    self.heartbeat_timeout,
                )
            return self._transfers[peer]

    def _read(self) -> None:
        inbox = self._inbox
        for _ in range(_MESSAGES_PER_TURN):
            if inbox.closed or not inbox.get(_EVENTS):
                return
            frames = [inbox.recv(copy=False)]
            while frames[-1].more:
                frames.append(inbox.recv(copy=False))
            try:
                self._route(wire.decode(frames[0].buffer, frames[1:], self.auth.auth_tag))
            except wire.MalformedError as error:
                logger.warning("ignored a message at %s: %s", self.address.inbox, error)
            except Exception:  # the descriptor is edge-triggered, so reading must go on
                logger.exception("could not handle a message at %s", self.address.inbox)
        self._loop.call_soon(self._read)

    def _route(self, message: Message) -> None:
        source, generation, record, payload, offer = message
        if generation != self.generation and type(record) not in messages.TIMELESS:
            return
        self.messages_received += 1
        transfers = self._transfers.get(source)
        if type(record) is messages.Ack:
            if transfers is not None:
                transfers.release(record.uuid)
            return
        if type(record) is messages.Move:
            self._move(record, generation)
            return
        if type(record) is messages.Invite:
            self._accept(source, record)
            return
        if payload is not None and source != CALLER:
            self.inline_bytes += payload.inline_bytes
        if offer is not None or (transfers is not None and transfers.busy):
            self._transfers_with(source).receive(message)
        else:
            self._on_message(message)

    def _move(self, request: messages.Move, generation: int) -> None:
        self.generation = generation  # the `Connect` that begins it comes next
        if self.auth.movable:
            self.auth.host = request.host
            self.address = Peer(self.auth.listen(self._inbox), self.auth.listen(self._heartbeat))
        self.send(CALLER, messages.Done(request.id), pack_tree(tuple(self.address)))

    def _hand_on(self, message: Message) -> None:
        with self._lock:
            if message.generation != self.generation:
                return
            if message.offer is not None:
                self.send(message.source, messages.Ack(message.offer.uuid))
            self._on_message(message)

    def close(self, linger: float = 0.0) -> None:
        """On the loop. `join` then waits for the transfer servers to go."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        if self.direct_inbox is not None:
            self.direct_inbox.close()
        for peer in list(self._peers):
            self.drop_peer(peer, linger)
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

    def join(self, timeout: float) -> None:
        for thread in self._disposals:
            thread.join(timeout)


def _new_context() -> zmq.Context:
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 8192)
    return context
