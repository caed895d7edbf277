"""Connects to Ray, and disconnects only if pipeactor made the connection."""

from __future__ import annotations

import asyncio
import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import ray

_Jobs = queue.SimpleQueue[tuple[Callable[[], None], Future[None]]]

_users: set[object] = set()
_ours = False


async def acquire(user: object) -> None:
    """Every call needs its `release`, even one that failed or was cancelled."""
    await _submit(lambda: _acquire(user))


def release(user: object) -> asyncio.Future[None]:
    """It goes ahead whether or not the result is awaited."""
    return asyncio.shield(_submit(lambda: _release(user)))


def _submit(job: Callable[[], None]) -> asyncio.Future[None]:
    future: Future[None] = Future()
    _jobs().put((job, future))
    return asyncio.wrap_future(future)


@functools.cache
def _jobs() -> _Jobs:
    """Ray's calls block, and its daemons die with the thread that started them.

    An executor's thread would end too early, before Ray's own shutdown at exit.
    """
    jobs: _Jobs = queue.SimpleQueue()
    threading.Thread(target=_work, args=[jobs], name="ray-connection", daemon=True).start()
    return jobs


def _work(jobs: _Jobs) -> None:
    while True:
        job, future = jobs.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


def _acquire(user: object) -> None:
    global _ours
    _users.add(user)
    if not ray.is_initialized():
        _ours = True
        ray.init(include_dashboard=False)


def _release(user: object) -> None:
    global _ours
    _users.discard(user)
    if _ours and not _users:
        _ours = False
        ray.shutdown()
