"""A rank's part in balancing the cut and compiling ahead, from an example.

Shapes pass from chunk to chunk as data would. A rank does its slow work, which is counting or
compiling, only after it has passed them on, so all stages do it at the same time. Each job answers
with the failure that the example met on this rank, if any, and its result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeactor.compute.programs import Postponed
from pipeactor.compute.segments import Call, JittedSegment, Update
from pipeactor.compute.signature import Abstract
from pipeactor.core import trees
from pipeactor.core.failure import Failure, blame
from pipeactor.core.trees import Flat
from pipeactor.protocol import messages as m
from pipeactor.transport.codec.payload import Payload, to_device
from pipeactor.transport.mailbox import AbandonedError
from pipeactor.worker.session import Outgoing, Session, done
from pipeactor.worker.warmup.cost_estimator import CostEstimator
from pipeactor.worker.warmup.guessing import LastChunk

if TYPE_CHECKING:
    from pipeactor.worker.jobs import Jobs

INPUT, TARGETS = "example", "example targets"
"""The tags under which the caller sends them, to the first and to the last chunk."""


def measure(jobs: Jobs, session: Session, request: m.Measure, payload: Payload) -> Outgoing:
    layers, train_config = jobs.unwrap(payload, "the layers")
    with session.recorder.span("compile"):
        estimator = CostEstimator(
            layers, request.seed, jobs.placement, train_config and train_config.objective
        )

        def walk(chunk: int, x: Flat) -> Flat:
            active: tuple[int, ...] = ()
            if chunk:  # it rides along as one more leaf
                active = tuple(sorted(x.leaves.pop()))
            for index in range(*request.bounds[chunk : chunk + 2]):
                x, active = estimator.apply(index, x, active)
            if chunk == len(request.chunk_stages) - 1 and train_config is not None:
                targets = session.comm.unpack(session.comm.mailbox.take(m.CALLER, TARGETS))
                given = None if request.guess else targets
                estimator.apply_loss(request.bounds[-1] - 1, x, active, given, request.share)
            return Flat(x.skeleton, [*x.leaves, frozenset(active)])

        failure = _relay(session, request.chunk_stages, walk)
        with blame("estimating the layers' costs"):
            return done(request, (failure, estimator.costs()))


def warm_up(jobs: Jobs, session: Session, request: m.WarmUp, payload: Payload | None) -> Outgoing:
    with session.recorder.span("compile" if request.first_step else "load"):
        return _warm_up(jobs, session, request, payload)


def _warm_up(jobs: Jobs, session: Session, request: m.WarmUp, payload: Payload | None) -> Outgoing:
    assert jobs.model is not None
    if request.mode == "run":
        return done(request, (_infer(jobs, session), None))
    if payload is None:
        with jobs.model.context.postponing() as programs:
            failure, complete = _infer(jobs, session), True
    else:
        failure, complete, programs = _train(jobs, session, request, payload)
    with blame("compiling for the example"):
        for program in () if failure else programs:
            program.compile()
        _warm_unpacking(session, [arg for program in programs for arg in program.args])
    return done(request, (failure, complete))


def _warm_unpacking(session: Session, args: Sequence[Any]) -> None:
    """Giving an array its weak type back, after a cut, takes a small program too."""
    weak = {(a.shape, a.dtype) for a in args if type(a) is Abstract and a.weak_type}
    for shape, dtype in weak:
        trees.with_weak_type(to_device(np.zeros(shape, dtype), session.comm.channel.device))


def _relay(
    session: Session, chunk_stages: Sequence[int], apply: Callable[[int, Flat], Flat]
) -> Failure | None:
    """Pass the example through this rank's chunks. After a failure, an empty payload goes on."""
    comm, failure = session.comm, None
    ranks = [m.CALLER, *(session.stage_ranks[stage] for stage in chunk_stages)]
    for chunk, stage in enumerate(chunk_stages):
        if stage != session.stage:
            continue
        with session.recorder.span("wait"):
            received = comm.mailbox.take(ranks[chunk], INPUT)
        outgoing, is_last = Payload(b"", []), chunk == len(chunk_stages) - 1
        try:
            if received.skeleton:
                with session.barrier.together():
                    y = apply(chunk, comm.unpack(received))
                    outgoing = outgoing if is_last else comm.pack(y)
        except AbandonedError:
            raise
        except BaseException as error:
            failure = Failure.of(error, session.rank, session.topology)
        if not is_last:
            comm.send(ranks[chunk + 2], INPUT, outgoing)
    return failure


def _infer(jobs: Jobs, session: Session) -> Failure | None:
    model = jobs.model
    assert model is not None
    wants_key = any(loaded.wants_key for loaded in model.weights.layers.values())
    key = model.keys.for_call(0) if wants_key else None
    states = model.weights.states
    for_sequences = jobs.training is None and model.context.postponed is not None

    def apply(chunk: int, x: Flat) -> Flat:
        for segment in model.segments[chunk]:
            if for_sequences and isinstance(segment, JittedSegment) and segment.group.stateful:
                segment(x, Call(dict(states), key, False, Update.IN_PLACE))
            x = segment(x, Call(states, key, False, Update.DROP))
        return x

    return _relay(session, model.chunk_stages, apply)


def _train(
    jobs: Jobs, session: Session, request: m.WarmUp, payload: Payload
) -> tuple[Failure | None, bool, list[Postponed]]:
    """Run the step's very schedule on shapes, so that the programs are those that it will want."""
    model, training, train_config = jobs.model, jobs.training, jobs.train_config
    assert model is not None and training is not None and train_config is not None
    if not request.shares:
        return None, True, []
    chunks: dict[int, Any] = dict(training.chunks)
    last = len(model.chunk_stages) - 1
    if last in chunks:
        parts = chunks[last], model.segments[last], model.context, train_config.objective
        chunks[last] = LastChunk(*parts, guess=request.mode == "guess")
    step = m.Step(request.id, "step", 0, request.first_microbatch, request.shares)
    executor = training.executor(session, chunks, step, payload)
    with model.context.postponing() as programs:
        executor.run(training.turns(session, len(request.shares)))
    complete = last not in chunks or not chunks[last].left_out
    return executor.failure, complete, [] if executor.draining else programs
