"""Large inputs and results between a caller and the stages on its host."""

import asyncio
import os

import numpy as np
import pytest

import pipeactor as pa
from pipeactor.comm import parcel
from pipeactor.comm.arena import Arena
from pipeactor.trees import flatten

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs memfd_create")


def test_a_room_is_lent_until_nothing_refers_to_it_and_gives_back_large_memory():
    arena = Arena()
    packed = parcel.pack(flatten(np.ones(80 << 20, np.uint8)), room=arena.lend(for_result=False))
    number = packed.room.number
    assert not packed.frames and os.stat(arena.path).st_blocks * 512 == 80 << 20
    others = list(iter(lambda: arena.lend(for_result=False), None))
    assert number not in [room.number for room in others]
    del packed
    assert arena.lend(for_result=False).number == number
    assert os.stat(arena.path).st_blocks * 512 == 32 << 20
    arena.close()


async def test_what_a_layer_or_the_caller_keeps_is_not_overwritten_by_later_requests():
    def remember(_, x, *, state):
        return (x if state is None else state), (x if state is None else state)

    xs = [np.full(50_000, i, np.float32) for i in range(80)]
    for jit in (False, True):
        layers = [pa.Layer(remember, state=lambda: None, jit=jit)]
        async with pa.Pipeline(layers, launcher=pa.InProcess(), max_in_flight=80) as pipe:
            np.testing.assert_array_equal(await asyncio.gather(*map(pipe, xs)), xs)  # > the rooms
            async with pipe.sequence() as seq:
                np.testing.assert_array_equal([await seq(x) for x in xs[1:4]], [xs[1]] * 3)
