"""The doctor's trial run: two stage processes send arrays back and forth."""

import statistics
import time
from typing import Any

import jax
import numpy as np

from pipeactor import Group, Topology, spawn
from pipeactor.launch.base import Launcher

BULK_MIB = 16
_ROUND_TRIPS, _BULK_ROUND_TRIPS = 200, 5


async def measure(launcher: Launcher, start_timeout: float = 600.0) -> list[dict[str, Any]]:
    """Each rank's devices, and the one-way times that it saw."""
    return await spawn(_ping_pong, Topology(2), launcher, start_timeout=start_timeout)


async def _ping_pong(group: Group) -> dict[str, Any]:
    async def one_way_seconds(array: Any, count: int) -> tuple[float, bool]:
        laps, peer = [], 1 - group.rank
        for _ in range(count + 1):
            started = time.perf_counter()
            if group.is_first:
                await group.send(array, peer)
            back = await group.recv(peer)
            if not group.is_first:
                await group.send(back, peer)
            laps.append(time.perf_counter() - started)
        return statistics.median(laps[1:]) / 2, np.array_equal(back, array)

    data = np.arange(BULK_MIB << 18, dtype=np.int32)
    latency, small_intact = await one_way_seconds(data[:256], _ROUND_TRIPS)
    bulk, large_intact = await one_way_seconds(jax.device_put(data), _BULK_ROUND_TRIPS)
    devices = jax.local_devices()
    return {
        "platform": devices[0].platform,
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "latency": latency,
        "bulk": bulk,
        "intact": small_intact and large_intact,
    }
