"""The caller's side of `save_safetensors`: it streams the stages' weights into the files."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pipeactor.checkpoint.format import files
from pipeactor.checkpoint.safetensors.writer import SafetensorsWriter
from pipeactor.core import settings
from pipeactor.errors import StageLost
from pipeactor.params import remote_arrays
from pipeactor.params.conversion import Conversion, Convert, Piece
from pipeactor.runtime.caller.deployment import Deployment


async def export(deployment: Deployment, path: Path, convert: Convert, shard_bytes: int) -> None:
    """One attempt, while nothing else runs. A thread computes and writes, in the order given."""
    loads, join, own_settings = deployment.loads, deployment.model.join_params, settings.current()
    outline = await remote_arrays.fetch_outline(deployment)
    thread = ThreadPoolExecutor(1, "pipeactor-export")

    def submit(job: Callable[..., Any], *args: Any) -> Future[Any]:
        def run() -> Any:
            with settings.applied_to_thread(own_settings):
                return job(*args)

        return thread.submit(run)

    def write(pieces: Sequence[Piece], arrays: list[Any]) -> None:
        for piece in pieces:
            count = len(piece.inputs)
            for rows in conversion.compute(piece, arrays[:count]):
                writer.write(*rows)
            del arrays[:count]

    close: Callable[[], None] = lambda: None  # noqa: E731
    try:
        conversion: Conversion = await asyncio.wrap_future(
            submit(Conversion, convert, join, outline)
        )
        writer = SafetensorsWriter(path, conversion.types, shard_bytes)
        close = writer.close
        await asyncio.wrap_future(writing := submit(writer.begin))
        for pieces in files.batches(conversion.pieces, conversion.nbytes):
            if deployment.loads != loads:  # the arrays may be elsewhere now
                raise StageLost("a stage was replaced during the export")
            needs = [need for piece in pieces for need in conversion.needs(piece)]
            arrays = await remote_arrays.fetch_slices(deployment, needs)
            await asyncio.wrap_future(writing)
            writing = submit(write, list(pieces), arrays)
        await asyncio.wrap_future(writing)
        await asyncio.wrap_future(submit(writer.publish))
    finally:
        closing = thread.submit(close)
        thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closing))
