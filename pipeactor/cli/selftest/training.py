"""The parts of the self-test that train."""

import os
import signal
import statistics
import tempfile
import time
from typing import Any

import numpy as np
import optax

from pipeactor import Layer, Topology, Trainer
from pipeactor.cli.selftest import model
from pipeactor.cli.selftest.runner import WrongResultError
from pipeactor.launch.base import Launcher

_TINY_MICROBATCHES, _TIMED_STEPS = 32, 20


def _trainer(launcher: Launcher, topology: Topology, devices: int = 1, **options: Any) -> Trainer:
    return Trainer(
        model.layers(sharded=topology.shards * devices > 1),
        model.loss,
        model.OPTIMIZER,
        stages=topology.stages,
        replicas=topology.replicas,
        shards=topology.shards,
        devices=devices,
        microbatches=model.MICROBATCHES,
        stack=1,
        launcher=launcher,
        **options,
    )


async def steps(launcher: Launcher, topology: Topology, devices: int = 1, **options: Any) -> str:
    async with _trainer(launcher, topology, devices, **options) as trainer:
        losses = [(await trainer.step(*batch)).loss for batch in model.BATCHES]
        return model.compare(losses, await trainer.params())


async def checkpoint(launcher: Launcher, topology: Topology) -> str:
    """The second step runs on one stage, from what the first has saved."""
    first, second = model.BATCHES
    with tempfile.TemporaryDirectory(prefix="pipeactor-doctor-") as folder:
        async with _trainer(launcher, topology) as trainer:
            losses = [(await trainer.step(*first)).loss]
            await trainer.save(folder)
        async with _trainer(launcher, Topology()) as trainer:
            await trainer.restore(folder)
            losses.append((await trainer.step(*second)).loss)
            return model.compare(losses, await trainer.params())


async def recovery(launcher: Launcher, topology: Topology) -> str:
    first, second = model.BATCHES
    async with _trainer(launcher, topology, restarts=1) as trainer:
        losses = [(await trainer.step(*first)).loss]
        killed, started = trainer.workers[-1].pid, time.monotonic()
        os.kill(killed, signal.SIGKILL)
        losses.append((await trainer.step(*second)).loss)
        seconds = time.monotonic() - started
        if trainer.workers[-1].pid == killed:
            raise WrongResultError("the stage was not replaced")
        return f"back in {seconds:.1f} s, and {model.compare(losses, await trainer.params())}"


async def dispatch(launcher: Launcher, topology: Topology) -> str:
    """The layers do next to nothing, so the time is that of launching programs and of messages."""
    layers = [Layer(lambda w, x: w * x, np.float32(1))] * topology.stages
    x, laps = np.ones(_TINY_MICROBATCHES, np.float32), []
    async with Trainer(
        layers,
        lambda y, _: y.mean(),
        optax.sgd(0.0),
        stages=topology.stages,
        microbatches=_TINY_MICROBATCHES,
        stack=1,
        launcher=launcher,
    ) as trainer:
        await trainer.step(x, None)
        for _ in range(_TIMED_STEPS):
            started = time.perf_counter()
            await trainer.step(x, None)
            laps.append(1000 * (time.perf_counter() - started))
    step = statistics.median(laps)
    return f"{step / len(x):.3f} ms each, in a step of {len(x)} that takes {step:.1f} ms"
