"""This process's connection to Ray, which is ours to end only if we made it."""

from __future__ import annotations

import asyncio
import concurrent.futures

import ray

# One lasting thread: Ray's calls block, and its daemons die with the thread that started them.
_thread = concurrent.futures.ThreadPoolExecutor(1, "ray-connection")
_users: set[object] = set()
_ours = False


async def acquire(user: object) -> None:
    """Every call needs its `release`, even one that failed or was cancelled."""
    await asyncio.wrap_future(_thread.submit(_acquire, user))


def release(user: object) -> asyncio.Future[None]:
    """It goes ahead whether or not the result is awaited."""
    return asyncio.shield(asyncio.wrap_future(_thread.submit(_release, user)))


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
