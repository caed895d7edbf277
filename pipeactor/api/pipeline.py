"""Inference across processes."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from typing import Any, Self

from pipeactor.api import cautions, options, streaming
from pipeactor.api.sequence import Sequence
from pipeactor.checkpoint import arguments
from pipeactor.controller import deadlines, observation, warmup
from pipeactor.controller.admission import AdmissionQueue
from pipeactor.controller.deployment import Deployment, Worker
from pipeactor.controller.driver import Cluster
from pipeactor.controller.exclusive import Exclusive
from pipeactor.controller.inference import Inference
from pipeactor.controller.persistence import Persistence, Restored
from pipeactor.controller.recovery import Recovery
from pipeactor.controller.snapshots import Snapshots
from pipeactor.core import checks
from pipeactor.core.layer import Layer
from pipeactor.core.topology import Topology
from pipeactor.errors import PipelineClosed, PipelineError
from pipeactor.launch.base import Launcher
from pipeactor.plan.cut import even_cut
from pipeactor.protocol import messages as m
from pipeactor.worker.training import TrainConfig


class Pipeline:
    """A list of layers, cut into stages that run in processes of their own.

    >>> async with Pipeline(layers, stages=2) as pipe:
    ...     y = await pipe(x)

    Args:
        stages: A count, or a list of layer counts. By default one per layer, as far as this
            machine's accelerators, or else its cores, go.
        replicas: Copies of the whole pipeline, which share the requests.
        shards, devices: One stage replica is `shards` processes with `devices` devices each.
        launcher: Who starts the ranks. By default `Local()`.
        seed: Decides the keys that `init` and the layers get.
        example: One input, by which the cut is balanced and the stages compile at start.
        max_in_flight: How many requests may be inside at once. Further callers wait.
        timeout: Seconds for one call or step, its wait in line included.
        heartbeat_timeout: Seconds of silence after which a stage counts as lost.
        start_timeout: Seconds for all ranks to be ready.
        restarts: How often a lost stage is replaced before `StageLost` is final.
    """

    _cluster: Cluster
    _deployment: Deployment
    _recovery: Recovery
    _inference: Inference
    _exclusive: Exclusive
    _persistence: Persistence
    _snapshots: Snapshots | None = None
    _snapshot_dir: str | None = None
    _snapshot_every = 1

    def __init__(
        self,
        layers: Iterable[Layer],
        *,
        stages: int | list[int] | tuple[int, ...] | None = None,
        replicas: int = 1,
        shards: int = 1,
        devices: int = 1,
        launcher: Launcher | None = None,
        seed: int = 0,
        example: Any = None,
        max_in_flight: int | None = None,
        timeout: float | None = None,
        heartbeat_timeout: float = 10.0,
        start_timeout: float = 600.0,
        restarts: int = 0,
    ) -> None:
        self._layers = options.checked_layers(layers)
        cautions.about_keywords(self._layers)
        self._launcher = options.checked_launcher(launcher)
        self._devices = checks.integer("devices", devices)
        self._seed = checks.integer("seed", seed, -(2**63), 2**64)
        self._example = example
        self._timeout = None if timeout is None else checks.seconds("timeout", timeout)
        self._heartbeat_timeout = checks.seconds("heartbeat_timeout", heartbeat_timeout)
        self._start_timeout = checks.seconds("start_timeout", start_timeout)
        self._restarts = checks.integer("restarts", restarts, 0)
        copies = Topology(1, replicas, shards).size
        chunks, size = len(self._place_chunks(1)), len(self._layers)
        self._counts: list[int] | None = None
        if isinstance(stages, (list, tuple)):
            if chunks > 1:
                raise ValueError("a schedule with several pieces per stage takes stages as a count")
            self._counts = options.checked_counts(stages, size)
            stages = len(stages)
        count = options.stage_count(stages, size, chunks, self._launcher, self._devices, copies)
        self._topology = Topology(count, replicas, shards)
        if max_in_flight is None:
            max_in_flight = max(8, 4 * count) * replicas
        max_in_flight = checks.integer("max_in_flight", max_in_flight)
        # Shards must take requests in one order, but several chunks are fed from several sides.
        self._admission = AdmissionQueue(1 if chunks > 1 and shards > 1 else max_in_flight)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running = self._closed = False

    def _place_chunks(self, stages: int) -> tuple[int, ...]:
        """The stage of each chunk of the model."""
        return tuple(range(stages))

    def _train_config(self) -> TrainConfig | None:
        return None

    async def start(self) -> Self:
        """Start the ranks and load the layers. If that fails, no process is left."""
        if self._closed:
            raise PipelineClosed("the pipeline is closed, and cannot be started again")
        if self._loop is not None:
            raise PipelineError("the pipeline has already been started")
        self._loop = asyncio.get_running_loop()
        use_mesh = any(layer.specs is not None for layer in self._layers)
        self._cluster = Cluster(self._topology, self._devices, self._heartbeat_timeout, use_mesh)
        try:
            async with deadlines.starting(self._cluster, self._start_timeout):
                await self._deploy()
            self._cluster.check()
        except BaseException:
            await self.aclose()
            raise
        self._recovery = Recovery(
            self._deployment, self._restarts, self._start_timeout, self._reinstate
        )
        self._inference = Inference(
            self._deployment, self._recovery, self._admission, self._timeout
        )
        self._exclusive = Exclusive(
            self._cluster,
            self._recovery,
            self._admission,
            self._persistence,
            self._snapshots,
            self._timeout,
        )
        self._running = True
        return self

    async def _deploy(self) -> None:
        cluster, chunk_stages = self._cluster, self._place_chunks(self._topology.stages)
        counts = self._counts or even_cut(len(self._layers), len(chunk_stages))
        self._deployment = Deployment(
            cluster, self._layers, counts, chunk_stages, self._seed, self._train_config()
        )
        self._persistence = Persistence(cluster)
        await cluster.launch(self._launcher)
        await cluster.gather(cluster.ranks)
        if self._restarts:
            self._deployment.compare_inits = self._train_config() is None
            self._snapshots = Snapshots(
                self._deployment, self._persistence, self._snapshot_dir, self._snapshot_every
            )
        await self._load()

    async def _load(self) -> None:
        example = self._warmup()
        if example is not None:
            await warmup.fit(self._deployment, example, recut=self._counts is None)
        await self._deployment.load(self._cluster.ranks)
        if example is not None:
            await warmup.warm_up(self._deployment, example)

    def _warmup(self) -> warmup.Example | None:
        return None if self._example is None else warmup.Example(self._example)

    async def _reinstate(self) -> None:
        """After lost ranks have been replaced, bring back what the model had become."""
        if self._snapshots is not None:
            await self._snapshots.reinstate()

    async def aclose(self) -> None:
        """End the ranks. Calls in flight raise `PipelineClosed`. Closing twice is harmless."""
        if self._loop is not None and not self._closed:
            self._check_loop()
        was_running, self._running, self._closed = self._running, False, True
        if was_running:
            self._exclusive.closed = True
        if self._loop is not asyncio.get_running_loop():
            return
        try:
            if was_running and self._snapshots is not None and not self._recovery.under_way:
                await self._snapshots.before_close()
        finally:
            try:
                await self._cluster.close()
            finally:
                if self._snapshots is not None:
                    self._snapshots.delete()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _check_loop(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise PipelineError("a pipeline belongs to the event loop that started it")

    def _check_running(self) -> None:
        if self._closed:
            raise PipelineClosed("the pipeline is closed")
        if not self._running:
            raise PipelineClosed(
                "the pipeline has not started: use `async with` or `await start()`"
            )
        self._check_loop()

    @property
    def workers(self) -> list[Worker]:
        """By rank: `.rank`, `.stage`, `.replica`, `.shard`, `.pid`, `.host` and `.layers`."""
        if not hasattr(self, "_inference"):
            raise PipelineClosed("the pipeline has not started, so it has no workers")
        return list(self._deployment.workers)

    async def __call__(self, x: Any, *, key: Any = None) -> Any:
        """The model's output. `key` is for layers that take one; by default each call's is new."""
        self._check_running()
        return await self._inference.call(x, key)

    def map(
        self, xs: Iterable[Any] | AsyncIterable[Any], *, key: Any = None
    ) -> AsyncGenerator[Any, None]:
        """The outputs for `xs`, in order. It reads at most `max_in_flight` items ahead."""
        self._check_running()
        if not isinstance(xs, (Iterable, AsyncIterable)):
            raise TypeError(f"xs must be an iterable or an async iterable, not {type(xs).__name__}")
        return streaming.stream(self._inference, xs, key)

    def sequence(self) -> Sequence:
        """An `async with` block whose calls update a private copy of the layers' state."""
        self._check_running()
        return Sequence(self._inference)

    async def params(self) -> list[Any]:
        """Each layer's parameters, as NumPy arrays. A tied leaf appears at each of its places."""

        async def fetch() -> list[Any]:
            topology = self._topology
            ranks = [rank for rank in self._cluster.ranks if topology.coords(rank)[1] == 0]
            shares = await self._cluster.ask(lambda id, _: m.Params(id), ranks)
            return self._deployment.by_layer(shares.values())

        self._check_running()
        return await self._exclusive.run("params()", fetch)

    async def restore(self, folder: str | os.PathLike[str]) -> Any:
        """Load a checkpoint, written under any layout, and give its `extra`.

        A `Pipeline` takes the parameters and layer state. A `Trainer` also takes the optimizer's
        state, the step count and the seed. After a `CheckpointError` nothing has changed.
        """
        self._check_running()
        path = arguments.folder("folder", folder)
        found = await self._exclusive.on_disk(
            "restore()",
            lambda: self._persistence.restore(path, lambda found: self._restored(path, found)),
        )
        return found.extra

    def _restored(self, folder: str, found: Restored) -> None:
        self._deployment.compare_inits = False
        if self._snapshots is not None:
            self._snapshots.restored(folder, found)

    async def stats(self) -> observation.Stats:
        """What each rank has done so far, by rank. It answers while the stages compute."""
        self._check_running()
        return await self._recovery.retrying(lambda: observation.stats(self._deployment))

    def trace(self, path: str | os.PathLike[str]) -> contextlib.AbstractAsyncContextManager[None]:
        """An `async with` block whose timeline is written to `path`: Chrome's JSON, or ".svg"."""
        self._check_running()
        return observation.trace(self._deployment, self._recovery, path)
