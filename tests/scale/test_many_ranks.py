"""The connections and open files of 16 ranks, which is the most that have run."""

import os

import numpy as np
import optax
import psutil
import pytest

import pipeactor as pa
from pipeactor.transport.sockets import descriptors
from tests.support import assert_close, is_running

STAGES, REPLICAS = 4, 4
RANKS = STAGES * REPLICAS


def incoming_connections(pid):
    """An accepted ipc connection carries its listener's path, as the listener itself does."""
    paths = [socket.laddr for socket in psutil.Process(pid).net_connections("unix") if socket.laddr]
    return len(paths) - len(set(paths))


@pytest.mark.full
@pytest.mark.timeout(400)
async def test_sixteen_ranks_start_step_and_close():
    layers = [pa.Layer(lambda w, x: w * x, np.float32(1.1))] * STAGES
    options = {"stages": STAGES, "replicas": REPLICAS, "microbatches": 2}
    trainer = pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(0.01), **options)
    x, w, files = np.arange(8, dtype=np.float32), 1.1, psutil.Process().num_fds()
    async with trainer:
        pids = [worker.pid for worker in trainer.workers]
        for _ in range(2):
            assert_close((await trainer.step(x, None)).loss, w**4 * x.mean())
            w -= 0.01 * w**3 * x.mean()
        assert_close(await trainer.params(), [w] * STAGES)

        files = psutil.Process().num_fds() - files
        connections = [incoming_connections(pid) for pid in pids]
        print(f"files in the caller: {files}; connections into each rank: {connections}")
        assert incoming_connections(os.getpid()) == 2 * RANKS
        assert 0.8 * descriptors.PER_RANK * RANKS < files <= descriptors.PER_RANK * (RANKS + 2)
        # The caller's two, and one or two for each of 4 to 7 peers. One that sent only datagrams
        # has none.
        assert 2 < min(connections) <= max(connections) <= 2 + 2 * 7
    assert not any(map(is_running, pids))
