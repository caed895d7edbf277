"""Stages use JAX's persistent cache if, and only if, their caller or their host asks for it."""

import os

import jax
import numpy as np
import pytest

import pipeactor as pa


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
