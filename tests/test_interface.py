"""The exports, and the arguments that are refused before anything starts."""

import jax
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.support import finished, python

LAYER = pa.Layer(lambda p, x: x)


def trainer(**options):
    return pa.Trainer([LAYER] * 4, lambda y, t: y, optax.sgd(0.1), **options)


def test_the_exports():
    assert set(pa.__all__) == {
        *("Layer", "Shared", "Pipeline", "Trainer", "Microbatches"),
        *("Model", "boundary", "explain", "open_safetensors"),
        *("Topology", "Group", "spawn", "balance", "blocking"),
        *("Local", "InProcess", "External", "Ray"),
        *("PipelineError", "StageError", "StageLost", "StageTimeout"),
        *("PipelineClosed", "CheckpointError"),
    }
    assert all(getattr(pa, name).__name__.split(".")[-1] == name for name in pa.__all__)
    assert set(pa.__all__) < set(dir(pa)) and not hasattr(pa, "Trainor")
    errors = (pa.StageError, pa.StageLost, pa.StageTimeout, pa.PipelineClosed, pa.CheckpointError)
    assert all(issubclass(error, pa.PipelineError) for error in errors)
    assert issubclass(pa.StageTimeout, TimeoutError)


@pytest.mark.full
async def test_a_caller_that_uses_only_numpy_never_starts_a_backend():
    program = """
import asyncio, numpy as np, pipeactor as pa, pipeactor.spmd, jax
async def main():
    async with pa.Pipeline([pa.Layer(lambda p, x: x * p, np.float32(2))]) as pipe:
        print(await pipe(np.ones(2)), await pipe.params())
asyncio.run(main())
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
"""
    with python("-c", program) as process:
        assert await finished(process) == (0, "[2. 2.] [array(2., dtype=float32)]\n", "")


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: pa.Pipeline([]), ValueError, "at least one layer"),
        (lambda: pa.Pipeline(LAYER), TypeError, "list of Layer"),
        (lambda: pa.Pipeline([LAYER, len]), TypeError, r"layers\[1\]"),
        (lambda: pa.Pipeline([LAYER], stages=2), ValueError, "2 stages need at least 2 layers"),
        (lambda: pa.Pipeline([LAYER], stages=True), TypeError, "stages"),
        (lambda: pa.Pipeline([LAYER] * 3, stages=[1, 1]), ValueError, "adds up to 2"),
        (lambda: pa.Pipeline([LAYER] * 3, stages=[3, 0]), ValueError, r"stages\[1\]"),
        (lambda: pa.Pipeline([LAYER], launcher=pa.External()), ValueError, "needs stages"),
        (lambda: pa.Pipeline([LAYER], launcher=pa.Local), TypeError, "launcher"),
        (lambda: pa.Pipeline([LAYER], timeout=0), ValueError, "timeout"),
        (lambda: pa.Pipeline([LAYER], heartbeat_timeout=float("nan")), ValueError, "heartbeat"),
        (lambda: pa.Pipeline([LAYER], max_in_flight=0), ValueError, "max_in_flight"),
        (lambda: pa.Pipeline([LAYER], seed=1.5), TypeError, "seed"),
        (lambda: pa.Layer(3), TypeError, "fn"),
        (lambda: pa.Layer(len, np.ones(1), init=len), ValueError, "either params or init"),
        (lambda: pa.Shared("w", [1.0]), TypeError, "needs an array"),
        (lambda: pa.External("7700"), ValueError, "HOST:PORT"),
        (lambda: pa.External(token=""), ValueError, "token"),
        (lambda: pa.Topology(stages=0), ValueError, "stages"),
        (lambda: trainer(schedule="zigzag"), ValueError, "schedule"),
        (lambda: trainer(microbatch=4), TypeError, r"^Trainer\(\) .*'microbatch'.*'microbatches'"),
        (lambda: trainer(stage=2), TypeError, r"^Trainer\(\) .*Did you mean 'stages'"),
        (
            lambda: pa.Layer(len, state={"n": jax.new_ref(1.0)}),
            TypeError,
            r"state\['n'\] is a jax.new_ref",
        ),
        (lambda: pa.Layer(len, jax.new_ref(1.0)), TypeError, "params is a jax.new_ref"),
        (lambda: trainer(microbatches=0), ValueError, "microbatches"),
        (lambda: trainer(schedule="zb-v", stages=[2, 2]), ValueError, "stages as a count"),
        (lambda: trainer(schedule="interleaved", stages=3), ValueError, "at least 6 layers"),
        (lambda: pa.Trainer([LAYER], len, optax.sgd), TypeError, "optimizer"),
    ],
)
def test_wrong_arguments_are_named(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_topology_numbers_ranks_by_stage_then_replica_then_shard():
    topology = pa.Topology(stages=2, replicas=3, shards=2)
    coords = [(s, r, d) for s in range(2) for r in range(3) for d in range(2)]
    assert topology.size == 12
    assert [topology.coords(rank) for rank in range(12)] == coords
    assert [topology.rank(*place) for place in coords] == list(range(12))
    assert topology.peers(9, "stages") == [3, 9]
    assert topology.peers(9, "replicas") == [7, 9, 11]
    assert topology.peers(9, "shards") == [8, 9]
    with pytest.raises(ValueError, match="axis"):
        topology.peers(0, "model")
    with pytest.raises(ValueError, match="rank"):
        topology.coords(12)
