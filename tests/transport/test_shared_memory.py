"""Large inputs and results between a caller and the stages on its host."""

import asyncio
import os
import sys

import numpy as np
import pytest

import pipeactor as pa
from pipeactor.core.trees import flatten
from pipeactor.transport.codec import payload
from pipeactor.transport.codec.shared_memory import SharedMemoryPool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")


def test_a_block_is_lent_until_nothing_refers_to_it_and_gives_back_large_memory():
    pool = SharedMemoryPool()
    packed = payload.pack(flatten(np.ones(80 << 20, np.uint8)), block=pool.lend(for_result=False))
    number = packed.block.number
    assert not packed.frames and os.stat(pool.address.split()[0]).st_blocks * 512 == 80 << 20
    others = list(iter(lambda: pool.lend(for_result=False), None))
    assert number not in [block.number for block in others]
    del packed
    assert pool.lend(for_result=False).number == number
    assert os.stat(pool.address.split()[0]).st_blocks * 512 == 32 << 20
    pool.close()


async def test_what_a_layer_or_the_caller_keeps_is_not_overwritten_by_later_requests():
    def remember(_, x, *, state):
        return (x if state is None else state), (x if state is None else state)

    xs = [np.full(50_000, i, np.float32) for i in range(80)]
    for jit in (False, True):
        layers = [pa.Layer(remember, state=lambda: None, jit=jit)]
        async with pa.Pipeline(layers, launcher=pa.InProcess(), max_in_flight=80) as pipe:
            np.testing.assert_array_equal(await asyncio.gather(*map(pipe, xs)), xs)  # > the blocks
            async with pipe.sequence() as seq:
                np.testing.assert_array_equal([await seq(x) for x in xs[1:4]], [xs[1]] * 3)
