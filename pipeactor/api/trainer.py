"""Training across processes."""

from __future__ import annotations

import copy
import functools
import itertools
import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, overload

from pipeactor.api import options, stepping, user_warnings
from pipeactor.api.budgets import Budgets
from pipeactor.api.pipeline import Pipeline
from pipeactor.api.skipped_steps import SkippedSteps
from pipeactor.checkpoint import arguments
from pipeactor.checkpoint.options import SaveOptions
from pipeactor.compute import keys
from pipeactor.core import checks, trees
from pipeactor.core.layer import Layer
from pipeactor.core.topology import Topology
from pipeactor.errors import PipelineError
from pipeactor.frontend.model import Model
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.params import optimizer_state
from pipeactor.protocol.events import Resize
from pipeactor.recovery import replay
from pipeactor.train.caller.steps import StepRequest, Steps
from pipeactor.warmup import caller as warmup

_MISSING: Any = object()


@dataclass(frozen=True)
class StepResult:
    """What a step gives. `step` is `step_count` afterwards, and `aux` the loss's metrics."""

    loss: float
    grad_norm: float
    step: int
    skipped: bool
    aux: Any = None


class Trainer(Pipeline):
    """A `Pipeline` that also trains. Every step applies on all ranks or on none.

    >>> async with Trainer(layers, loss, optax.adamw(1e-3), stages=2) as trainer:
    ...     result = await trainer.step(x, targets)

    Args:
        loss: `loss(y, targets)`, a scalar, as one process would compute it on the whole batch.
            With None, the model itself returns that, and `step` and its kin take no targets.
        optimizer: Any Optax transformation. It sees the tree that `params()` gives, with None at
            frozen leaves and at all but the earliest place of a tied leaf.
        schedule: One of `pipeactor.schedules.NAMES`, such as "1f1b" or "zb-v". By
            default the planner picks one.
        microbatches: How many microbatches each replica cuts its part of the batch into. By
            default the planner picks the number.
        per_microbatch: The layers see one microbatch at a time, so a batch norm normalizes each
            by itself. The loss is still the whole batch's.
        chunks: Chunks of the model per stage under "interleaved"; 2 by default.
        batch_axes: Where the rows are in each argument of `step`, as `in_axes` of `jax.vmap` says
            it. A leaf whose axis is None goes whole to every microbatch.
        has_aux: `loss` returns `(that, metrics)`.
        stack: The most microbatches to run in one program, whatever that costs; 1 runs each alone.
            By default the planner picks it.
        shard_optimizer: Each replica keeps and updates only its share of the optimizer's state.
        max_skipped: How many steps in a row may be skipped. A further one raises
            `FloatingPointError`. None allows any number.
        min_stages: When a lost rank cannot be replaced, go on with fewer stages, down to this many.
        snapshot_every: The most steps that a recovery has to replay.
        snapshot_dir: Where snapshots go. Every rank must see it. On one host it is optional.
        example_targets: The targets that go with `example`, which is a whole batch.
        pipeline_options: Those of `Pipeline`.
    """

    def __init__(
        self,
        layers: Iterable[Layer] | Model,
        loss: Callable[..., Any] | None,
        optimizer: Any,
        *,
        schedule: str = "auto",
        microbatches: int | None = None,
        per_microbatch: bool = False,
        chunks: int | None = None,
        batch_axes: Any = 0,
        has_aux: bool = False,
        stack: int | None = None,
        shard_optimizer: bool = False,
        max_skipped: int | None = 100,
        min_stages: int | None = None,
        snapshot_every: int = 100,
        snapshot_dir: str | os.PathLike[str] | None = None,
        example_targets: Any = None,
        **pipeline_options: Any,
    ) -> None:
        options.check_keywords("Trainer", pipeline_options, Trainer, Pipeline)
        self._takes_targets = loss is not None
        if loss is None and example_targets is not None:
            raise ValueError("example_targets is given, but a loss of None takes no targets")
        self._splitting, self._training = options.training(
            loss,
            optimizer,
            self._takes_targets,
            schedule=schedule,
            microbatches=microbatches,
            per_microbatch=per_microbatch,
            chunks=chunks,
            batch_axes=batch_axes,
            has_aux=has_aux,
            stack=stack,
            shard_optimizer=shard_optimizer,
        )
        options.check_optimizer(optimizer)
        self._snapshot_every = checks.integer("snapshot_every", snapshot_every)
        if snapshot_dir is not None:
            self._snapshot_dir = arguments.folder("snapshot_dir", snapshot_dir)
        self._example_targets = example_targets
        self._skips, self._evaluations = SkippedSteps(max_skipped), itertools.count()
        self._resizes = 0
        """How many calls of `resize` are waiting or running."""
        super().__init__(layers, **pipeline_options)
        if min_stages is not None:
            self._min_stages = checks.integer("min_stages", min_stages)
            if self._min_stages > (count := self._topology.stages):
                raise ValueError(f"min_stages={min_stages} is more than the {count} stages")

    def _train_config(self) -> TrainConfig:
        return self._training

    def _warmup(self, replicas: int) -> warmup.Example | None:
        if self._example is None:
            return None
        inside = self._splitting.per_microbatch and not self._takes_targets
        return warmup.Example(
            self._example, self._example_targets, self._splitting, replicas, inside
        )

    async def _load(self) -> None:
        if self._snapshots.enabled:
            self._require_snapshots("restarts" if self._restarts else "min_stages")
        self._steps = Steps(self._deployment, self._splitting, self._takes_targets)
        # Shapes can run ahead of the first step's data, unless a plain layer would run twice.
        cold = self._example is None and self._topology.stages > 1
        self._steps.compile_ahead = cold and all(layer.jit for layer in self._deployment.layers)
        await super()._load()
        user_warnings.about_parameters(self._deployment.layout)
        if self._snapshots.enabled:
            await self._snapshots.take()

    def _require_snapshots(self, reason: str) -> None:
        if not self._snapshots.possible:
            raise ValueError(
                f"with {reason} and ranks on other hosts, give snapshot_dir: a folder that every "
                "rank sees"
            )

    @property
    def step_count(self) -> int:
        """The number of updates applied so far."""
        return 0 if self._driver is None else self._deployment.step_count

    async def step(
        self, x: Any, targets: Any = _MISSING, *, optimizer_args: Mapping[str, Any] | None = None
    ) -> StepResult:
        """Compute the batch's gradient and apply the optimizer, or skip a step that is not finite.

        `optimizer_args` are scalars for the optimizer's `update`. `value` is the loss by default.
        """
        (result,) = await self._run("step", x, targets, options.scalars(optimizer_args))
        reason = result.pop("skip_reason")
        self._skips.count(result["step"] + 1, reason)
        return StepResult(**result, skipped=reason is not None)

    def steps(
        self, batches: Iterable[Any] | AsyncIterable[Any]
    ) -> AsyncGenerator[StepResult, None]:
        """The result of `step(*batch)` for each batch, while the next step is already running."""
        self._running_driver()
        if not isinstance(batches, (Iterable, AsyncIterable)):
            raise TypeError(
                f"batches must be an iterable or an async iterable, not {type(batches).__name__}"
            )
        return stepping.stream(self.step, batches)

    async def value_and_grad(self, x: Any, targets: Any = _MISSING) -> tuple[float, Any]:
        """The loss and the gradient that `step` would see. Nothing changes."""
        results = await self._run("grad", x, targets)
        return results[0]["loss"], self._deployment.gradients(r["grads"] for r in results)

    @overload
    async def evaluate(
        self, x: Any, targets: Any = ..., *, aux: Literal[False] = ..., key: Any = ...
    ) -> float: ...

    @overload
    async def evaluate(self, x: Any, targets: Any = ..., *, aux: bool, key: Any = ...) -> Any: ...

    async def evaluate(
        self, x: Any, targets: Any = _MISSING, *, aux: bool = False, key: Any = None
    ) -> Any:
        """The loss with `train=False`, without a backward pass. With `aux`, `(loss, metrics)`.

        `key` is for layers that take one; by default each evaluation's is new.
        """
        if checks.flag("aux", aux) and not self._training.objective.has_aux:
            raise ValueError("aux=True needs a Trainer with has_aux=True, whose loss gives metrics")
        draw = keys.pack(key) or next(self._evaluations)
        (result,) = await self._run("evaluate", x, targets, draw=draw)
        return (result["loss"], result["aux"]) if aux else result["loss"]

    async def optimizer_state(self) -> Any:
        """The optimizer's state with NumPy arrays, as `optimizer.init` would shape it."""
        self._running_driver()
        fetch = functools.partial(optimizer_state.fetch, self._deployment)
        return await self._operations.run("optimizer_state()", fetch)

    async def set_optimizer_state(self, state: Any) -> None:
        """Replace the optimizer's state on all stages, or on none.

        `state` is shaped like `optimizer_state()`. None keeps a leaf, or all that is below it.
        """
        await self._assign("set_optimizer_state()", optimizer_state.pack, state)

    async def save(self, folder: str | os.PathLike[str], extra: Any = None, **options: Any) -> None:
        """Write a checkpoint, with `extra`, small JSON data that `restore` gives back.

        Every rank must see `folder`. An earlier checkpoint there is replaced entirely or not at
        all. A folder that holds anything else is refused with `CheckpointError`. The `options`,
        such as `keep=3` or `wait=False`, are those of `checkpoint.options.SaveOptions`.
        """
        self._running_driver()
        checked = SaveOptions.checked(options)
        folder = arguments.folder("folder", folder)
        await self._checkpoints.save(folder, arguments.extra_as_json(extra), checked)

    async def saved(self) -> None:
        """Wait until a save with `wait=False` is on the disk. Raises if it has failed."""
        self._running_driver()
        await self._checkpoints.saved()

    async def resize(
        self, stages: int | list[int] | tuple[int, ...], *, memory: Any = None, speeds: Any = None
    ) -> None:
        """Cut the model anew, and go on with all its state. Every rank is started afresh.

        If the new stages cannot be had, it goes back to the present number and raises.
        Unless `memory` or `speeds` is given anew, each rank keeps its own.
        """
        driver = self._running_driver()
        if stages is None:
            raise TypeError("stages must be a count or a list of layer counts, not None")

        def budgets(topology: Topology) -> Budgets:
            new, kept = (
                Budgets.of(memory, speeds, topology),
                self._arranged.budgets.moved(None, topology),
            )
            return Budgets(
                kept.memory if memory is None else new.memory,
                kept.speeds if speeds is None else new.speeds,
            )

        self._arranger.microbatches = None
        wanted = self._arranger.arrange(stages, budgets)
        self._require_snapshots("resize()")

        async def attempt() -> None:
            is_same = (wanted.topology, wanted.budgets) == (driver.topology, self._arranged.budgets)
            if wanted.counts is None and is_same:
                return
            await self._snapshots.take()
            assert self._steps is not None
            self._steps.planner.forget()
            await driver.ready()
            self._before_resize, self._arranged = self._arranged, wanted
            driver.handle(Resize(wanted.topology.stages))
            await driver.ready()
            if (error := driver.controller.undone) is not None:
                raise PipelineError(
                    f"resize(stages={stages}) failed, so the trainer goes on with "
                    f"{driver.topology.stages}: {error}"
                ) from error.__cause__

        self._resizes += 1
        try:
            await self._operations.on_disk("resize()", attempt)
        finally:
            self._resizes -= 1

    async def _run(
        self,
        mode: str,
        x: Any,
        targets: Any,
        optimizer_args: Mapping[str, Any] = {},
        draw: int | bytes = 0,
    ) -> list[Any]:
        driver, deployment, snapshots = self._running_driver(), self._deployment, self._snapshots
        if targets is _MISSING:
            if self._takes_targets:
                raise TypeError("targets are missing; pass None if the loss needs none")
            targets = None
        elif targets is not None and not self._takes_targets:
            raise TypeError("a Trainer whose loss is None takes no targets; pass one batch")
        batch, steps = self._splitting.batch(x, targets), self._steps
        assert steps is not None
        may_change = snapshots.enabled or self._resizes or driver.is_recovering
        packed = None if may_change else steps.pack(batch, mode != "evaluate")
        if packed is None:
            batch = batch.copied(copy.deepcopy if snapshots.enabled else _with_own_arrays)

        async def attempt() -> list[Any]:
            if mode == "step":  # if it failed after the last step, the log must not grow
                await snapshots.take_if_due()
            await driver.ready()
            request = StepRequest(mode, deployment.step_count, optimizer_args, draw)

            def on_commit(nbytes: int) -> None:
                deployment.step_count += 1
                if snapshots.enabled:
                    again = functools.partial(steps.run, batch, request)
                    snapshots.record(replay.step(again, request.number, nbytes))

            results = await steps.run(batch, request, packed, on_commit)
            results[0]["step"] = deployment.step_count
            return results

        return await self._operations.run("the step", attempt)


def _with_own_arrays(tree: Any) -> Any:
    return trees.map_leaves(lambda a: a.copy() if isinstance(a, trees.ARRAYS) else a, tree)
