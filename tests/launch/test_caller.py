"""The caller leaves the accelerators to its stages, and hands its JAX settings on to them."""

import contextlib
import logging
import os

import jax
import numpy as np
import psutil
import pytest
from jax._src import config as private

import pipeactor as pa
from pipeactor.core import settings
from pipeactor.launch import caller, local, resources
from tests.support import assert_close, finished, python

# The caller has a backend that stands for a TPU, and says when it starts. The stages have the CPU.
ON_A_TPU_HOST = """
import asyncio, os, jax, numpy as np, pipeactor as pa
from jax.extend.backend import register_backend_factory
from pipeactor.launch import resources
register_backend_factory("abacus", lambda: print("the chips are taken"), priority=500)
resources.detect = lambda *_: resources.Hardware("tpu", [0], 1, [], ["0", "1"])

def stage(_, x, *, key):
    return os.environ["TPU_VISIBLE_CHIPS"], int(os.environ["TPU_PROCESS_PORT"]) > 0, key

async def main():
    launcher = pa.Local(env={"JAX_PLATFORMS": "cpu"})
    async with pa.Pipeline([pa.Layer(stage, jit=False)], launcher=launcher) as pipe:
        chips, has_port, key = await pipe(jax.numpy.ones(2), key=jax.random.key(0))
        print(chips, has_port, key.device.platform)
asyncio.run(main())
print(jax.config.jax_platforms)
"""


@pytest.mark.full
async def test_keys_and_arrays_in_the_caller_take_no_accelerator():
    with python("-c", ON_A_TPU_HOST, env={"JAX_PLATFORMS": "abacus,cpu"}) as process:
        assert await finished(process) == (0, "0 True cpu\nabacus,cpu\n", "")


def test_blocks_may_end_in_any_order():
    before, first, second = jax.config.jax_platforms, contextlib.ExitStack(), caller.on_cpu()
    first.enter_context(caller.on_cpu())
    with second:
        first.close()
        assert jax.config.jax_platforms == "cpu"
    assert jax.config.jax_platforms == before


def test_a_caller_that_already_holds_an_accelerator_is_warned(monkeypatch, caplog):
    jax.devices()
    caller.warn_if_on_accelerator()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    caller.warn_if_on_accelerator()
    ((_, level, text),) = caplog.record_tuples
    assert level == logging.WARNING and "already started JAX on gpu" in text


def on_accelerator(monkeypatch, platform):
    """A module whose arrays have made the caller take the host's accelerators."""
    from flax import nnx

    net = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    gpus, chips = (["0"], []) if platform == "gpu" else ([], ["0"])
    hardware = resources.Hardware(platform, [0], 1, gpus, chips)
    monkeypatch.setattr(resources, "detect", lambda *_: hardware)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    return pa.Model(net)


async def test_a_module_built_on_the_tpu_is_refused_before_any_stage_starts(monkeypatch):
    pipe = pa.Pipeline(on_accelerator(monkeypatch, "tpu"), stages=1, example=np.ones(2))
    monkeypatch.setattr(local, "StageProcess", None)
    with pytest.raises(pa.PipelineError, match=r"holds the host's chips.* init=") as raised:
        await pipe.start()
    assert not hasattr(raised.value, "__notes__")


@pytest.mark.full
async def test_a_module_built_on_the_gpu_leaves_it_to_the_stages_or_is_blamed(monkeypatch, caplog):
    model, x = on_accelerator(monkeypatch, "gpu"), np.ones(2, np.float32)
    launcher = pa.Local(env={"JAX_PLATFORMS": "cpu"})
    async with pa.Pipeline(model, stages=1, example=x, launcher=launcher) as pipe:
        assert psutil.Process(pipe.workers[0].pid).environ()["CUDA_VISIBLE_DEVICES"] == "0"
    assert "init=" in caplog.text

    launcher = pa.Local(env={"JAX_PLATFORMS": "abacus"})  # as if the device were busy
    with pytest.raises(pa.PipelineError, match=r"(?s)abacus.*holds memory on the devices.* init="):
        await pa.Pipeline(model, stages=1, example=x, launcher=launcher).start()


@pytest.mark.parametrize("launcher", [pa.InProcess(), pa.Local()], ids=["threads", "processes"])
async def test_stages_have_the_callers_settings_however_they_were_set(launcher):
    def noise(_, x, *, key):
        names = ("jax_numpy_dtype_promotion", "jax_explicit_x64_dtypes", "jax_debug_nans")
        bits = jax.random.uniform(jax.random.key(1), (4,))
        return bits + x, [str(jax.config.values[name]) for name in names]

    x = np.ones(4, np.float32)
    usual, _ = noise(None, x, key=None)
    jax.config.update("jax_random_seed_offset", 5)
    try:
        with (
            jax.threefry_partitionable(False),
            jax.numpy_dtype_promotion("strict"),
            private.explicit_x64_dtypes("allow"),  # an enum, with no public context manager
        ):
            expected, seen = noise(None, x, key=None)
            with jax.debug_nans(True):
                pipe = await pa.Pipeline([pa.Layer(noise)], launcher=launcher).start()
        try:
            y, theirs = await pipe(x)
        finally:
            await pipe.aclose()
    finally:
        jax.config.update("jax_random_seed_offset", 0)
    assert theirs == seen
    assert_close(y, expected)
    assert not np.allclose(expected, usual)


def test_a_flag_of_a_later_jax_is_inherited_even_if_the_stage_defines_it_late(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    values = jax.config.values | {"jax_round_to_odd": True, "jax_log_rounding": True}
    with monkeypatch.context() as later:
        later.setattr(type(jax.config), "values", values)
        inherited = settings.current()
    settings.apply_to_process(inherited)
    assert os.environ == {"JAX_ROUND_TO_ODD": "True"}


def test_what_belongs_to_one_process_stays_behind():
    own = {"jax_platforms", "jax_num_cpu_devices", "jax_cuda_visible_devices", "jax_default_device"}
    own |= {"jax_transfer_guard", "jax_compilation_cache_dir", "jax_cpu_enable_async_dispatch"}
    assert own <= jax.config.values.keys() - settings.current().keys()


async def test_tracing_a_model_takes_no_accelerator():
    program = ON_A_TPU_HOST.partition("def stage")[0] + (
        "model = pa.Model(lambda w, x, *, state: (w * x, state + 1), np.ones(2), state=0)\n"
        "pa.Pipeline(model, example=np.ones(2))\n"
        "print(*jax.extend.backend.backends())"
    )
    with python("-c", program, env={"JAX_PLATFORMS": "abacus,cpu"}) as process:
        assert await finished(process) == (0, "cpu\n", "")
