"""Failures late in a step, which only a fault inside the runtime can cause."""

import asyncio
import gc
import threading

import jax
import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.checkpoint.format import zarr
from pipeactor.optim import SplitOptimizer
from pipeactor.optim.programs import BoundProgram
from pipeactor.runtime.stage import replication
from tests.support import Losable, assert_close, assert_same_bits

X = np.ones(4, np.float32)


def counting(w, x, *, state):
    return x + w + state, state + 1


def trainer(**options):
    """A step takes 1 from each weight, and adds 1 to each state."""
    layers = [pa.Layer(counting, np.float32(0), state=np.float32(0))] * 2
    options = {"stages": 2, "replicas": 2, "microbatches": 1, **options}
    return pa.Trainer(
        layers, lambda y, _: y.mean(), optax.sgd(1.0), launcher=pa.InProcess(), **options
    )


def fail_once(monkeypatch, name, rank, error, *, afterwards):
    """Have a replica function raise on one rank, before or after its part in the collective."""
    original, armed = getattr(replication, name), [True]

    def faulty(team, *args, **options):
        guilty = team.members[team.rank] == rank and armed and armed.pop()
        result = original(team, *args, **options) if afterwards or not guilty else None
        if guilty:
            raise error
        return result

    monkeypatch.setattr(replication, name, faulty)


@pytest.mark.parametrize("afterwards", [False, True])
@pytest.mark.parametrize(
    ("name", "rank", "error"),
    [
        ("reduce_arrays", 2, pa.StageError("injected")),
        ("merge_states", 1, ValueError("injected")),
        ("merge_states", 3, MemoryError("injected")),
    ],
)
async def test_a_rank_that_fails_after_the_passes_fails_the_step_everywhere(
    monkeypatch, name, rank, error, afterwards
):
    async with trainer() as model:
        await model.step(X, None)
        fail_once(monkeypatch, name, rank, error, afterwards=afterwards)
        with pytest.raises(pa.StageError, match="injected") as caught:
            await model.step(X, None)
        assert (caught.value.rank, model.step_count) == (rank, 1)
        for steps in (2, 3):
            assert_close((await model.step(X, None)).loss, 1.0)
            assert await model.params() == [-steps, -steps]
            assert [await model(np.float32(0)) for _ in range(2)] == [0, 0]  # both replicas


async def test_a_rank_that_cannot_carry_out_a_commit_is_lost(monkeypatch):
    apply, first = SplitOptimizer.apply, threading.Lock()

    def faulty(self, pending):
        if first.acquire(blocking=False):
            raise MemoryError("injected")
        return apply(self, pending)

    monkeypatch.setattr(SplitOptimizer, "apply", faulty)
    async with trainer() as model:
        with pytest.raises(pa.StageLost, match="cannot go on after MemoryError: injected"):
            await asyncio.gather(model.step(X, None), model.step(X, None))


async def test_what_an_aborted_step_left_on_its_way_is_not_taken_for_the_next_steps(monkeypatch):
    """Rank 1 fails before it takes its neighbour's states, which then lie in its mailbox."""
    async with trainer() as model:
        fail_once(monkeypatch, "merge_states", 1, ValueError("injected"), afterwards=False)
        with pytest.raises(pa.StageError, match="injected"):
            await model.step(100 * X, None)
        assert_close((await model.step(X, None)).loss, 1.0)
        assert [await model(np.float32(0)) for _ in range(2)] == [0, 0]


async def test_a_recovery_never_holds_two_optimizer_states(monkeypatch):
    shape, counts = (7, 11), []

    def counted(function):
        def count(*args):
            result = function(*args)
            counts.append(sum(array.shape == shape for array in jax.live_arrays()))
            return result

        return count

    layers = [pa.Layer(lambda w, x: x + w.sum(), np.zeros(n, np.float32)) for n in (shape, ())]
    options = {"stages": 2, "restarts": 1, "launcher": (ranks := Losable())}
    gc.collect()
    monkeypatch.setattr(BoundProgram, "finish", counted(BoundProgram.finish))
    async with pa.Trainer(layers, lambda y, _: y.mean(), optax.adam(0.1), **options) as model:
        await model.step(X, None)
        expected = await model.params()
        assert max(counts) == 4  # the weights, their gradient, and Adam's two moments

        read, reads = counted(zarr.read), []
        monkeypatch.setattr(zarr, "read", lambda *a: reads.append(len(counts)) or read(*a))
        await ranks.lose(1)
        assert_same_bits(await model.params(), expected)
    assert max(counts) == 4
    assert counts[reads[0]] == 1  # only the weights are left when the snapshot is read
