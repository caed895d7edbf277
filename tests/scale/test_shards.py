import asyncio
import json
import logging
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import pipeactor as pa
from pipeactor import spmd
from tests.scale import network
from tests.support import assert_close, assert_same_bits, eventually, is_running

HERE = pa.InProcess()
ROWS, COLUMNS = 16, 256
SPECS = {"up": P(None, "model"), "down": P("model")}


def init(key):
    up, down = jax.random.normal(key, (2, ROWS, COLUMNS)) / 8
    return {"up": up, "down": down.T}


def by_hand(params, x):
    """`network.block`, with its collective written out."""

    def part(params, x):
        return x + spmd.psum(jnp.tanh(x @ params["up"]) @ params["down"], "model")

    return jax.shard_map(part, in_specs=(SPECS, P()), out_specs=P())(params, x)


def gate(_, x):
    """Plain Python that acts differently on each shard."""
    command, x = x
    if command == "fail" and spmd.process_id() == 1:
        raise KeyError("only here")
    if command == "measure":
        parts = [shard.data for array in jax.live_arrays() for shard in array.addressable_shards]
        return sorted(part.size for part in parts)[::-1], x
    return None, x + spmd.process_id()  # the first shard's result counts


def carried(fn):
    return lambda params, x: (x[0], fn(params, x[1]))


def loss(y, targets):
    return ((y[1] - targets) ** 2).mean()


@pytest.mark.quick
@pytest.mark.full
async def test_a_stage_of_two_processes_with_two_devices_each():
    layers = [pa.Layer(gate, jit=False), pa.Layer(carried(by_hand), init=init, specs=SPECS)]
    optimizer = optax.adam(0.01, eps=1e-3)
    x, targets = np.random.default_rng(0).normal(size=(2, 4, ROWS)).astype(np.float32)
    async with pa.Pipeline(layers, stages=1, launcher=HERE) as whole:
        params = (await whole.params())[1]
    options = {"stages": 1, "shards": 2, "devices": 2, "microbatches": 2, "schedule": "zb-h1"}
    async with pa.Trainer(layers, loss, optimizer, **options) as trainer:
        assert_close((await trainer.params())[1], params)

        for failing in (trainer(("fail", x)), trainer.step(("fail", x), targets)):
            with pytest.raises(pa.StageError, match="only here") as caught:
                await failing
            assert (caught.value.rank, caught.value.layer) == (1, 0)

        state = optimizer.init(params)
        for _ in range(2):
            await trainer.step(("", x), targets)
            grads = jax.grad(lambda p: loss((None, network.block(p, x)), targets))(params)
            updates, state = optimizer.update(grads, state)
            params = optax.apply_updates(params, updates)
        # Parameters, gradients and both moments, of two matrices, on two devices.
        sizes, _ = await trainer(("measure", x))
        assert max(sizes) == ROWS * COLUMNS // 4
        assert sizes.count(max(sizes)) >= 4 * 2 * 2
        assert_close((await trainer.params())[1], params, 1e-4, 1e-5)

        outputs = await asyncio.gather(*(trainer(("", x * i)) for i in range(20)))
        assert_close(
            [y for _, y in outputs], [network.block(params, x * i) for i in range(20)], 1e-4, 1e-4
        )


@pytest.mark.full
async def test_sharded_stages_under_zb_v_with_state_and_differently_sharded_activations():
    def rows(w, x, *, state):
        return jax.lax.with_sharding_constraint(x * w + state, P("model")), state + 1

    def columns(w, x):
        return jax.lax.with_sharding_constraint(jnp.tanh(x * w), P(None, "model"))

    # Wide enough for the activations to be pulled.
    w, x = np.random.default_rng(0).normal(size=(2, 4, 40_000)).astype(np.float32)
    first = [pa.Layer(rows, w[0], state=np.float32(0), specs=P("model")), pa.Layer(columns, w[1])]
    second = [pa.Layer(rows, w[2], state=np.float32(0)), pa.Layer(columns, w[3], specs=P("model"))]

    def model(w, x, count):
        return jnp.tanh((jnp.tanh((x * w[0] + count) * w[1]) * w[2] + count) * w[3])

    options = {"stages": 2, "shards": 2, "microbatches": 2, "schedule": "zb-v"}
    trainer = pa.Trainer(first + second, lambda y, _: y.sum() / 2, optax.sgd(0.1), **options)
    async with trainer:
        await trainer.step(x, None)
        w -= 0.1 * jax.grad(lambda w: model(w, x, 0).sum() / 2)(w)
        assert_close(await trainer.params(), list(w), 1e-4, 1e-4)
        w = np.stack(await trainer.params())
        async with trainer.sequence() as sequence:
            outputs = await asyncio.gather(sequence(x[:2]), trainer(x[:2]), sequence(x[:2]))
        assert_close(outputs, [model(w, x[:2], count) for count in (1, 1, 2)], 1e-4, 1e-4)
        assert all(stats.bytes_pulled > 0 for stats in await trainer.stats())


@pytest.mark.full
async def test_traces_begin_and_end_while_calls_pass_through_shards(tmp_path):
    """A trace's requests reach the later stage's shards in different places among the calls."""
    # The shards exchange the result of plain Python, so they must take it at the same moment.
    layers = [pa.Layer(lambda _, x: x + 1, jit=False)] * 2
    async with pa.Pipeline(layers, stages=2, shards=2, timeout=20) as pipe:
        tracing = True

        async def keep_calling(x):
            while tracing:
                assert await pipe(x) == x + 2

        await pipe(np.float32(0))
        async with asyncio.TaskGroup() as callers:
            for x in np.arange(4, dtype=np.float32):
                callers.create_task(keep_calling(x))
            for _ in range(15):
                async with pipe.trace(tmp_path / "run.json"):
                    assert await pipe(np.float32(-2)) == 0
                events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
                assert {e["pid"] for e in events if e.get("cat") == "forward"} == {0, 1, 2, 3}
            tracing = False


@pytest.mark.parametrize(
    ("specs", "error", "words"),
    [
        ({"w": P(None, "model")}, ValueError, r"odd.*params\['w'\].*2 devices.*do not divide 3"),
        ({"w": P("data")}, ValueError, r"odd.*params\['w'\].*names the axis 'data'"),
        ({"w": P(None, None, "model")}, ValueError, r"odd.*params\['w'\].*shape \(4, 3\)"),
        ({"v": P()}, ValueError, "odd.*not a prefix tree"),
        ({"w": "model"}, TypeError, "PartitionSpec"),
    ],
)
async def test_bad_specs_name_the_layer_and_the_leaf(specs, error, words):
    with pytest.raises(error, match=words):
        layer = pa.Layer(lambda _, x: x, {"w": np.ones((4, 3))}, specs=specs, name="odd")
        await pa.Pipeline([layer], devices=2, launcher=HERE).start()


async def test_init_gives_the_same_parameters_on_any_mesh():
    async def params(devices):
        layer = pa.Layer(network.block, init=init, specs=lambda p: dict.fromkeys(p, P("model")))
        async with pa.Pipeline([layer], devices=devices, launcher=HERE) as pipe:
            return await pipe.params()

    assert_same_bits(await params(4), await params(1))


@pytest.mark.full
async def test_spawn_gives_each_stage_a_world_of_its_own_on_its_own_address(monkeypatch):
    async def main(group):
        ones = jax.jit(lambda: jnp.ones(4), out_shardings=NamedSharding(group.mesh, P("model")))()
        total = float(jax.jit(jnp.sum)(ones * (group.stage + 1)))
        totals = await group.along("stages").all_gather(total)
        sockets = psutil.Process().net_connections()
        hosts = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
        return totals, dict(group.mesh.shape), jax.device_count(), spmd.process_id(), hosts

    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")  # which gRPC must not use
    results = await pa.spawn(main, pa.Topology(stages=2, shards=2), devices=2, start_timeout=120)
    assert results == [([4, 8], {"model": 4}, 4, rank % 2, {"127.0.0.1"}) for rank in range(4)]


@pytest.mark.full
async def test_a_rank_program_that_fails_on_one_shard_ends_its_waiting_sibling():
    async def main(group):
        if group.shard == 1:
            raise KeyError("only here")
        await asyncio.Event().wait()

    with pytest.raises(pa.StageError, match="only here"):
        await pa.spawn(main, pa.Topology(shards=2))


@pytest.mark.full
async def test_closing_with_a_frozen_shard_logs_it_and_ends_both(caplog, capfd):
    async with pa.Pipeline([pa.Layer(lambda _, x: x + 1)], shards=2) as pipe:
        assert await pipe(1) == 2
        pids = [worker.pid for worker in pipe.workers]
        os.kill(pids[1], signal.SIGSTOP)
        await eventually(lambda: psutil.Process(pids[1]).status() == psutil.STATUS_STOPPED)
    assert not any(map(is_running, pids))
    (record,) = [r for r in caplog.records if r.levelno == logging.WARNING and "leave" in r.message]
    assert 1 in record.args[0]
    assert "[rank 0] jax.distributed did not shut down" in capfd.readouterr().err
