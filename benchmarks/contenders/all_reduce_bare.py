"""Two ranks swap their arrays by pulls and add them: the least that such an `all_reduce` costs.

It has no trees, agreement, credits or errors. The runner starts one process per rank.
"""

import itertools

import jax
import numpy as np
import zmq

from benchmarks.contenders.chain_bare import sockets
from benchmarks.measure import Laps, Result, Settings, main
from benchmarks.workloads import fingerprint, payload, size_label
from pipeactor.transport.pulls import window

PIECE = 1 << 20  # elements


def run(settings: Settings) -> Result:
    device = jax.devices("cpu")[0]
    here = jax.sharding.SingleDeviceSharding(device)
    server = window.choose(window.memlock_limit(), 0, True).start_server(device.client, "127.0.0.1")
    inbox, outbox = sockets(settings.scratch, f"rank{settings.rank}", f"rank{1 - settings.rank}")
    outbox.send_string(server.address())
    connection, uuids = server.connect(inbox.recv_string()), itertools.count()

    def all_reduce(pieces: list[jax.Array], total: np.ndarray, add: bool) -> None:
        offers = [(next(uuids), piece) for piece in pieces]
        for uuid, piece in offers:
            server.await_pull(uuid, piece)
        pulls = (
            connection.pull(uuid, jax.ShapeDtypeStruct(piece.shape, piece.dtype, sharding=here))
            for uuid, piece in offers
        )
        coming = next(pulls)
        for index, ours in enumerate(pieces):
            theirs, coming = coming.block_until_ready(), next(pulls, None)
            if add:
                np.add(ours, theirs, out=total[index * PIECE : (index + 1) * PIECE])
        outbox.send(b"")
        inbox.recv()

    result = Result()
    with inbox, outbox:
        outbox.set(zmq.LINGER, 1000)
        for size, count in settings.sizes:
            mine = payload(size) + settings.rank
            pieces = jax.device_put(np.split(mine, range(PIECE, len(mine), PIECE)), device)
            all_reduce(pieces, total := np.empty_like(mine), add=True)
            result.answer += fingerprint(total)
            for _ in (laps := Laps(count, warmup=2)):
                all_reduce(pieces, total, settings.add)
            result.metrics[size_label(size)] = laps.median_ms
    return result


if __name__ == "__main__":
    main(run)
