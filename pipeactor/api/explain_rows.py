"""Works out how a step would split its batch, from shapes and in this process."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipeactor.compute import segments
from pipeactor.compute.keys import Keys
from pipeactor.compute.placement import AbstractPlacement, Placement
from pipeactor.compute.programs import CompileContext, DryRun
from pipeactor.compute.weights import Weights
from pipeactor.core import signature, trees
from pipeactor.core.failure import Blame
from pipeactor.core.layer import Layer
from pipeactor.core.topology import CALLER
from pipeactor.frontend.cut_model import CutModel
from pipeactor.frontend.layer_list import LayerList
from pipeactor.frontend.objective import Objective, guess_targets
from pipeactor.frontend.partitioned_model import PartitionedModel, Route
from pipeactor.frontend.traced_model import TracedModel
from pipeactor.train.caller import batches
from pipeactor.train.caller.analysis import Inputs
from pipeactor.train.caller.batches import Splitting, StepArguments
from pipeactor.train.whole_batch.chunk_analysis import ChunkAnalyzer, Findings


class Verdict(NamedTuple):
    """How a step would run: in "one pass", in "two phases" or on the "whole batch", and why."""

    how: str
    why: str


def verdict(
    model: TracedModel | Sequence[Layer],
    mesh: Mapping[str, int] | None,
    objective: Objective,
    splitting: Splitting,
    batch: StepArguments,
) -> Verdict:
    if batch.given is not None:
        return verdict_of(None, is_given=True)
    uncut: PartitionedModel
    if isinstance(model, TracedModel):
        parts = model.parts(1)
        uncut = CutModel(model, parts, [len(parts.edges) - 1])
    else:
        uncut = LayerList(model)
    placement = AbstractPlacement(mesh)
    return verdict_of(_findings(uncut.layers, uncut.route, placement, objective, splitting, batch))


def verdict_of(found: Findings | None, is_given: bool = False) -> Verdict:
    if is_given:
        return Verdict("one pass", "the layers and the loss see each given microbatch by itself")
    if found is None:
        return Verdict("whole batch", "it has a single row")
    if found.between is not None:
        return Verdict("whole batch", f"the rows mix between layers, first in {found.between}")
    if found.tail is not None:
        return Verdict("two phases", f"the rows mix after the layers, first in {found.tail}")
    return Verdict("one pass", "the layers keep the rows apart, and the loss is linear in its sums")


def of_example(
    model: TracedModel, objective: Objective, splitting: Splitting, batch: StepArguments
) -> Verdict | None:
    """None if tracing fails. The stages will say why."""
    if batch.targets is None and objective.loss is not None:
        objective = guessing(objective)
    with contextlib.suppress(Blame):
        return verdict(model, model.mesh, objective, splitting, batch)
    return None


def _findings(
    layers: Sequence[Layer],
    route: Route,
    placement: Placement,
    objective: Objective,
    splitting: Splitting,
    batch: StepArguments,
) -> Findings | None:
    context, keys = CompileContext(placement), Keys(0)
    weights = Weights(dict(enumerate(layers)), keys, context.placement, shapes_only=True)
    loaded = list(weights.layers.values())
    if start := max((each.index + 1 for each in loaded if not each.jit), default=0):
        call = segments.Call(weights.states, keys.for_call(0), True, segments.Update.DROP, DryRun())
        x = trees.flatten(batch.x)
        for segment in segments.segments(loaded[:start], weights, context):
            x = segment(x, call)
        batch = batch.with_input(batches.zeros(x))
    analyzer = ChunkAnalyzer(segments.LayerGroup(loaded[start:], weights, context), objective)
    own = batch.cut(splitting.count(1)) if splitting.per_microbatch else None
    inputs = Inputs(route, batch, True, own)
    choices: Any = inputs.choices()
    try:
        choice = next(choices)
        while True:
            notes, assumptions = inputs.notes(choice), inputs.assumptions(choice)
            analysis = analyzer.analyze([notes[0]], notes[CALLER], weights.states, assumptions, 0)
            choice = choices.send(analysis.findings([]))
    except StopIteration as best:
        return best.value and best.value[1]


def guessing(objective: Objective) -> Objective:
    """For an example without targets: the loss on zeros that it takes, or else `any_output`."""

    def loss(y: Any, _: Any) -> Any:
        layout = signature.split_traced(y)[0]
        if (shapes := guess_targets(objective, layout.fill(layout.abstract()))) is None:
            return any_output(y, None)
        return objective.of_whole_batch(y, batches.zeros(shapes))[0]

    return Objective(loss, False)


def any_output(y: Any, targets: Any) -> Any:
    """Stands in for a loss that has not been given: the sum of all that the model returns."""
    arrays = signature.split_traced(y)[1]
    return sum((array.real.sum() for array in arrays if signature.is_inexact(array)), 0.0)
