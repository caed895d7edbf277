"""Training across processes."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pipeactor import schedules
from pipeactor.api import cautions, options, stepping
from pipeactor.api.pipeline import Pipeline
from pipeactor.checkpoint import arguments
from pipeactor.compute.objective import Objective
from pipeactor.controller import batches, transactions, warmup
from pipeactor.controller.batch_axes import checked_axes
from pipeactor.core import checks
from pipeactor.core.layer import Layer
from pipeactor.model.model import Model
from pipeactor.worker.training import TrainConfig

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
        loss: `loss(y, targets)`: the mean over the microbatch's rows, or `(total, weight)`. With
            None, the model itself returns that, and `step` and its kin take no targets.
        optimizer: Any Optax transformation. It sees the tree that `params()` gives, with None at
            frozen leaves and at all but the earliest place of a tied leaf.
        schedule: "gpipe", "1f1b", "interleaved", "zb-h1", "zb-v" or "dualpipe-v".
        microbatches: How many microbatches each replica cuts its part of the batch into.
        chunks: Chunks of the model per stage under "interleaved"; 2 by default.
        batch_axes: Where the rows are in each argument of `step`, as `in_axes` of `jax.vmap` says
            it. A leaf whose axis is None goes whole to every microbatch.
        has_aux: `loss` returns `(that, metrics)`.
        stack: The most microbatches to run in one program, whatever that costs; 1 runs each alone.
            By default it is chosen from the model's shapes, within a memory budget.
        shard_optimizer: Each replica keeps and updates only its share of the optimizer's state.
        snapshot_every: With `restarts`, the most steps that a recovery has to replay.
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
        schedule: str = "1f1b",
        microbatches: int = 8,
        chunks: int | None = None,
        batch_axes: Any = 0,
        has_aux: bool = False,
        stack: int | None = None,
        shard_optimizer: bool = False,
        snapshot_every: int = 100,
        snapshot_dir: str | os.PathLike[str] | None = None,
        example_targets: Any = None,
        **pipeline_options: Any,
    ) -> None:
        options.check_keywords("Trainer", pipeline_options, Trainer, Pipeline)
        self._takes_targets = loss is not None
        if loss is None:
            if example_targets is not None:
                raise ValueError("example_targets is given, but a loss of None takes no targets")
            loss = _model_output
        checks.function("loss", loss)
        self._axes = checked_axes(batch_axes, self._takes_targets)
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise TypeError(
                f"optimizer must be an Optax transformation like optax.sgd(0.1), not {optimizer!r}"
            )
        objective = Objective(loss, checks.flag("has_aux", has_aux))
        stack = None if stack is None else checks.integer("stack", stack)
        shard_optimizer = checks.flag("shard_optimizer", shard_optimizer)
        self._training = TrainConfig(objective, optimizer, schedule, chunks, stack, shard_optimizer)
        self._microbatches = checks.integer("microbatches", microbatches)
        self._snapshot_every = checks.integer("snapshot_every", snapshot_every)
        if snapshot_dir is not None:
            self._snapshot_dir = arguments.folder("snapshot_dir", snapshot_dir)
        self._example_targets = example_targets
        self._step_count = 0
        super().__init__(layers, **pipeline_options)
        # Shapes can run ahead of the first step's data, unless a plain layer would run twice.
        cold = self._example is None and self._topology.stages > 1
        self._compile_ahead = cold and all(layer.jit for layer in self._layers)

    def _place_chunks(self, stages: int) -> tuple[int, ...]:
        return schedules.piece_stages(self._training.schedule, stages, self._training.chunks)

    def _train_config(self) -> TrainConfig:
        return self._training

    def _warmup(self) -> warmup.Example | None:
        if self._example is None:
            return None
        count = self._microbatches * self._topology.replicas
        return warmup.Example(self._example, self._example_targets, count, self._axes)

    async def _load(self) -> None:
        if self._restarts and not self._snapshots.possible:
            raise ValueError(
                "with restarts and ranks on other hosts, give snapshot_dir: a folder that every "
                "rank sees"
            )
        await super()._load()
        cautions.about_parameters(self._deployment.catalog)
        if self._restarts:
            await self._snapshots.take()

    @property
    def step_count(self) -> int:
        """The number of updates applied so far."""
        return self._step_count

    async def step(self, x: Any, targets: Any = _MISSING) -> StepResult:
        """Compute the batch's gradient and apply the optimizer, unless it is not finite."""
        (result,) = await self._run("step", x, targets)
        return StepResult(**result)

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

    async def evaluate(self, x: Any, targets: Any = _MISSING) -> float:
        """The loss with `train=False`, without a backward pass."""
        (result,) = await self._run("evaluate", x, targets)
        return result["loss"]

    async def save(self, folder: str | os.PathLike[str], extra: Any = None) -> None:
        """Write a checkpoint, with `extra`, small JSON data that `restore` gives back.

        Every rank must see `folder`. An earlier checkpoint there is replaced entirely or not at
        all. A folder that holds anything else is refused with `CheckpointError`.
        """
        driver = self._running_driver()
        path, text = arguments.folder("folder", folder), arguments.extra_as_json(extra)

        async def attempt() -> None:
            revision = await transactions.save(driver, path, self._step_count, text)
            self._snapshots.saved(path, self._step_count, revision)

        await self._operations.on_disk("save()", attempt)

    def _restored(self, folder: str, found: transactions.Restored) -> None:
        self._step_count = found.step
        super()._restored(folder, found)

    async def _run(self, mode: str, x: Any, targets: Any) -> list[Any]:
        driver = self._running_driver()
        if targets is _MISSING:
            if self._takes_targets:
                raise TypeError("targets are missing; pass None if the loss needs none")
            targets = None
        elif targets is not None and not self._takes_targets:
            raise TypeError("a Trainer whose loss is None takes no targets; pass one batch")
        batch = batches.cut(x, targets, self._microbatches * self._topology.replicas, self._axes)
        by_rank = self._deployment.by_rank(batch, train=mode != "evaluate")
        size = sum(each.payload.nbytes for each in by_rank[:: self._topology.shards])
        log_batch = self._snapshots.recorder(batch, size) if mode == "step" else None

        def on_commit() -> None:
            assert log_batch is not None
            self._step_count += 1
            log_batch()

        async def attempt() -> list[Any]:
            if mode == "step":  # if it failed after the last step, the log must not grow
                await self._snapshots.take_if_due()
            stack = await self._deployment.stacks.choose(by_rank)
            if self._compile_ahead and mode != "evaluate":
                self._compile_ahead = False
                if stack == 1:  # else choosing has compiled it
                    await warmup.compile_step(self._deployment, by_rank)
            number = self._step_count
            results = await transactions.step(driver, mode, number, by_rank, stack, on_commit)
            results[0]["step"] = self._step_count
            return results

        return await self._operations.run("the step", attempt)


def _model_output(y: Any, targets: None) -> Any:
    """The loss of a model that computes its own."""
    return y
