import numpy as np

import pipeactor as pa
from pipeactor.compute import memory
from pipeactor.protocol.roster import Roster


async def test_a_hosts_memory_is_divided_among_its_own_ranks(monkeypatch):
    def admit(roster, hello, usual=Roster.admit):
        return usual(roster, hello._replace(host="alone" if hello.rank == 2 else "shared"))

    def device_bytes(device, ranks, usual=memory.device_bytes):
        sizes.append(usual(device, ranks))
        return sizes[-1]

    sizes = []
    monkeypatch.setattr(Roster, "admit", admit)
    monkeypatch.setattr(memory, "_host_bytes", lambda: 6 << 30)
    monkeypatch.setattr(memory, "device_bytes", device_bytes)
    layers = [pa.Layer(lambda p, x: x + p, np.float32(1))] * 3
    async with pa.Pipeline(layers, stages=3, launcher=pa.InProcess()):
        assert sorted(sizes) == [3 << 30] * 4 + [6 << 30] * 2  # for training and for sequences
