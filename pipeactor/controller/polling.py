"""Asking ranks that may be stuck or lost."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from pipeactor.controller.driver import Cluster
from pipeactor.errors import PipelineClosed
from pipeactor.transport.codec import payload as payloads


def poll(
    cluster: Cluster,
    request: Callable[[int], Any],
    seconds: float,
    ranks: Iterable[int] | None = None,
) -> asyncio.Future[dict[int, Any]]:
    """Send `request(id)` at once. The result has, by rank, the answers that came in time."""
    loop, requests = asyncio.get_running_loop(), cluster.requests
    id, result = next(requests.ids), loop.create_future()
    asked = set(cluster.ranks if ranks is None else ranks) - {getattr(cluster.error, "rank", None)}
    if isinstance(cluster.error, PipelineClosed):
        asked.clear()
    answers = {rank: requests.expect(id, rank) for rank in sorted(asked)}
    for rank in answers:
        cluster.channel.send(rank, request(id))

    def finish(_: object = None) -> None:
        timer.cancel()
        for rank in answers:
            requests.forget(id, rank)
        if not result.done():
            good = {r: a.result() for r, a in answers.items() if a.done() and not a.exception()}
            result.set_result({r: tree and payloads.unpack_tree(tree) for r, tree in good.items()})

    timer = loop.call_later(seconds, finish)
    asyncio.gather(*answers.values(), return_exceptions=True).add_done_callback(finish)
    return result
