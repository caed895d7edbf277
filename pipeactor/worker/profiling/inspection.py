"""A rank's account of itself. It is made on the loop, so it does not wait for the work."""

from __future__ import annotations

import sys
import time
import traceback
from types import FrameType
from typing import Any

from pipeactor.observe.activity import Activity
from pipeactor.protocol import messages as m
from pipeactor.worker import barrier
from pipeactor.worker.jobs import Jobs
from pipeactor.worker.profiling.recorder import Span
from pipeactor.worker.session import Session

_JOBS = {
    m.Setup: "starting JAX",
    m.Load: "loading its layers",
    m.Link: "preparing tied leaves and the optimizer",
    m.Measure: "measuring its layers on the example",
    m.WarmUp: "rehearsing the example",
    m.Params: "gathering its parameters",
    m.Save: "saving a checkpoint",
    m.Restore: "reading a checkpoint",
}


def counters(session: Session, jobs: Jobs) -> dict[str, Any]:
    channel, model = session.comm.channel, jobs.model
    return session.recorder.times()._asdict() | {
        "bytes_pulled": channel.pulled_bytes,
        "bytes_inline": channel.inline_bytes,
        "bytes_pinned": channel.pinned_bytes,
        "sequences": len(model.sequences) if model else 0,
    }


def activity(session: Session, jobs: Jobs) -> Activity:
    current, spans = jobs.current, list(session.recorder.open)
    calls = [job.call for job in list(jobs.unfinished.values()) if type(job) is m.Infer]
    busy_s = session.recorder.times().busy_s
    frame = sys._current_frames().get(jobs.thread.ident or 0)
    if current is None or frame is None:
        return Activity("", 0.0, [], calls, busy_s, "")
    request, since = current
    awaited = sorted({source for source, _ in session.comm.mailbox.awaited()})
    if frame.f_code.co_filename == barrier.__file__:
        awaited = list(session.barrier.siblings)
    doing = _waiting(spans, awaited) if awaited else _working(spans, request)
    seconds = time.perf_counter() - (spans[0].start if spans else since)
    return Activity(doing, seconds, awaited, calls, busy_s, _stack(frame))


def _waiting(spans: list[Span], awaited: list[int]) -> str:
    who = " and ".join("the caller" if rank == m.CALLER else f"rank {rank}" for rank in awaited)
    if spans and spans[-1].kind == "wait" and "microbatch" in (detail := spans[-1].detail):
        return f"waiting for the {detail['reason']} of microbatch {detail['microbatch']} from {who}"
    return f"waiting for {who}" + (" in a reduction" * any(s.kind == "reduce" for s in spans))


def _working(spans: list[Span], request: Any) -> str:
    compiling = bool(spans) and spans[-1].kind == "compile"
    if type(request) is m.WarmUp and request.first_step:
        compiling, spans = True, [span for span in spans if "microbatch" in span.detail]
        if not spans:
            return "compiling the first step"
    elif type(request) in _JOBS:
        return _JOBS[type(request)] + " (compiling)" * compiling
    if type(request) is m.Infer:
        what = f"call {request.call}"
    elif spans and "microbatch" in spans[0].detail:
        what = f"the {spans[0].kind} pass of microbatch {spans[0].detail['microbatch']}"
    else:
        what = "the update" if spans and spans[0].kind == "update" else type(request).__name__
    return f"{'compiling' if compiling else 'running'} {what}"


def _stack(frame: FrameType) -> str:
    frames = traceback.extract_stack(frame)
    # The frames that only start the thread and take the job say nothing.
    first = max((i for i, f in enumerate(frames) if f.name == "_work"), default=-1) + 1
    return "".join(traceback.format_list(frames[first:])).rstrip()
