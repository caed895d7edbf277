"""Giving a process some of a host's TPU chips.

Each rank is a slice of one process. Its variables are those that JAX's multi-process test runner
sets (`test_multiprocess.py` in JAX 0.12.2).
"""

from __future__ import annotations

import contextlib
import math
import socket
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_GOOGLE = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v3",  # and v2
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
    "0x007c": "8t",
    "0x0083": "8i",
}
_TWO_DEVICES_A_CHIP = ("v3", "7x")


class Host(NamedTuple):
    """A machine's TPU: its generation and how many chips it has, where those are known."""

    generation: str = ""
    chips: int = 0

    def chips_for(self, devices: int) -> int:
        """How many chips a rank takes. They must form a block, so it is a power of two."""
        needed = math.ceil(devices / (2 if self.generation in _TWO_DEVICES_A_CHIP else 1))
        return 1 << (needed - 1).bit_length()

    def own_chips(self, ids: Iterable[str], total: float, per_chip: int = 1) -> tuple[str, ...]:
        """The chips behind Ray's `ids`, of which this host has `total`, and `per_chip` if set.

        Ray counts device files, and on 7x a chip has two.
        """
        per_chip = max(per_chip, int(total // self.chips) if self.chips else 1)
        shares = Counter(int(each) // per_chip for each in ids)
        if any(share < per_chip for share in shares.values()):
            raise ValueError(
                f"Ray gave this rank part of a TPU chip, which processes cannot share; reserve a "
                f"multiple of {per_chip} TPU for each rank and for all else on its node"
            )
        return tuple(map(str, sorted(shares)))

    def bounds(self, count: int) -> str | None:
        """The shape of the block that `count` consecutive chips form, if they form one."""
        if self.generation == "8i" and count <= self.chips <= 4:  # its chips lie in a row
            return f"{count},1,1"
        pair_in_a_row = self.chips == 2 and self.generation not in ("v5p", "8t")
        eight = {"v6e": "2,4,1", "v4": "2,2,2", "7x": "2,2,2"}.get(self.generation, "4,2,1")
        return {1: "1,1,1", 2: "2,1,1" if pair_in_a_row else "1,2,1", 4: "2,2,1", 8: eight}.get(
            count
        )


def find_host(bus: str | Path = "/sys/bus/pci/devices") -> Host:
    """Read the PCI bus, since libtpu would take the chips. A chip's first function counts."""
    found = []
    for device in Path(bus).glob("*.0"):
        with contextlib.suppress(OSError, KeyError):
            if (device / "vendor").read_text().strip() == _GOOGLE:
                found.append(_GENERATIONS[(device / "device").read_text().strip()])
    return Host(found[0], len(found)) if found else Host()


def free_ports(count: int) -> list[int]:
    """Different ports that are free now. libtpu cannot bind port 0 and report the result."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in held:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in held]
