"""Two real channels in one process, over CurveZMQ and transfer servers on loopback."""

import contextlib
import math
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zmq

from pipeactor.transport.codec import payload, wire
from pipeactor.transport.pulls import window
from pipeactor.transport.pulls.receiver import Receiver
from pipeactor.transport.records import Data
from pipeactor.transport.sockets.auth import SocketAuth
from tests.support import eventually, reserved_port
from tests.transport.ends import AUTH


def send_raw(end, to, frames):
    end.channel.watch(to).send(frames)


@pytest.mark.quick
async def test_bulk_is_pulled_in_order_with_small_messages_and_then_let_go(ends):
    a, b = ends
    sizes = [1 << 22, 1, 1 << 17, 1 << 20, 5]
    for index, size in enumerate(sizes):
        a.send(1, jnp.full(size, index, jnp.int32))
    bulk = 4 * (2**22 + 2**17 + 2**20)
    assert a.channel.bulk.pinned_bytes == bulk
    await eventually(lambda: len(b.messages) == len(sizes) and not a.channel.bulk.pinned_bytes)
    for index, (size, array) in enumerate(zip(sizes, b.trees(), strict=True)):
        np.testing.assert_array_equal(array, np.full(size, index))
    assert (b.channel.bulk.pulled_bytes, b.channel.inline_bytes) == (bulk, 4 * 6)


@pytest.mark.quick
async def test_what_the_transfer_server_would_lose_or_hang_on_survives(ends):
    a, b = ends
    keys = jax.random.split(jax.random.key(1), 100_000)
    with jax.enable_x64(True):
        wide = jnp.arange(100_000, dtype=jnp.float64) / 3
    a.send(1, (jnp.full(100_000, 1.5), keys, jnp.zeros((0, 3)), wide))
    await eventually(lambda: b.messages)
    ((weak, our_keys, empty, our_wide),) = b.trees()
    assert weak.weak_type and float(weak[-1]) == 1.5
    assert bool((our_keys == keys).all())
    assert empty.shape == (0, 3)
    assert np.asarray(our_wide).tobytes() == np.asarray(wide).tobytes()


@pytest.mark.quick
async def test_donating_an_offered_array_does_not_change_what_is_pulled(ends):
    a, b = ends
    array = jnp.arange(1 << 20) + 1
    a.channel.send(1, Data(0, 0), payload.pack_tree(array, a.channel.bulk.device, borrow=True))
    # The pull begins only when this test next lets the loop run.
    assert not jax.jit(lambda x: x * 0, donate_argnums=0)(array).any()
    await eventually(lambda: b.messages)
    np.testing.assert_array_equal(b.trees()[0], np.arange(1 << 20) + 1)


@pytest.mark.quick
async def test_messages_that_announce_more_leave_together_and_in_order(ends):
    a, b = ends
    sizes = [1, 2, 10_000, 3, 1 << 20, 4, *[5] * 300, 6]
    link, sent = a.channel.watch(1), []
    link.send = lambda frames, send=link.send: (sent.append(frames), send(frames))
    for index, size in enumerate(sizes):
        packed = payload.pack_tree(np.full(size, index, np.int32), a.channel.bulk.device)
        a.channel.send(1, Data(0, index), packed, more=index < len(sizes) - 1)
    assert len(sent) == 4
    await eventually(lambda: len(b.messages) == len(sizes))
    assert [(len(tree), tree[0]) for tree in b.trees()] == [(n, i) for i, n in enumerate(sizes)]


async def test_nothing_is_dropped_far_past_the_high_water_mark(ends):
    a, b = ends
    for index in range(5000):
        a.send(1, index)
    await eventually(lambda: len(b.messages) == 5000)
    assert b.trees() == list(range(5000))


@pytest.mark.parametrize("listening", [False, True])
@pytest.mark.quick
async def test_a_pull_that_stalls_while_the_peer_lives_is_reported(ends, listening):
    a, b = ends
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listening:
            mute.listen()
        offer = wire.Offer(f"127.0.0.1:{mute.getsockname()[1]}", 7, [((1000,), "float32")])
        offer = offer._replace(window=window.choose(math.inf, 0, on_cpu=True))
        message = wire.Message(0, 0, Data(0, 0), payload.pack_tree(None), offer)
        send_raw(a, 1, a.channel.codec.encode(message))
        await eventually(lambda: b.losses, 20)
        mute.listen()  # JAX keeps its own port open for as long as it tries to connect
        mute.settimeout(60)
        mute.accept()[0].close()
    assert b.losses[0][0] == 0
    assert "pull" in b.losses[0][1]
    assert not b.messages


@pytest.mark.full
async def test_a_peer_that_closes_or_cannot_be_reached_is_reported(ends):
    a, b = ends
    a.send(1, "hello")
    await eventually(lambda: b.messages)
    b.channel.close()
    await eventually(lambda: a.losses, 2)
    assert a.losses[0] == (1, "its connection closed")
    with reserved_port() as port:
        a.channel.add_peers({2: a.channel.address._replace(inbox=f"tcp://127.0.0.1:{port}")})
        a.send(2, "anybody?")
        await eventually(lambda: any(peer == 2 for peer, _ in a.losses), 20)


@pytest.mark.full
async def test_sending_does_not_block_after_a_failed_handshake(ends):
    a, _ = ends
    with zmq.Context() as context, context.socket(zmq.PULL) as unencrypted:
        unencrypted.bind("tcp://127.0.0.1:0")
        inbox = unencrypted.get_string(zmq.LAST_ENDPOINT)
        a.channel.add_peers({2: a.channel.address._replace(inbox=inbox, heartbeat=None)})
        await eventually(lambda: a.send(2, "anybody?") or a.losses, 60)
    assert a.losses[0] == (2, f"it cannot be reached at {inbox}")


@pytest.mark.quick
async def test_messages_of_a_past_generation_are_dropped_and_their_offers_freed(ends):
    a, b = ends
    peers = {0: a.channel.address, 1: b.channel.address}
    b.channel.begin_generation(1, peers, ())
    a.send(1, jnp.ones(1 << 20))
    a.channel.begin_generation(1, peers, ())
    assert a.channel.bulk.pinned_bytes == 0
    a.send(1, "new")
    await eventually(lambda: b.messages)
    assert b.trees() == ["new"]


async def test_strangers_and_malformed_frames_harm_nothing(ends, caplog):
    a, b = ends
    inbox = b.channel.address.inbox
    with socket.create_connection(("127.0.0.1", int(inbox.rpartition(":")[2]))) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n" + bytes(range(256)) * 20)
    valid = a.channel.codec.encode(wire.Message(0, 0, Data(0, 0), payload.pack_tree("stranger")))
    with zmq.Context() as context, context.socket(zmq.PUSH) as plain:
        with context.socket(zmq.PUSH) as other, other.get_monitor_socket() as events:
            plain.linger = 0
            plain.connect(inbox)
            SocketAuth("another secret").connect(other, inbox)
            for stranger in (plain, other):
                with contextlib.suppress(zmq.Again):  # it has been refused already
                    stranger.send_multipart(valid, zmq.NOBLOCK)
            seen = []
            while zmq.EVENT_DISCONNECTED not in seen:
                seen.append(int.from_bytes(events.recv_multipart()[0][:2], "little"))
            other.disable_monitor()
    assert zmq.EVENT_HANDSHAKE_SUCCEEDED not in seen
    send_raw(a, 1, [bytes(16) + valid[0][16:]])
    send_raw(a, 1, [AUTH.auth_tag + b"\xc1 not msgpack"])
    send_raw(a, 1, [AUTH.auth_tag + b"\x91" * 5000])
    send_raw(a, 1, [AUTH.auth_tag + bytes(wire.MAX_HEADER_BYTES + 1)])
    a.send(1, "friend")
    await eventually(lambda: b.messages)
    assert b.trees() == ["friend"]
    for words in ("does not know the token", "malformed", "exceeds"):
        assert words in caplog.text


async def test_an_oversized_frame_costs_only_its_senders_link(ends):
    a, b = ends
    send_raw(a, 1, [bytes(payload.MAX_FRAME_BYTES * 2)])
    await eventually(lambda: a.losses)
    b.send(1, "still here")
    await eventually(lambda: b.messages)
    assert b.trees() == ["still here"]


@pytest.mark.quick
async def test_a_pull_without_room_fails_its_message_and_is_discarded_later(ends, monkeypatch):
    a, b = ends
    huge = {"uuid": 7, "arrays": [((1 << 24, 1 << 24), "float32")]}
    pull, attempts = Receiver._pull, []

    def first_too_large(self, offer):
        attempts.append(offer)
        return pull(self, offer._replace(**huge) if len(attempts) == 1 else offer)

    monkeypatch.setattr(Receiver, "_pull", first_too_large)
    for value in range(2):
        a.send(1, jnp.full(1 << 17, value))
    await eventually(lambda: len(b.messages) == 2 and not a.channel.bulk.pinned_bytes)
    with pytest.raises(Exception, match="Out of memory"):
        payload.unpack(b.messages.pop(0).payload)
    assert [int(array[-1]) for array in b.trees()] == [1]
    assert (len(attempts), b.losses) == (3, [])
