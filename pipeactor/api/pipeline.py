"""Inference across processes."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from typing import Any, Self

from pipeactor.api import exporting, options, user_warnings
from pipeactor.api.arrangement import Arrangement, Arranger, stages_by_lists
from pipeactor.api.budgets import Budgets
from pipeactor.api.checkpointer import Checkpointer
from pipeactor.api.explain_rows import verdict_of
from pipeactor.api.explanation import Explanation, explanation
from pipeactor.checkpoint import arguments
from pipeactor.checkpoint.options import RestoreOptions
from pipeactor.core import checks, sizes, trees
from pipeactor.core.layer import Layer
from pipeactor.core.topology import Topology
from pipeactor.errors import PipelineClosed, PipelineError
from pipeactor.frontend.model import Model
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.inference import streaming
from pipeactor.inference.caller import Inference
from pipeactor.inference.sequence import Sequence
from pipeactor.launch.base import Launcher
from pipeactor.observe import tracing
from pipeactor.observe.stats import RankStats, Stats
from pipeactor.params import conversion, set_params
from pipeactor.protocol import messages as m
from pipeactor.protocol.controller import State
from pipeactor.protocol.events import Ready
from pipeactor.recovery import replay
from pipeactor.recovery.operations import Operations
from pipeactor.recovery.recovery import Recovery, retrying
from pipeactor.recovery.snapshots import Snapshots
from pipeactor.runtime.caller import deadlines, startup
from pipeactor.runtime.caller.admission import AdmissionQueue
from pipeactor.runtime.caller.deployment import Deployment, Worker
from pipeactor.runtime.caller.driver import Driver
from pipeactor.train.caller.steps import Steps
from pipeactor.warmup import caller as warmup


class Pipeline:
    """A list of layers or a `Model`, cut into stages that run in processes of their own.

    >>> async with Pipeline(layers, stages=2) as pipe:
    ...     y = await pipe(x)

    Args:
        stages: A count, or a list of layer counts. By default one per layer, as far as this
            machine's accelerators, or else its cores, go. A `Model` takes only a count.
        replicas: Copies of the whole pipeline, which share the requests.
        shards, devices: One stage replica is `shards` processes with `devices` devices each.
        mesh: The size of each axis of a stage's mesh. By default it has the one axis "model".
        memory: What a stage may use on each device, such as "6GiB", or a list with one for each
            stage. By default most of the device.
        speeds: How fast each stage's machine is, relative to the others.
        launcher: Who starts the ranks. By default `Local()`.
        seed: Decides the keys that `init` and the layers get.
        example: One input, by which the cut is balanced and the stages compile at start. A
            `Model` needs it.
        max_in_flight: How many requests may be inside at once. Further callers wait.
        max_batch: The most calls that a stage runs in one program. 1 turns batching off.
        max_sequences: How many sequences may be open at once. A further one waits.
        timeout: Seconds for one call or step, its wait in line included.
        heartbeat_timeout: Seconds of silence after which a stage counts as lost.
        start_timeout: Seconds for all ranks to be ready.
        restarts: How often a lost stage is replaced before `StageLost` is final.
    """

    # These exist from the moment at which there is a `_driver`.
    _deployment: Deployment
    _snapshots: Snapshots
    _inference: Inference
    _operations: Operations
    _checkpoints: Checkpointer
    _steps: Steps | None = None
    _snapshot_dir: str | None = None
    _snapshot_every = 1
    _compiles_example = True
    _min_stages: int | None = None
    _before_resize: Arrangement | None = None

    def __init__(
        self,
        layers: Iterable[Layer] | Model,
        *,
        stages: int | list[int] | tuple[int, ...] | None = None,
        replicas: int = 1,
        shards: int = 1,
        devices: int | None = None,
        mesh: Mapping[str, int] | None = None,
        memory: int | str | list[int | str] | None = None,
        speeds: list[float] | None = None,
        launcher: Launcher | None = None,
        seed: int = 0,
        example: Any = None,
        max_in_flight: int | None = None,
        max_batch: int = 32,
        max_sequences: int | None = None,
        timeout: float | None = None,
        heartbeat_timeout: float = 10.0,
        start_timeout: float = 600.0,
        restarts: int = 0,
    ) -> None:
        given, stage, self._devices, axes = options.hardware(
            layers, replicas, shards, devices, mesh
        )
        user_warnings.about_keywords([given.layer] if isinstance(given, Model) else given)
        self._launcher = options.checked_launcher(launcher)
        self._seed = checks.integer("seed", seed, -(2**63), 2**64)
        self._example = example
        self._timeout = None if timeout is None else checks.seconds("timeout", timeout)
        self._heartbeat_timeout = checks.seconds("heartbeat_timeout", heartbeat_timeout)
        self._start_timeout = checks.seconds("start_timeout", start_timeout)
        self._max_batch = checks.integer("max_batch", max_batch)
        self._max_sequences = max_sequences
        if max_sequences is not None:
            self._max_sequences = checks.integer("max_sequences", max_sequences)
        self._restarts = checks.integer("restarts", restarts, 0)
        example, config = self._warmup(replicas), self._train_config()
        self._arranger = Arranger(
            given, stage, self._devices, axes, self._launcher, example, self._seed, config
        )
        stages = stages_by_lists(stages, memory, speeds)
        self._end_preloading = weakref.finalize(self, self._arranger.preload(stages))
        try:
            budgets = functools.partial(Budgets.of, memory, speeds)
            self._arranged = self._arranger.arrange(stages, budgets)
        except BaseException:
            self._end_preloading()
            raise
        count = self._topology.stages
        chunks = self._arranged.partition.chunks // count
        if max_in_flight is None:
            limits = [max(8, 4 * count) * replicas, self._max_batch * count * replicas]
        else:
            limits = [checks.integer("max_in_flight", max_in_flight)]
        if shards > 1:  # they do not batch
            del limits[1:]
        # Shards must take requests in one order, but several chunks are fed from several sides.
        self._admission = AdmissionQueue(*([1] if chunks > 1 and shards > 1 else limits))
        self._loop: asyncio.AbstractEventLoop | None = None
        self._driver: Driver | None = None
        self._started = self._closed = False

    @property
    def _topology(self) -> Topology:
        return self._arranged.topology

    def _train_config(self) -> TrainConfig | None:
        return None

    async def start(self) -> Self:
        """Start the ranks and load the layers. If that fails, no process is left."""
        if self._closed:
            raise PipelineClosed("the pipeline is closed, and cannot be started again")
        if self._loop is not None:
            raise PipelineError("the pipeline has already been started")
        self._loop = asyncio.get_running_loop()
        try:
            driver = await self._open()
            async with deadlines.starting(driver, self._start_timeout):
                await startup.launch(driver, driver.ranks)
                self._end_preloading()
                await startup.connect(driver, driver.ranks, self._setup)
                await self._load()
            driver.handle(Ready(self._restarts, self._min_stages))
            await driver.ready()
        except BaseException as error:
            await self.aclose()
            self._launcher._explain_failed_start(error)
            raise
        self._started = True
        return self

    async def _open(self) -> Driver:
        self._setup = startup.RankSetup(self._devices, mesh := self._arranger.mesh)
        driver = await startup.open_driver(
            self._launcher,
            self._topology,
            self._devices,
            self._heartbeat_timeout,
            self._start_timeout,
        )
        self._deployment = deployment = Deployment(driver, self._seed, self._train_config(), mesh)
        self._place()
        deployment.compare_inits = bool(self._restarts) and deployment.train_config is None
        deployment.max_batch = self._max_batch
        every = self._snapshot_every if self._restarts or self._min_stages else None
        self._snapshots = snapshots = Snapshots(deployment, self._snapshot_dir, every)
        driver.recover = recovery = Recovery(
            deployment, self._setup, snapshots, self._start_timeout, self._cut_anew
        )
        self._inference = Inference(
            deployment, recovery, self._admission, self._timeout, self._max_sequences
        )
        self._operations = Operations(driver, self._admission, snapshots, self._timeout)
        self._checkpoints = Checkpointer(deployment, self._operations, snapshots)
        self._driver = driver
        if self._closed:  # the close found no driver yet
            raise PipelineClosed("the pipeline is closed")
        return driver

    def _place(self) -> None:
        model, partition, _, _, devices, strategy, weights, _ = self._arranged[1:]
        self._deployment.place(model, partition, devices, strategy, weights)

    async def _plan(self) -> None:
        """Settle the cut for the ranks that have started. Raises ValueError if none fits."""
        arranger = self._arranger
        self._arranged = arranged = arranger.on_ranks(self._arranged, self._setup.found)
        self._place()
        if arranger.needs_measuring(arranged):
            found = await warmup.measure(self._deployment, arranger.example)
            self._arranged = arranger.of_layers(arranged, *found)
        elif arranged.strategy is None and len(set(arranged.budgets.speeds)) > 1:
            self._arranged = arranger.of_layers(arranged, None, None)
        self._place()

    async def _cut_anew(self, moves: dict[int, int] | None) -> None:
        driver = self._deployment.driver
        if driver.controller.undone is not None and self._before_resize is not None:
            self._arranged, self._before_resize, moves = self._before_resize, None, None
        if driver.topology != self._topology:
            if (strategy := self._arranged.strategy) is not None:
                self._arranger.microbatches = strategy.microbatches
            budgets = functools.partial(self._arranged.budgets.moved, moves)
            self._arranged = self._arranger.arrange(driver.topology.stages, budgets)
        await self._plan()

    async def _load(self) -> None:
        deployment = self._deployment
        await self._plan()
        await deployment.load(deployment.driver.ranks)
        if self._arranger.example is not None and self._compiles_example:
            await warmup.warm_up(deployment, self._arranger.example, self._steps)

    def _warmup(self, replicas: int) -> warmup.Example | None:
        return None if self._example is None else warmup.Example(self._example)

    async def aclose(self) -> None:
        """End the ranks. Calls in flight raise `PipelineClosed`. Closing twice is harmless.

        It first waits for a background save, and raises that one's error after the ranks' end.
        """
        if self._loop is not None and not self._closed:
            self._check_loop()
        was_running, self._closed = self._started and not self._closed, True
        self._end_preloading()
        if self._driver is None or self._loop is not asyncio.get_running_loop():
            return
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.push_async_callback(self._snapshots.delete)
            cleanup.callback(self._deployment.close)
            cleanup.push_async_callback(self._driver.close)
            if was_running:
                cleanup.push_async_callback(self._snapshots.before_close)
                await self._checkpoints.saved()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, kind: object = None, *_: object) -> None:
        with user_warnings.behind(kind):
            await self.aclose()

    def _check_loop(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise PipelineError("a pipeline belongs to the event loop that started it")

    def _running_driver(self) -> Driver:
        if self._closed:
            raise PipelineClosed("the pipeline is closed")
        if self._driver is None or not self._started:
            raise PipelineClosed(
                "the pipeline has not started: use `async with` or `await start()`"
            )
        self._check_loop()
        return self._driver

    @property
    def is_ready(self) -> bool:
        """Whether calls run now. They do not during a recovery, nor after a final loss."""
        return self._started and self._deployment.driver.controller.state is State.RUNNING

    @property
    def workers(self) -> list[Worker]:
        """Each `.rank`, `.stage`, `.replica`, `.shard`, `.pid`, `.host`, `.layers`, `.leaves`."""
        if not self._started:
            raise PipelineClosed("the pipeline has not started, so it has no workers")
        return list(self._deployment.workers)

    @property
    def plan(self) -> Explanation | None:
        """The plan that is running, as `explain` gives it.

        A list of layers has none before the stages have traced it, on the example or on a batch.
        """
        model, partition, strategy = (
            self._arranged.model,
            self._arranged.partition,
            self._arranged.strategy,
        )
        layout = model.layouts.params
        if self._started:
            deployment = self._deployment
            model, partition, strategy = deployment.model, deployment.partition, deployment.strategy
            layout = layout or deployment.layout
        if strategy is None or layout is None:
            return None
        steps, verdict = self._steps, None
        if steps is not None and steps.is_given is not None:
            verdict = verdict_of(steps.findings, steps.is_given)
        return explanation(strategy, model, partition, layout, bool(self._train_config()), verdict)

    async def __call__(self, x: Any, *, key: Any = None) -> Any:
        """The model's output. `key` is for layers that take one; by default each call's is new."""
        self._running_driver()
        return await self._inference.call(x, key)

    def map(
        self, xs: Iterable[Any] | AsyncIterable[Any], *, key: Any = None
    ) -> AsyncGenerator[Any, None]:
        """The outputs for `xs`, in order. It reads at most `max_in_flight` items ahead."""
        self._running_driver()
        if not isinstance(xs, (Iterable, AsyncIterable)):
            raise TypeError(f"xs must be an iterable or an async iterable, not {type(xs).__name__}")
        return streaming.stream(self._inference, xs, key)

    def sequence(self) -> Sequence:
        """An `async with` block whose calls update a private copy of the layers' state."""
        self._running_driver()
        return Sequence(self._inference)

    async def params(self) -> Any:
        """The parameters as NumPy arrays: a list by layer, or a `Model`'s own tree.

        A tied leaf appears at each of its places.
        """
        self._running_driver()
        return await self._operations.run("params()", self._deployment.params)

    async def set_params(self, params: Any) -> None:
        """Replace the parameters on all stages, or on none. `params` is shaped like `params()`.

        None keeps a leaf, or all that is below it. Calls that came earlier use the old values.
        What a `Trainer`'s optimizer took from the old values in its `init`, it takes from the new.
        """
        await self._assign("set_params()", set_params.pack, params)

    async def _assign(self, what: str, pack: replay.Pack, tree: Any) -> None:
        driver, deployment, snapshots = self._running_driver(), self._deployment, self._snapshots

        async def attempt() -> None:
            await snapshots.take_if_due()
            await driver.ready()
            by_rank = await pack(deployment, tree)
            size = sum(payload.nbytes for payload in by_rank) // self._arranger.stage.size
            kept = trees.map_leaves(copy.deepcopy, tree) if snapshots.enabled else None
            change = replay.assignment(deployment, pack, kept, size)
            await set_params.assign(driver, by_rank, lambda: snapshots.record(change))
            if snapshots.is_overfull:
                whole = await deployment.params()
                snapshots.supersede(replay.assignment(deployment, set_params.pack, whole, size))

        await self._operations.on_disk(what, attempt)

    async def restore(self, folder: str | os.PathLike[str], **options: Any) -> Any:
        """Load a checkpoint, written under any layout, and give its `extra`.

        A `Pipeline` takes the parameters and layer state. A `Trainer` also takes the optimizer's
        state, the step count and the seed. After a `CheckpointError` nothing has changed.

        Args:
            folder: A checkpoint, or a folder of them by step, of which the newest is taken.
            options: Those of `checkpoint.options.RestoreOptions`, such as `missing_ok=True`.
        """
        self._running_driver()
        request = m.Restore(0, arguments.folder("folder", folder), RestoreOptions.checked(options))
        found = await self._checkpoints.restore(request)
        return found and found.extra

    async def save_safetensors(
        self,
        folder: str | os.PathLike[str],
        convert: conversion.Convert | None = None,
        *,
        max_shard_size: int | str = "5GB",
    ) -> None:
        """Write the parameters in the Hugging Face layout. No process holds them all.

        Earlier weights in `folder` are replaced entirely or not at all, and its other files stay.

        Args:
            folder: A folder of the caller's, or a file whose name ends in ".safetensors".
            convert: From a tree like `params()` to a dict of arrays by name. It is traced. By
                default each array is named by its path, joined by ".".
            max_shard_size: A model that is larger is written in shards, with an index.
        """
        self._running_driver()
        if convert is not None:
            checks.function("convert", convert)
        attempt = functools.partial(
            exporting.export,
            self._deployment,
            arguments.local_path("folder", folder),
            conversion.by_paths if convert is None else convert,
            sizes.as_bytes("max_shard_size", max_shard_size),
        )
        await self._operations.on_disk("save_safetensors()", attempt)

    async def stats(self) -> Stats:
        """What each rank has done so far, by rank. It answers while the stages compute."""
        driver = self._running_driver()
        answers = await retrying(driver, lambda: driver.ask(lambda id, _: m.Inspect(id, False)))
        ranks = (
            RankStats(w.rank, w.stage, list(w.layers), **answers[w.rank]) for w in self.workers
        )
        deployment = self._deployment
        work = [
            float(len(deployment.partition.layers_on(s))) for s in range(len(deployment.devices))
        ]
        if (strategy := deployment.strategy) is not None:
            work = [each.seconds * each.device.speed for each in strategy.stages]
        return Stats(ranks, work)

    def trace(self, path: str | os.PathLike[str]) -> contextlib.AbstractAsyncContextManager[None]:
        """An `async with` block whose timeline is written to `path`: Chrome's JSON, or ".svg"."""
        self._running_driver()
        return tracing.trace(self._deployment, self._setup, path)
