"""Showing how a model would be cut and run, without starting it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pipeactor.api import explain_rows, options
from pipeactor.api.arrangement import Arrangement, Arranger, stages_by_lists
from pipeactor.api.budgets import Budgets
from pipeactor.api.explanation import Explanation, explanation
from pipeactor.api.pipeline import Pipeline
from pipeactor.api.trainer import Trainer
from pipeactor.compute.placement import AbstractPlacement
from pipeactor.core import checks, trees
from pipeactor.core.failure import Blame
from pipeactor.core.layer import Layer
from pipeactor.frontend.layer_summary import layout_of_layers
from pipeactor.frontend.layout import ParamLayout
from pipeactor.frontend.model import Model
from pipeactor.warmup.caller import Example
from pipeactor.warmup.layer_profiler import LayerProfiler

_NOT_GIVEN: Any = object()
_OF_STEPS = ("schedule", "microbatches", "per_microbatch", "chunks", "batch_axes", "has_aux")


def explain(
    model: Model | Iterable[Layer],
    example: Any,
    stages: int | Sequence[int] | None = None,
    *,
    train: bool = False,
    loss: Callable[..., Any] | None = _NOT_GIVEN,
    optimizer: Any = None,
    example_targets: Any = None,
    **trainer_options: Any,
) -> Explanation:
    """The plan of a `Pipeline` or a `Trainer`. It starts no process and makes no weights.

    >>> print(explain(model, ids, stages=4, loss=loss, optimizer=optimizer, memory="6GiB"))

    With `optimizer` or `memory`, it raises ValueError if no plan fits, as they do.

    Args:
        example: One input or, for training, a whole batch.
        stages: A count or, for a list of layers, a list of layer counts.
        train: Plan for training: with `train=True`, and with the backward pass. Also say how a step
            would run. To give `loss` or `optimizer` implies it.
        trainer_options: Any of a `Trainer`'s, such as `memory`, `speeds`, `mesh` and `schedule`.
    """
    options.check_keywords("explain", trainer_options, explain, Trainer, Pipeline)
    given, has_loss = trainer_options.get, loss is not _NOT_GIVEN
    train = checks.flag("train", train) or has_loss or optimizer is not None
    if optimizer is not None:
        options.check_optimizer(optimizer)
    names = (*_OF_STEPS, "stack", "shard_optimizer")
    of_steps = {name: trainer_options[name] for name in names if name in trainer_options}
    if optimizer is None and "chunks" not in of_steps:
        of_steps.setdefault("schedule", "1f1b")
    splitting, config = options.training(
        loss if has_loss else explain_rows.any_output,
        optimizer,
        has_loss and loss is not None,
        **of_steps,
    )
    layers, stage, devices, mesh = options.hardware(
        model, given("replicas", 1), given("shards", 1), given("devices"), given("mesh")
    )
    inside = splitting.per_microbatch and loss is None
    whole = Example(example, example_targets, splitting if train else None, stage.replicas, inside)
    asks_for_memory = optimizer is not None or given("memory") is not None
    arranger = Arranger(
        layers,
        stage,
        devices,
        mesh,
        options.checked_launcher(given("launcher")),
        whole,
        given("seed", 0),
        config if train else None,
        must_fit=asks_for_memory,
    )
    budgets = functools.partial(Budgets.of, given("memory"), given("speeds"))
    with _on_the_example():
        arranged = arranger.arrange(
            stages_by_lists(stages, given("memory"), given("speeds")), budgets
        )
        verdict = arranger.verdict if optimizer is not None else None
        if verdict is None and (batch := whole.whole()) is not None:
            source = arranger.traced if isinstance(layers, Model) else layers
            objective = config.objective
            if example_targets is None and optimizer is not None and objective.loss is not None:
                objective = explain_rows.guessing(objective)
            verdict = explain_rows.verdict(source, mesh, objective, splitting, batch)
        arranged, layout = _planned(arranger, arranged, verdict)
    assert arranged.strategy is not None
    found = explanation(
        arranged.strategy, arranged.model, arranged.partition, layout, train, verdict
    )
    return dataclasses.replace(found, shows_memory=asks_for_memory)


def _planned(
    arranger: Arranger, arranged: Arrangement, verdict: explain_rows.Verdict | None
) -> tuple[Arrangement, ParamLayout]:
    """What the stages would go on to find, and the layout of the parameters."""
    runs_whole = verdict is not None and verdict.how == "whole batch"
    if (layout := arranged.model.layouts.params) is not None:
        if arranger.must_fit and arranged.strategy is not None:
            arranged.strategy.require_fit()
        return arranger.run_whole(arranged) if runs_whole else arranged, layout
    layers, example, config = arranged.model.layers, arranger.example, arranger.config
    assert example is not None
    first = example.first(not all(layer.jit for layer in layers))
    profiler = LayerProfiler(
        dict(enumerate(layers)),
        arranger.seed,
        AbstractPlacement(arranger.mesh),
        config and config.objective,
    )
    targets = None if example.targets is None else trees.flatten(first.targets[0])
    profiler.walk(
        range(len(layers)), trees.flatten(first.inputs[0]), (), (targets, first.fractions[0])
    )
    summaries = list(profiler.summaries().values())
    arranged = arranger.of_layers(arranged, list(profiler.profiles.values()), summaries)
    return arranger.run_whole(arranged) if runs_whole else arranged, layout_of_layers(summaries)


@contextlib.contextmanager
def _on_the_example() -> Iterator[None]:
    try:
        yield
    except Blame as error:
        cause = error.__cause__
        raise ValueError(f"{error.where} fails on the example: {cause!r}") from cause
