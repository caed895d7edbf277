"""Showing how a model would be cut, without starting it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from pipeactor.api import options
from pipeactor.api.explain_rows import any_output, verdict
from pipeactor.compute.placement import Placement
from pipeactor.core import checks, trees
from pipeactor.core.failure import Blame
from pipeactor.core.layer import Layer
from pipeactor.frontend.cut_model import CutModel
from pipeactor.frontend.layer_list import LayerList
from pipeactor.frontend.model import Model
from pipeactor.frontend.objective import Objective
from pipeactor.frontend.traced.tracing import Role
from pipeactor.plan.cut import cheapest_cut
from pipeactor.train.caller.batch_axes import checked_axes
from pipeactor.train.caller.batches import Splitting
from pipeactor.warmup.caller import Example
from pipeactor.warmup.layer_profiler import LayerProfiler

_NOT_GIVEN: Any = object()


@dataclass(frozen=True)
class Stage:
    """One stage of a cut.

    Attributes:
        work: Its share of the model's work.
        param_bytes: The size of the weights that it holds, the frozen and the tied ones included.
        sent_bytes: What it sends to later stages for the example.
        leaves: The paths of the parameters that it holds, whole or in part.
    """

    work: float
    param_bytes: int
    sent_bytes: int
    leaves: list[str]


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a model is cut. It prints as a table.

    Attributes:
        step: For training, how a step runs: in "one pass", in "two phases" or on the "whole batch".
        reason: Why, with the line in which the rows first mix.
    """

    stages: list[Stage]
    step: str | None = None
    reason: str | None = None

    def __repr__(self) -> str:
        rows = [["stage", "work", "weights", "sends", "leaves"]]
        for number, stage in enumerate(self.stages):
            sizes = map(_in_units, (stage.param_bytes, stage.sent_bytes))
            rows.append([str(number), f"{stage.work:.1%}", *sizes, _abridged(stage.leaves)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
        lines = ["  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows]
        return "\n".join(
            [*lines, f"step: {self.step}, since {self.reason}"] if self.step else lines
        )


def explain(
    model: Model | Iterable[Layer],
    example: Any,
    stages: int | Sequence[int],
    *,
    train: bool = False,
    loss: Callable[..., Any] | None = _NOT_GIVEN,
    example_targets: Any = None,
    has_aux: bool = False,
    batch_axes: Any = 0,
    per_microbatch: bool = False,
) -> Explanation:
    """How a model would be cut, and trained. It starts no process and makes no weights.

    >>> print(explain(model, ids, stages=4))

    Args:
        example: One input or, for training, a whole batch.
        stages: A count or, for a list of layers, a list of layer counts.
        train: Cut a `Model` as a `Trainer` does: with `train=True`, and with its backward pass.
            Also say how a step would run.
        loss: As for a `Trainer`, like the arguments after it. To give it implies `train`.
    """
    has_loss = loss is not _NOT_GIVEN
    train = checks.flag("train", train) or has_loss
    if has_loss and loss is not None:
        checks.function("loss", loss)
    objective = Objective(loss if has_loss else any_output, checks.flag("has_aux", has_aux))
    axes = checked_axes(batch_axes, has_loss and loss is not None)
    splitting = Splitting(None, axes, checks.flag("per_microbatch", per_microbatch))
    given = Example(example, example_targets, splitting if train else None)
    x = given.first().inputs[0]
    if isinstance(model, Model):
        model = model.snapshot()
        found = _of_model(
            model, x, options.model_stages(stages), train, per_microbatch and loss is None
        )
    else:
        model = options.checked_layers(model)
        found = _of_layers(model, x, stages)
    if (batch := given.whole()) is None:
        return Explanation(found)
    uncut = CutModel(model, x, 1, train=True) if isinstance(model, Model) else LayerList(model)
    with _on_the_example():
        return Explanation(found, *verdict(uncut.layers, uncut.route, objective, splitting, batch))


@contextlib.contextmanager
def _on_the_example() -> Iterator[None]:
    try:
        yield
    except Blame as error:
        cause = error.__cause__
        raise ValueError(f"{error.where} fails on the example: {cause!r}") from cause


def _of_model(
    model: Model, example: Any, stages: int, train: bool, whole_loss: bool
) -> list[Stage]:
    prepared = CutModel(model, example, stages, train=train, whole_loss=whole_loss)
    cut, assignment = prepared.cut, prepared.example
    efforts = [sum(assignment.flow.effort(n, train) for n in nodes) for nodes in assignment.nodes]
    sent = [0] * stages
    for (source, _), values in assignment.sent.items():
        if source >= 0:
            sent[source] += sum(
                trees.nbytes(assignment.program.graph.avals[value]) for value in values
            )
    layouts = cut.function.layouts
    return [
        Stage(
            share,
            sum(layouts[k].nbytes(part) for k, part in cut.held(i, Role.PARAM, Role.CLOSED)),
            sent[i],
            cut.params.paths([i]),
        )
        for i, share in enumerate(_shares(efforts))
    ]


def _of_layers(layers: Sequence[Layer], example: Any, stages: Any) -> list[Stage]:
    counts = options.checked_counts(stages, len(layers)) if isinstance(stages, list | tuple) else []
    with _on_the_example():
        profiler = LayerProfiler(dict(enumerate(layers)), 0, Placement(jax.devices()[:1]), None)
        x = trees.flatten(example)
        for index in range(len(layers)):
            x, _ = profiler.apply(index, x, ())
    costs = [profile.seconds(profiler.device) for profile in profiler.profiles.values()]
    counts = counts or cheapest_cut(costs, checks.integer("stages", stages))
    ranges = [range(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(counts)])]
    made = []
    for own, share in zip(ranges, _shares([sum(costs[i] for i in r) for r in ranges]), strict=True):
        infos = [info for index in own for info in profiler.leaves(index)]
        held = {info.tie or info: trees.nbytes(info) for info in infos}
        sent = int(profiler.profiles[own[-1]].sent_bytes) if own.stop < len(layers) else 0
        made.append(Stage(share, sum(held.values()), sent, [info.path_in_list for info in infos]))
    return made


def _shares(amounts: Sequence[float]) -> list[float]:
    total = sum(amounts)
    return [float(amount / total) if total else 1 / len(amounts) for amount in amounts]


def _in_units(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{nbytes / 1024**power:.{1 if power else 0}f} {unit}"


def _abridged(paths: Sequence[str]) -> str:
    if len(paths) <= 2:
        return ", ".join(paths) or "none"
    return f"{len(paths)}: {paths[0]} ... {paths[-1]}"
