"""Answers the caller's questions about a rank's counters and stack, even while it computes."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from typing import Any

from pipeactor.core.topology import CALLER
from pipeactor.protocol import messages as m
from pipeactor.protocol.activity import Activity
from pipeactor.runtime.stage.recorder import Span
from pipeactor.runtime.stage.session import done
from pipeactor.stage.actor import Actor
from pipeactor.stage.tracer import Tracer
from pipeactor.transport.codec.wire import Message
from pipeactor.transport.sockets.channel import SocketChannel

_THREAD_FRAMES = 4  # they only start the thread and take the job
_JOBS = {
    m.Setup: "starting JAX",
    m.Load: "loading its layers",
    m.Finalize: "preparing tied leaves and the optimizer",
    m.Measure: "measuring its layers on the example",
    m.WarmUp: "rehearsing the example",
    m.AnalyzeBatch: "tracing its layers on the whole batch",
    m.Params: "gathering its parameters",
    m.SetParams: "taking new parameters or optimizer state",
    m.FetchOptimizer: "gathering the optimizer's state",
    m.Save: "saving a checkpoint",
    m.Restore: "reading a checkpoint",
}


class Inspector:
    """Answers the caller's questions about a rank whose jobs run on `thread`."""

    def __init__(self, actor: Actor, channel: SocketChannel, thread: threading.Thread) -> None:
        self._actor, self._channel, self._thread = actor, channel, thread
        self.tracer: Tracer | None = None

    def inspect(self, message: Message) -> None:
        answer = self._activity() if message.record.stack else self._counters()
        self._channel.send(*done(message.record, answer))

    def trace(self, message: Message) -> None:
        request = message.record
        answer: Any = time.perf_counter() if request.action == "clock" else None
        if request.action == "start":
            self.start_tracing()
        elif request.action == "stop" and self.tracer is not None:
            answer, self.tracer = self.tracer.stop(), None
        self._channel.send(*done(request, answer))

    def start_tracing(self) -> None:
        self.tracer = Tracer(self._channel, self._actor.recorder, self._actor.jobs)

    def _counters(self) -> dict[str, Any]:
        channel, calls = self._channel, self._actor.jobs.handlers.calls
        times, batcher = self._actor.recorder.times(), self._actor.jobs.handlers.batcher
        return times._asdict() | {
            "compile_s": times.compile_s + (batcher.programs.compile_seconds if batcher else 0.0),
            "bytes_pulled": channel.bulk.pulled_bytes,
            "bytes_inline": channel.inline_bytes,
            "bytes_pinned": channel.bulk.pinned_bytes,
            "sequences": len(calls.sequences) if calls else 0,
            "calls": calls.calls if calls else 0,
            "programs": calls.programs if calls else 0,
        }

    def _activity(self) -> Activity:
        actor, jobs, session = self._actor, self._actor.jobs, self._actor.session
        current, spans = jobs.current, list(actor.recorder.open)
        calls = [job.call for job in list(jobs.unfinished.values()) if type(job) is m.Infer]
        busy_s = actor.recorder.times().busy_s
        frame = sys._current_frames().get(self._thread.ident or 0)
        if current is None or frame is None or session is None:
            return Activity("", 0.0, [], calls, busy_s, "")
        request, since = current
        keys = [*session.comm.mailbox.awaited(), *actor.barrier.mailbox.awaited()]
        awaited = sorted({key.source for key in keys})
        doing = _waiting(spans, awaited) if awaited else _working(spans, request)
        seconds = time.perf_counter() - (spans[0].start if spans else since)
        stack = "".join(traceback.format_stack(frame)[_THREAD_FRAMES:]).rstrip()
        return Activity(doing, seconds, awaited, calls, busy_s, stack)


def _waiting(spans: list[Span], awaited: list[int]) -> str:
    who = " and ".join("the caller" if rank == CALLER else f"rank {rank}" for rank in awaited)
    if spans and spans[-1].kind == "wait" and "microbatch" in (detail := spans[-1].detail):
        whose = f"microbatch {index}" if (index := detail["microbatch"]) >= 0 else "the whole batch"
        return f"waiting for the {detail['reason']} of {whose} from {who}"
    return f"waiting for {who}" + (" in a reduction" * any(s.kind == "reduce" for s in spans))


def _working(spans: list[Span], request: Any) -> str:
    compiling = bool(spans) and spans[-1].kind == "compile"
    if type(request) is m.WarmUp and request.first_step:
        compiling, spans = True, [span for span in spans if "microbatch" in span.detail]
        if not spans:
            return f"{'planning' if request.mode == 'probe' else 'compiling'} the first step"
    elif type(request) in _JOBS:
        return _JOBS[type(request)] + " (compiling)" * compiling
    if type(request) is m.Infer:
        others = len(spans[0].detail.get("batch", "_")) - 1 if spans else 0
        what = f"call {request.call}" + f" and {others} more" * (others > 0)
    elif spans and "microbatch" in spans[0].detail:
        what = f"the {spans[0].kind} pass of microbatch {spans[0].detail['microbatch']}"
    elif spans and spans[0].kind == "whole batch":
        what = "the work on the whole batch"
    else:
        what = "the update" if spans and spans[0].kind == "update" else type(request).__name__
    return f"{'compiling' if compiling else 'running'} {what}"
