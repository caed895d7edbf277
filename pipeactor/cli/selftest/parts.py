"""What the self-test consists of, and how it describes the machine."""

import functools
import os
import platform
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import jax

from pipeactor import Group, Local, Topology, schedules, spawn
from pipeactor.cli import ping_pong, report
from pipeactor.cli.selftest import runner, training, transfers
from pipeactor.cli.selftest.runner import Check
from pipeactor.launch import resources
from pipeactor.launch.base import Launcher
from pipeactor.launch.resources import Hardware

_RELEVANT = re.compile(r"(JAX|XLA|NCCL|TPU|LIBTPU|MEGASCALE|PIPEACTOR)_|\w+_VISIBLE_DEVICES")
_PRIVATE = re.compile(r"TOKEN|KEY|SECRET|PASSWORD")


def main(wanted: str | None, timeout: float) -> int:
    hardware = resources.detect(os.environ, wanted)
    report.line("", "machine", describe(hardware))
    report.line("", "variables", "\n".join(variables(os.environ)) or "none that concern JAX")
    if hardware.platform == "cpu" and wanted is None and resources.gpus(os.environ):
        report.line("", "hint", "there is an NVIDIA GPU, but JAX is not set up to use it")
    return runner.run(parts(Local(wanted), hardware), hardware, timeout)


def describe(hardware: Hardware) -> str:
    found = [platform.platform(), f"{len(hardware.cores)} cores"]
    if hardware.gpus:
        shared = ", which the stages share" if len(hardware.gpus) == 1 else ""
        found.append(f"{len(hardware.gpus)} x GPU{shared}")
    if hardware.chips:
        found.append(f"{len(hardware.chips)} x TPU {hardware.tpu.generation}".rstrip())
    return ", ".join(found)


def variables(env: Mapping[str, str]) -> list[str]:
    """Those that bear on the devices. The report is made to be published, so it has no secrets."""
    names = (name for name in sorted(env) if _RELEVANT.match(name) and not _PRIVATE.search(name))
    return [f"{name}={env[name]}" for name in names]


def parts(launcher: Launcher, hardware: Hardware) -> list[Check]:
    def part(
        subject: str, title: str, check: Callable[..., Awaitable[str]], grid: Topology, **more: Any
    ) -> Check:
        bound = functools.partial(check, launcher, grid, **more)
        return Check(subject, title, bound, grid, more.get("devices", 1))

    def stages_of(devices: int) -> int:
        """Two, unless that would have them share accelerators."""
        return 2 if hardware.platform == "cpu" or hardware.room(devices) > 1 else 1

    # Processes can share a GPU, but not a TPU chip.
    two, some = Topology(2), Topology(1 if len(hardware.chips) == 1 else 2)
    replicas, meshes, steps = Topology(replicas=2), stages_of(2), training.steps
    return [
        part("devices", "a rank has", _devices, Topology()),
        part("dtypes", "pulled between 2 stages", transfers.dtypes, two),
        *(
            part("schedule", f"{name} on {_stages(some.stages)}", steps, some, schedule=name)
            for name in schedules.NAMES
        ),
        part("replicas", "2 of 1 stage", steps, replicas),
        part("replicas", "2 with shard_optimizer", steps, replicas, shard_optimizer=True),
        part("shards", f"{_stages(meshes)} of 2 processes", steps, Topology(meshes, shards=2)),
        part("shards", f"{_stages(meshes)} of 2 devices", steps, Topology(meshes), devices=2),
        part("checkpoint", f"from {_stages(some.stages)} to 1", training.checkpoint, some),
        part("recovery", "a killed stage", training.recovery, some),
        part("bandwidth", f"pulls of {ping_pong.BULK_MIB} MiB", transfers.bandwidth, two),
        part("dispatch", f"tiny microbatches on {_stages(some.stages)}", training.dispatch, some),
    ]


def _stages(count: int) -> str:
    return "1 stage" if count == 1 else f"{count} stages"


async def _devices(launcher: Launcher, topology: Topology) -> str:
    (text,) = await spawn(_own_devices, topology, launcher)
    return text


def _own_devices(group: Group) -> str:
    devices = jax.local_devices()
    limit = (devices[0].memory_stats() or {}).get("bytes_limit")
    memory = f", {limit / 2**30:.1f} GiB to use" if limit else ""
    runtime = " ".join(devices[0].client.platform_version.split())
    return f"{len(devices)} x {devices[0].device_kind}{memory} (runtime: {runtime})"
