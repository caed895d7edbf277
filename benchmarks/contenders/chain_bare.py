"""The chain on ZeroMQ and the transfer server alone: what the parts cost with no runtime.

As in pipeactor, the caller's arrays travel as ZeroMQ frames, and the second stage pulls from the
first. It has no trees, credits, liveness or errors.
"""

import itertools
import multiprocessing
import os

import numpy as np
import zmq

from benchmarks.chain import measure_chain
from benchmarks.machine import core_share, gpu_share, pin
from benchmarks.measure import Result, Settings, main
from benchmarks.workloads import STAGES


def sockets(scratch: str, name: str, successor: str) -> tuple[zmq.Socket, zmq.Socket]:
    inbox, outbox = (zmq.Context.instance().socket(kind) for kind in (zmq.PULL, zmq.PUSH))
    inbox.bind(f"ipc://{scratch}/{name}")
    outbox.connect(f"ipc://{scratch}/{successor}")
    return inbox, outbox


def stage(rank: int, scratch: str, inline_bytes: int) -> None:
    """Serve until the caller, whose daemon this is, exits."""
    pin(core_share(rank, STAGES))
    os.environ.update(gpu_share(rank))
    import jax  # only now, because XLA sizes its thread pools by the cores that it may use

    from pipeactor.transport.pulls import window

    device = jax.devices()[0]
    sizes = window.choose(window.memlock_limit(), 0, device.platform == "cpu")
    server = sizes.start_server(device.client, "127.0.0.1")
    increment = jax.jit(lambda x: x + 1)
    if rank == 0:
        inbox, outbox = sockets(scratch, "first", "second")
        outbox.send_string(server.address())
        for uuid in itertools.count():
            y = increment(np.frombuffer(inbox.recv(copy=False), np.float32))
            if y.nbytes <= inline_bytes:
                outbox.send_multipart([b"", np.asarray(y)])
            else:
                server.await_pull(uuid, [y])
                outbox.send_multipart([b"%d %d" % (uuid, y.size), b""])
    inbox, outbox = sockets(scratch, "second", "caller")
    connection = server.connect(inbox.recv_string())
    here = jax.sharding.SingleDeviceSharding(device)
    while True:
        header, body = inbox.recv_multipart()
        if header:
            uuid, size = map(int, header.split())
            [x] = connection.pull(uuid, [jax.ShapeDtypeStruct((size,), np.float32, sharding=here)])
        else:
            x = np.frombuffer(body, np.float32)
        outbox.send(np.asarray(increment(x)), copy=False)


def run(settings: Settings) -> Result:
    for rank in range(STAGES):
        multiprocessing.get_context("spawn").Process(
            target=stage, args=(rank, settings.scratch, settings.inline_bytes), daemon=True
        ).start()
    inbox, outbox = sockets(settings.scratch, "caller", "first")
    with inbox, outbox:
        return measure_chain(
            settings,
            submit=lambda x: outbox.send(x, copy=False),
            collect=lambda _: np.frombuffer(inbox.recv(copy=False), np.float32),
        )


if __name__ == "__main__":
    main(run)
