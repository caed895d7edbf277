import numpy as np

import pipeactor as pa
from pipeactor.compute import memory
from pipeactor.protocol.roster import Roster


async def test_a_hosts_memory_is_divided_among_its_own_ranks(monkeypatch):
    def admit(roster, hello, usual=Roster.admit):
        return usual(roster, hello._replace(host="alone" if hello.rank == 2 else "shared"))

    monkeypatch.setattr(Roster, "admit", admit)
    monkeypatch.setattr(memory, "_host_bytes", lambda: 10 << 30)
    layers = [pa.Layer(lambda p, x: x + p, np.float32(1))] * 4
    async with pa.Pipeline(layers, stages=3, example=1.0, launcher=pa.InProcess()) as pipe:
        assert [stage.budget_bytes for stage in pipe.plan.stages] == [9 << 29, 9 << 29, 9 << 30]
