"""A compute thread's own inbox, between two real channels."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from pipeactor import Topology
from pipeactor.launch.folder import PrivateFolder
from pipeactor.transport.codec import payload
from pipeactor.transport.communicator import Communicator
from pipeactor.transport.mailbox import AbandonedError
from pipeactor.transport.sockets.auth import SocketAuth
from pipeactor.transport.sockets.channel import SocketChannel
from tests.support import eventually

pytestmark = pytest.mark.quick


class Rank:
    def __init__(self, auth, rank):
        self.channel = SocketChannel(auth, (), rank, self._on_message, lambda *_: None)
        self.channel.bulk.device = jax.devices()[0]
        self.comm = Communicator(self.channel, Topology(2))
        self.thread = ThreadPoolExecutor(1)

    def _on_message(self, message):
        self.comm.deliver(message)

    def send(self, tag, tree):
        self.comm.send(1, 0, tag, payload.pack_tree(tree, self.channel.bulk.device), alone=True)

    def take(self, tag):
        return self.thread.submit(lambda: payload.unpack_tree(self.comm.take(0, 0, tag)))


@pytest.fixture(params=["zeromq", "datagrams"])
async def ranks(request):
    """Rank 0 has accepted rank 1's invitation."""
    folder = PrivateFolder()
    auth = SocketAuth("a secret", folder=folder.path if request.param == "datagrams" else None)
    sender, taker = ranks = Rank(auth, 0), Rank(auth, 1)
    for rank in ranks:
        rank.channel.add_peers({0: sender.channel.address, 1: taker.channel.address})
    first = taker.take("first")
    await eventually(taker.comm.mailbox.awaited)
    taker.comm.send(0, 0, "after the invitation", payload.pack_tree(None))
    await eventually(lambda: sender.comm.mailbox.received[1])
    sender.send("first", None)
    await asyncio.wrap_future(first)
    yield ranks
    for rank in ranks:
        rank.channel.close()
        rank.channel.bulk.join(10)
        rank.thread.shutdown()
    folder.remove()


async def test_tiny_messages_arrive_while_the_loop_is_blocked(ranks):
    sender, taker = ranks
    for tag in range(3):
        sender.send(tag, np.full(4, tag))
    for tag in (2, 0, 1):
        np.testing.assert_array_equal(taker.take(tag).result(30), np.full(4, tag))


async def test_no_message_is_lost_when_the_inbox_is_full_or_a_header_is_long(ranks):
    sender, taker = ranks
    trees = [*range(600), [np.full(500, index) for index in range(40)]]
    for tag, tree in enumerate(trees):
        sender.send(tag, tree)
    for tag, tree in enumerate(trees):
        np.testing.assert_array_equal(await asyncio.wrap_future(taker.take(tag)), tree)


@pytest.mark.parametrize("size", [20_000, 2_000_000])
async def test_a_message_that_the_loop_reads_wakes_the_taker(ranks, size):
    sender, taker = ranks
    taken = taker.take("large")
    await eventually(taker.comm.mailbox.awaited)
    sender.send("large", np.arange(size))
    np.testing.assert_array_equal(await asyncio.wrap_future(taken), np.arange(size))


async def test_a_message_of_a_past_generation_is_dropped(ranks):
    sender, taker = ranks
    sender.send("tag", "stale")
    for rank in ranks:
        rank.channel.begin_generation(1, {}, keep=(0, 1))
        rank.comm = Communicator(rank.channel, Topology(2))
    sender.send("tag", "fresh")
    assert taker.take("tag").result(30) == "fresh"


@pytest.mark.parametrize("end", [lambda r: r.comm.mailbox.abandon(), lambda r: r.channel.close()])
async def test_a_restart_or_a_close_frees_the_taker(ranks, end):
    _, taker = ranks
    taken = taker.take("never")
    await eventually(taker.comm.mailbox.awaited)
    end(taker)
    with pytest.raises(AbandonedError):
        taken.result(30)


async def test_a_message_that_a_restart_overtakes_does_not_reach_the_new_mailbox(ranks):
    sender, taker = ranks
    deliver = taker.comm.deliver

    def restart_first(message):
        for rank in ranks:
            rank.channel.begin_generation(1, {}, keep=(0, 1))
            rank.comm = Communicator(rank.channel, Topology(2))
        taker.comm.deliver(message)
        deliver(message)

    taker.comm.deliver = restart_first
    sender.send("tag", "stale")
    assert taker.take("tag").result(30) == "stale"  # the work of the old generation gets it
    sender.send("tag", "fresh")
    assert taker.take("tag").result(30) == "fresh"
