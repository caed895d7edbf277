"""A rank's part in measuring the layers and compiling ahead, from an example.

The executor passes shapes from chunk to chunk as it would data. A rank does its slow work, which is
counting or compiling, only after it has passed them on, so all stages do it at the same time. Each
job answers with the failure that the example met on this rank, if any, and its result.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import DryRun
from pipeactor.compute.segments import Call, JittedSegment, Update
from pipeactor.core import pickling, signature, trees
from pipeactor.core.failure import Failure, blame
from pipeactor.core.layer import Layer
from pipeactor.core.signature import Abstract
from pipeactor.core.topology import CALLER
from pipeactor.core.trees import Flat
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.plan.instructions import Run
from pipeactor.plan.partition import Partition
from pipeactor.plan.profile import ChunkProfile
from pipeactor.plan.steps import plan_once
from pipeactor.protocol import messages as m
from pipeactor.protocol.events import Outgoing
from pipeactor.runtime.stage.executor import Executor
from pipeactor.runtime.stage.session import Session, done
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.train.programs.target_shapes import TargetGuesser
from pipeactor.train.stage.training import Training
from pipeactor.transport.codec.payload import Payload, pack_tree, to_device
from pipeactor.warmup.layer_profiler import LayerProfiler


def measure(
    session: Session,
    request: m.Measure,
    partition: Partition,
    layers: Mapping[int, Layer],
    config: TrainConfig | None,
    example: Any,
    placement: Placement,
) -> Outgoing:
    """Answers with each layer's summary and, if there is an `example`, its `ChunkProfile`."""
    executor = Executor(session, range(partition.chunks), borrow=False)

    def walk(run: Run, inputs: list[Flat]) -> list[Flat]:
        (x,), layers = inputs, partition.layers(run.chunk)
        active = tuple(sorted(x.leaves.pop())) if run.chunk else ()  # it rides as one more leaf
        if not run.writes:
            targets = None if request.guess else executor.targets[0]
            profiler.walk(layers, x, active, (targets, request.fraction))
            return []
        x, active = profiler.walk(layers, x, active)
        return [Flat(x.skeleton, [*x.leaves, frozenset(active)])]

    with session.recorder.span("compile"):
        profiler = LayerProfiler(layers, request.seed, placement, config and config.objective)
        if example is not None:
            executor.load(pack_tree([0, example]), partition)
            executor.run(plan_once(partition), walk)
        found = profiler.summaries(), pickling.dumps(profiler.profiles)
        return done(request, (executor.failure, found))


def warm_up(
    model: StageModel,
    training: Training | None,
    session: Session,
    request: m.WarmUp,
    batch: Payload,
) -> Outgoing:
    """Answers whether all that the example needs has been compiled, or what a probe has found."""
    dry_run, complete = DryRun(), True
    with session.recorder.span("compile" if request.first_step else "load"):
        if training is not None and request.mode in ("step", "probe"):
            chunks, guesser = _chunks(model, training, request.guess)
            step = m.Step(0, "step", 0, request.first_microbatch, request.fractions, request.stack)
            step = step._replace(split=request.split, prelude=request.prelude)
            step = step._replace(schedule=request.schedule, settings=request.settings)
            if request.mode == "probe":
                return done(request, _probe(model, training, chunks, session, step, batch))
            losses, failure, _ = training.run_passes(session, step, batch, chunks, dry_run)
            draining, complete = losses is None, guesser is None or not guesser.left_out
        else:
            shapes_only = None if request.mode == "run" else dry_run
            executor = _call(model, session, batch, shapes_only, for_sequences=training is None)
            draining, failure = executor.draining, executor.failure
        with blame("compiling for the example"):
            if not draining:
                dry_run.compile()
                _warm_unpacking(session, dry_run)
    return done(request, (failure, complete))


def _warm_unpacking(session: Session, dry_run: DryRun) -> None:
    """Giving an array its weak type back, after a cut, takes a small program too."""
    args = (arg for launch in dry_run.launches for arg in launch.args)
    for shape, dtype in {(a.shape, a.dtype) for a in args if type(a) is Abstract and a.weak_type}:
        trees.with_weak_type(to_device(np.zeros(shape, dtype), session.comm.device))


def _call(
    model: StageModel, session: Session, batch: Payload, dry_run: DryRun | None, for_sequences: bool
) -> Executor:
    key, states = model.keys.for_call(0) if model.wants_key else None, model.weights.states

    def forward(run: Run, inputs: list[Flat]) -> list[Flat]:
        x = trees.join(inputs)
        for segment in model.segments[run.chunk]:
            stateful = isinstance(segment, JittedSegment) and segment.group.stateful
            if for_sequences and stateful and dry_run is not None:
                segment(x, Call(dict(states), key, False, Update.IN_PLACE, dry_run))
            x = segment(x, Call(states, key, False, Update.DROP, dry_run))
        return trees.separate(x, len(run.writes))

    executor = Executor(session, model.plain_chunks, borrow=False)
    executor.load(batch, model.partition)
    executor.run(plan_once(model.partition), forward)
    return executor


def _chunks(
    model: StageModel, training: Training, guess: bool
) -> tuple[dict[int, Any], TargetGuesser | None]:
    chunks: dict[int, Any] = dict(training.chunks)
    last, guesser = model.partition.chunks - 1, None
    if last in chunks and guess:
        parts = chunks[last], model.segments[last], model.context, training.config.objective
        chunks[last] = guesser = TargetGuesser(*parts)
    return chunks, guesser


def _probe(
    model: StageModel,
    training: Training,
    chunks: Mapping[int, Any],
    session: Session,
    step: m.Step,
    batch: Payload,
) -> tuple[Failure | None, bytes | None]:
    """By chunk, its `ChunkProfile` on the step's first microbatch."""
    key = jax.eval_shape(lambda: jax.random.key(0)) if model.wants_key else None
    call = training.call_for(step)._replace(
        key=None if key is None else signature.abstract(key), dry_run=DryRun()
    )
    profiles: dict[int, ChunkProfile] = {}

    def forward(run: Run, inputs: list[Flat]) -> list[Flat]:
        # The positions of the arrays that want a gradient ride as one more leaf.
        wanting, start = list[int](), 0
        for edge, x in zip(run.reads, inputs, strict=True):
            wanting += (start + i for i in (() if edge.source == CALLER else x.leaves.pop()))
            start += signature.split(x)[0].array_count
        chunk, x = chunks[run.chunk], trees.join(inputs)
        if whole is not None and (part := whole.part(run.chunk, 0, call)) is not None:
            y, active, profile = chunk.probe(x, sorted(wanting), call, None, part)
            ys = list(map(trees.flatten, trees.unflatten(y)[:-1]))
        else:
            targets = None if run.writes else (executor.targets[0], step.fractions[0])
            y, active, profile = chunk.probe(x, sorted(wanting), call, targets)
            ys = trees.separate(y, len(run.writes))
        profiles[run.chunk], start, written = profile, 0, []
        for each in ys:
            stop = start + signature.split(each)[0].array_count
            own = frozenset(i - start for i in active if start <= i < stop)
            written.append(Flat(each.skeleton, [*each.leaves, own]))
            start = stop
        return written

    executor, whole = Executor(session, (), borrow=False), None
    executor.load(batch, model.partition)
    if step.split is not None:
        whole = training.whole_batch(session, step, call, executor)
        whole.run_early()
    executor.run(plan_once(model.partition), forward, spans=False)
    return executor.failure, None if executor.draining else pickling.dumps(profiles)
