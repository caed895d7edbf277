"""A rank's part in balancing the cut and compiling ahead, from an example.

Shapes pass from piece to piece as data would. A rank does its slow work, which is counting or
compiling, only after it has passed them on, so all stages do it at the same time. Each job answers
with the failure that the example met on this rank, if any, and its result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeactor import trees
from pipeactor.comm import messages as m
from pipeactor.comm.mailbox import AbandonedError
from pipeactor.comm.parcel import Parcel, to_device
from pipeactor.compute.programs import Postponed
from pipeactor.compute.segments import Call, JittedSegment, Update
from pipeactor.compute.signature import Abstract
from pipeactor.failure import Failure, blame
from pipeactor.stage.guessing import LastPiece
from pipeactor.stage.session import Outgoing, Session, done
from pipeactor.stage.survey import Survey
from pipeactor.trees import Flat

if TYPE_CHECKING:
    from pipeactor.stage.jobs import Jobs

INPUT, TARGETS = "example", "example targets"
"""The tags under which the caller sends them, to the first and to the last piece."""


def measure(jobs: Jobs, session: Session, request: m.Measure, parcel: Parcel) -> Outgoing:
    layers, regimen = jobs.unwrap(parcel, "the layers")
    with session.recorder.span("compile"):
        survey = Survey(layers, request.seed, jobs.placement, regimen and regimen.objective)

        def walk(piece: int, x: Flat) -> Flat:
            active: tuple[int, ...] = ()
            if piece:  # it rides along as one more leaf
                active = tuple(sorted(x.leaves.pop()))
            for index in range(*request.bounds[piece : piece + 2]):
                x, active = survey.apply(index, x, active)
            if piece == len(request.piece_stages) - 1 and regimen is not None:
                targets = session.post.unpack(session.post.mailbox.take(m.CALLER, TARGETS))
                given = None if request.guess else targets
                survey.apply_loss(request.bounds[-1] - 1, x, active, given, request.share)
            return Flat(x.skeleton, [*x.leaves, frozenset(active)])

        failure = _relay(session, request.piece_stages, walk)
        with blame("estimating the layers' costs"):
            return done(request, (failure, survey.costs()))


def warm_up(jobs: Jobs, session: Session, request: m.WarmUp, parcel: Parcel | None) -> Outgoing:
    with session.recorder.span("compile" if request.first_step else "load"):
        return _warm_up(jobs, session, request, parcel)


def _warm_up(jobs: Jobs, session: Session, request: m.WarmUp, parcel: Parcel | None) -> Outgoing:
    assert jobs.model is not None
    if request.mode == "run":
        return done(request, (_infer(jobs, session), None))
    if parcel is None:
        with jobs.model.machine.postponing() as programs:
            failure, complete = _infer(jobs, session), True
    else:
        failure, complete, programs = _train(jobs, session, request, parcel)
    with blame("compiling for the example"):
        for program in () if failure else programs:
            program.compile()
        _warm_unpacking(session, [arg for program in programs for arg in program.args])
    return done(request, (failure, complete))


def _warm_unpacking(session: Session, args: Sequence[Any]) -> None:
    """Giving an array its weak type back, after a cut, takes a small program too."""
    weak = {(a.shape, a.dtype) for a in args if type(a) is Abstract and a.weak_type}
    for shape, dtype in weak:
        trees.with_weak_type(to_device(np.zeros(shape, dtype), session.post.channel.device))


def _relay(
    session: Session, piece_stages: Sequence[int], apply: Callable[[int, Flat], Flat]
) -> Failure | None:
    """Pass the example through this rank's pieces. After a failure, an empty parcel goes on."""
    post, failure = session.post, None
    ranks = [m.CALLER, *(session.stage_ranks[stage] for stage in piece_stages)]
    for piece, stage in enumerate(piece_stages):
        if stage != session.stage:
            continue
        with session.recorder.span("wait"):
            received = post.mailbox.take(ranks[piece], INPUT)
        outgoing, is_last = Parcel(b"", []), piece == len(piece_stages) - 1
        try:
            if received.skeleton:
                with session.lockstep.together():
                    y = apply(piece, post.unpack(received))
                    outgoing = outgoing if is_last else post.pack(y)
        except AbandonedError:
            raise
        except BaseException as error:
            failure = Failure.of(error, session.rank, session.topology)
        if not is_last:
            post.send(ranks[piece + 2], INPUT, outgoing)
    return failure


def _infer(jobs: Jobs, session: Session) -> Failure | None:
    model = jobs.model
    assert model is not None
    wants_key = any(resident.wants_key for resident in model.weights.residents.values())
    key = model.keys.for_call(0) if wants_key else None
    states = model.weights.states
    for_sequences = jobs.training is None and model.machine.postponed is not None

    def apply(piece: int, x: Flat) -> Flat:
        for segment in model.segments[piece]:
            if for_sequences and isinstance(segment, JittedSegment) and segment.run.stateful:
                segment(x, Call(dict(states), key, False, Update.IN_PLACE))
            x = segment(x, Call(states, key, False, Update.DROP))
        return x

    return _relay(session, model.piece_stages, apply)


def _train(
    jobs: Jobs, session: Session, request: m.WarmUp, parcel: Parcel
) -> tuple[Failure | None, bool, list[Postponed]]:
    """Run the step's very schedule on shapes, so that the programs are those that it will want."""
    model, training, regimen = jobs.model, jobs.training, jobs.regimen
    assert model is not None and training is not None and regimen is not None
    if not request.shares:
        return None, True, []
    pieces: dict[int, Any] = dict(training.pieces)
    last = len(model.piece_stages) - 1
    if last in pieces:
        parts = pieces[last], model.segments[last], model.machine, regimen.objective
        pieces[last] = LastPiece(*parts, guess=request.mode == "guess")
    step = m.Step(request.id, "step", 0, request.first_microbatch, request.shares)
    executor = training.executor(session, pieces, step, parcel)
    with model.machine.postponing() as programs:
        executor.run(training.turns(session, len(request.shares)))
    complete = last not in pieces or not pieces[last].left_out
    return executor.failure, complete, [] if executor.draining else programs
