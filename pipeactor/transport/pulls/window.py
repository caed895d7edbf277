"""How much a transfer server has in flight, chosen from the link's speed and the memlock limit.

The server sends with `MSG_ZEROCOPY`. Linux counts the pages in flight against `ulimit -l`, summed
over all the user's processes on the host, and a send that would pass the limit fails.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import resource
import threading
from typing import Any, NamedTuple

import psutil

from pipeactor.transport.sockets.addresses import join_address

_CHUNK_BYTES, _SMALLEST_CHUNK_BYTES = 1 << 20, 16 << 10
_CHUNKS = 4  # for each connection: 4 MiB covers a round trip of 1 ms at its speed
_CONNECTION_MBITS, _MOST_CONNECTIONS = 25_000, 16  # about what one core sends over TCP
_UNCOPIED_BYTES = 8 << 20  # sent in place, a connection locks its whole socket buffer and more
_SHARES = 4  # one sender takes no more than this part of the limit
_MAP_LOCKED = 0x2000
_SETTLING_SECONDS = 0.1


class Window(NamedTuple):
    """A transfer server's sizes. Unless it sends `in_place`, it locks only its chunks."""

    connections: int
    chunks: int
    chunk_bytes: int
    in_place: bool

    def start_server(self, client: Any, host: str) -> Any:
        from jax.experimental import transfer  # only jaxlib's Linux builds have it

        address = join_address(host, 0)  # the default is every interface
        server = transfer.start_transfer_server(
            client,
            address,
            [address] * self.connections,
            self.chunks,
            self.chunk_bytes,
            use_raw_buffers=self.in_place,
        )
        # One that is freed before its own threads have begun to listen keeps its ports for good.
        threading.Timer(_SETTLING_SECONDS, [server].clear).start()
        return server


def choose(limit: float, link_mbits: int, on_cpu: bool, failures: int = 0) -> Window | None:
    """The largest window within a sender's share of `limit`, or None if no pull fits in it.

    Each of the recent `failures` shows that others use the limit too, and shrinks the share.
    """
    connections = min(max(1, math.ceil(link_mbits / _CONNECTION_MBITS)), _MOST_CONNECTIONS)
    room = min(limit / _SHARES, connections * _UNCOPIED_BYTES) / 4**failures
    if on_cpu and room >= connections * _UNCOPIED_BYTES:
        return Window(connections, connections * _CHUNKS, _CHUNK_BYTES, in_place=True)
    if room < _SMALLEST_CHUNK_BYTES:
        return None
    # With two chunks, one is filled while the other is sent. Tiny ones cost more than that gains.
    chunk_bytes = min(_CHUNK_BYTES, 1 << int(math.log2(room if room < 128 << 10 else room / 2)))
    chunks = min(connections * _CHUNKS, int(room // chunk_bytes))
    return Window(min(connections, max(1, chunks // 2)), chunks, chunk_bytes, in_place=False)


def memlock_limit() -> float:
    """The bytes that this process may lock, after raising its soft limit to the hard one."""
    limit, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
        limit = hard
    if limit == resource.RLIM_INFINITY:
        return math.inf
    # Root in a user namespace lists CAP_IPC_LOCK and is not exempt, so ask the kernel. With no
    # access to it, the mapping takes no memory.
    try:
        mmap.mmap(-1, limit + mmap.PAGESIZE, mmap.MAP_PRIVATE | _MAP_LOCKED, prot=0).close()
    except OSError:
        return limit
    return math.inf


def link_mbits(host: str) -> int:
    """The speed of the interface that has this address, or 0 if it states none."""
    with contextlib.suppress(OSError):
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address.partition("%")[0] == host for each in addresses):
                with open(f"/sys/class/net/{name}/speed") as speed:  # psutil's stops at 65 Gbit/s
                    return max(0, int(speed.read()))
    return 0
