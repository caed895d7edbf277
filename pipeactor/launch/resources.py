"""What this machine has, found without starting a JAX backend."""

from __future__ import annotations

import contextlib
import glob
import itertools
import math
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pipeactor.launch import environment
from pipeactor.launch.tpu import Host, find_host

_LISTING_SECONDS = 20.0


class Hardware(NamedTuple):
    """A machine's cores and accelerators.

    `platform` is what ranks will compute on. A quota can keep `threads` below `len(cores)`.
    """

    platform: str
    cores: list[int]
    threads: int
    gpus: list[str]
    chips: list[str]
    tpu: Host = Host()

    def room(self, devices: int) -> int:
        """How many ranks with this many devices fit without sharing."""
        accelerators = {"gpu": self.gpus, "tpu": self.chips}.get(self.platform)
        each = self.tpu.chips_for(devices) if self.chips else devices
        return max(1, len(accelerators or range(self.threads)) // each)


def detect(env: Mapping[str, str], platform: str | None) -> Hardware:
    """The hardware, as ranks with this environment would find it."""
    chosen = environment.chosen_platform(env, platform)
    found_gpus, found_chips = [], []
    if "gpu" in (chosen, platform) or (chosen is None and _is_installed(r"jax.cuda\d+.pjrt")):
        found_gpus = gpus(env)
    if chosen == "tpu" or (chosen is None and _is_installed("libtpu")):
        found_chips = tpu_chips(env)
    chosen = chosen or ("gpu" if found_gpus else "tpu" if found_chips else "cpu")
    usable = cores()
    threads = min(len(usable), cpu_quota() or len(usable))
    tpu = find_host() if found_chips else Host()
    return Hardware(chosen, usable, threads, found_gpus, found_chips, tpu)


def cores() -> list[int]:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_quota(limits: str | Path = "/sys/fs/cgroup/cpu.max") -> int | None:
    """The cores' worth of time that a container is limited to, if it is."""
    try:
        quota, period = map(int, Path(limits).read_text().split())
    except (OSError, ValueError):  # no such cgroup, or a quota of "max"
        return None
    return math.ceil(quota / period)


def gpus(env: Mapping[str, str]) -> list[str]:
    """The visible NVIDIA GPUs, by the names that CUDA_VISIBLE_DEVICES takes."""
    if "CUDA_VISIBLE_DEVICES" in env:
        return _listed(env["CUDA_VISIBLE_DEVICES"])
    # Unlike /dev, the driver's own listing leaves out what a cgroup denies, and knows MIG.
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(
            ["nvidia-smi", "-L"], env=env, capture_output=True, check=True, timeout=_LISTING_SECONDS
        )
        return gpus_in_listing(listing.stdout.decode(errors="replace"))
    return _numbered(len(glob.glob("/dev/nvidia[0-9]*")))


def gpus_in_listing(listing: str) -> list[str]:
    """From the output of `nvidia-smi -L`. A GPU that is split counts as its MIG instances."""
    cards = [re.findall(r"\(UUID: (\S+)\)", card) for card in re.split(r"(?m)^GPU ", listing)[1:]]
    if all(len(names) <= 1 for names in cards):
        return _numbered(len(cards))
    return [name for names in cards for name in names[1:] or names]


def tpu_chips(env: Mapping[str, str]) -> list[str]:
    if "TPU_VISIBLE_CHIPS" in env:
        return _listed(env["TPU_VISIBLE_CHIPS"])
    # A container may be given only some of the bus's chips, and a chip may have several files.
    files = len(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))
    return _numbered(min(files, find_host().chips or files))


def _listed(names: str) -> list[str]:
    """Like CUDA, stop at the first entry that names no device, such as -1."""
    entries = (entry.strip() for entry in names.split(","))
    return list(dict.fromkeys(itertools.takewhile(re.compile(r"\d+$|GPU-|MIG-").match, entries)))


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _is_installed(pattern: str) -> bool:
    """Whether JAX has the plugin to use a kind of accelerator."""
    records = (record for folder in sys.path for record in Path(folder).glob("*.dist-info"))
    return any(re.match(pattern, record.name) for record in records)
