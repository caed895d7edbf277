"""Stages use JAX's persistent cache if, and only if, their caller or their host asks for it."""

import contextlib
import os

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

import pipeactor as pa
from tests.support import python, reserved_port


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.delenv("JAX_ENABLE_COMPILATION_CACHE", raising=False)
    monkeypatch.chdir(tmp_path)
    wanted = {"jax_compilation_cache_dir": "cache", "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in wanted}
    jax.jit(lambda: 0)()  # this process keeps the cache that it has at its first compilation
    for name, value in wanted.items():
        jax.config.update(name, value)
    yield tmp_path / "cache"
    for name, value in before.items():
        jax.config.update(name, value)


async def _hits(launcher=None):
    hits = []

    def listen(key):
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))

    layers = [
        pa.Layer(lambda _, x: x + 1, init=listen),
        pa.Layer(lambda _, y: (y, hits.count("/jax/compilation_cache/cache_hits")), jit=False),
    ]
    async with pa.Pipeline(layers, stages=1, launcher=launcher) as pipe:
        y, count = await pipe(np.ones(3, np.float32))
    np.testing.assert_array_equal(y, 2)
    return count


async def test_a_second_start_finds_its_programs_in_the_callers_cache(cache):
    assert [await _hits(), await _hits()] == [0, 1]
    assert os.listdir(cache)


async def test_a_stages_own_variable_wins(cache):
    await _hits(pa.Local(env={"JAX_COMPILATION_CACHE_DIR": str(cache.with_name("own"))}))
    assert os.listdir(cache.with_name("own")) and not cache.exists()


@pytest.mark.full
@pytest.mark.parametrize("shared", [pytest.param(True, marks=pytest.mark.full), False])
async def test_the_shards_of_a_stage_use_the_cache_only_if_they_share_it(tmp_path, shared):
    def main(group):
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        layout = jax.NamedSharding(group.mesh, jax.P("model"))
        for _ in range(2):
            jax.clear_caches()
            jax.jit(lambda: jax.numpy.arange(4) + 1, out_shardings=layout).lower().compile()
            multihost_utils.sync_global_devices("the first shard has written")
        return [
            f"/jax/compilation_cache/{e}" in events
            for e in ("compile_requests_use_cache", "cache_hits")
        ]

    with reserved_port() as port, contextlib.ExitStack() as stack:
        for rank in range(2):
            env = {
                "JAX_COMPILATION_CACHE_DIR": str(tmp_path / ("all" if shared else f"node{rank}")),
                "JAX_ENABLE_COMPILATION_CACHE": "true",
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
                "PIPEACTOR_TOKEN": "secret",
            }
            options = ["--rank", rank, "--coordinator", f"127.0.0.1:{port}"]
            stack.enter_context(python("-m", "pipeactor.stage", *options, env=env))
        launcher = pa.External(f"127.0.0.1:{port}", token="secret")
        first, second = await pa.spawn(main, pa.Topology(shards=2), launcher)
    # On CPUs each process has keys of its own, so only the one that writes can hit.
    assert [*first, second[0]] == [shared] * 3
    assert bool(list(tmp_path.glob("*/stage-0-replica-0/*"))) == shared
