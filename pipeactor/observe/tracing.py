"""Recording all ranks for the length of a block, and writing their timeline."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import msgpack

from pipeactor.errors import PipelineError
from pipeactor.observe import chrome, clocks, picture
from pipeactor.observe.clocks import Reading
from pipeactor.observe.recording import Event, Recording
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.runtime.caller.driver import Driver
from pipeactor.runtime.caller.startup import RankSetup

logger = logging.getLogger("pipeactor")

_FORMATS: dict[str, Callable[[Recording], str]] = {".json": chrome.render, ".svg": picture.render}
_CLOCK_READINGS = 8
_PATIENCE_SECONDS = 5.0
_PATIENCE_AFTER_AN_ERROR = 1.0


def trace(
    deployment: Deployment, setup: RankSetup, path: str | os.PathLike[str]
) -> contextlib.AbstractAsyncContextManager[None]:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"the trace's path must be a str or a Path, not {type(path).__name__}")
    file = Path(path).expanduser().absolute()
    if file.suffix.lower() not in _FORMATS:
        raise ValueError(f"the trace's path must end in .json or .svg, but is {str(path)!r}")
    return _trace(deployment, setup, file)


@contextlib.asynccontextmanager
async def _trace(deployment: Deployment, setup: RankSetup, file: Path) -> AsyncIterator[None]:
    driver = deployment.driver
    await driver.ready()
    if setup.tracing:
        raise PipelineError("this pipeline is already being traced")
    _check_writable(file)
    setup.tracing = True  # so a replacement for a lost rank records from its start
    try:
        members, readings = await _start(driver)
        patience = _PATIENCE_AFTER_AN_ERROR
        try:
            yield
            patience = _PATIENCE_SECONDS
            with contextlib.suppress(PipelineError):
                await driver.ready()
        finally:
            await _write(deployment, file, members, readings, patience)
    finally:
        setup.tracing = False
        driver.poll(_stop, 0.0)  # if we were interrupted


def _flush(id: int, rank: int) -> m.Flush:
    return m.Flush(id)


def _stop(id: int, rank: int) -> m.Trace:
    return m.Trace(id, "stop")


def _check_writable(file: Path) -> None:
    existed = file.exists()
    file.open("a").close()
    if not existed:
        file.unlink()


async def _start(driver: Driver) -> tuple[dict[int, m.Hello], dict[int, Reading]]:
    members = dict(driver.controller.roster.members)
    # The last step's update may still be running, and is no part of this trace.
    await driver.poll(_flush, _PATIENCE_AFTER_AN_ERROR)
    readings = await _read_clocks(driver, _PATIENCE_AFTER_AN_ERROR)
    await driver.poll(lambda id, _: m.Trace(id, "start"), _PATIENCE_AFTER_AN_ERROR)
    return members, readings


async def _read_clocks(driver: Driver, patience: float) -> dict[int, Reading]:
    """For each rank that answers, the reading with the shortest round trip."""

    async def read(rank: int) -> list[Reading]:
        readings = []
        for _ in range(_CLOCK_READINGS):
            asked = time.perf_counter()
            if not (
                answer := await driver.poll(lambda id, _: m.Trace(id, "clock"), patience, [rank])
            ):
                break
            readings.append(Reading(asked, answer[rank], time.perf_counter()))
        return readings

    found = enumerate(await asyncio.gather(*map(read, driver.ranks)))
    return {rank: min(each, key=lambda r: r.round_trip) for rank, each in found if each}


async def _write(
    deployment: Deployment,
    file: Path,
    members: dict[int, m.Hello],
    first_readings: dict[int, Reading],
    patience: float,
) -> None:
    driver = deployment.driver
    await driver.poll(_flush, patience)  # a step is answered before its update is applied
    readings = await _read_clocks(driver, patience)
    answers = await driver.poll(_stop, _PATIENCE_SECONDS, readings)
    recording = Recording(driver.topology, deployment.partition.chunk_stages)
    records: dict[int, tuple[bytes, list[Reading]]] = {}
    for rank in driver.ranks:
        replaced = driver.controller.roster.members.get(rank) is not members.get(rank)
        if answers.get(rank) is None:
            recording.notes.append(
                f"rank {rank} is lost, closed or stuck, so its events are missing"
            )
            continue
        if replaced:
            recording.notes.append(f"rank {rank} was replaced, so its earlier events are missing")
        earlier = [] if replaced or rank not in first_readings else [first_readings[rank]]
        records[rank] = answers[rank], [*earlier, readings[rank]]

    def write() -> None:
        recording.add([e for rank in records for e in _events(recording, rank, *records[rank])])
        file.write_text(_FORMATS[file.suffix.lower()](recording), encoding="utf-8")

    await asyncio.to_thread(write)
    for note in recording.notes:
        logger.warning("%s: %s", file.name, note)


def _events(recording: Recording, rank: int, packed: bytes, readings: list[Reading]) -> list[Event]:
    rows: list[Any]
    overflowed, rows = msgpack.unpackb(packed, use_list=False)
    if overflowed:
        recording.notes.append(f"rank {rank} kept only its last {len(rows)} events")
    starts, ends = (clocks.to_ours([row[i] for row in rows], readings) for i in (1, 2))
    times = zip(rows, starts, ends, strict=True)
    return [Event(rank, row[0], start, end, row[3]) for row, start, end in times]
