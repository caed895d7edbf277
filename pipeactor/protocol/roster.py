"""The list of processes that have joined, by rank. No I/O."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Iterable
from importlib import metadata

from pipeactor.protocol.messages import PROTOCOL, Hello
from pipeactor.version import __version__


@functools.cache
def versions() -> dict[str, str]:
    """What must match between a caller and its stages, since code travels as bytecode."""
    return {
        "protocol": str(PROTOCOL),
        "pipeactor": __version__,
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "jax": metadata.version("jax"),
        "jaxlib": metadata.version("jaxlib"),
    }


class Roster:
    """The `Hello` of each rank that has joined, and why the last few others were refused."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.members: dict[int, Hello] = {}
        self.refusals: deque[str] = deque(maxlen=5)

    def missing(self) -> list[int]:
        return [rank for rank in range(self._size) if rank not in self.members]

    def admit(self, hello: Hello) -> str | None:
        """The reason for refusing the process, or None once it is a member."""
        reason = self._objection(hello)
        if reason is None:
            self.members[hello.rank] = hello
        else:
            self.refusals.append(f"refused process {hello.pid} on {hello.host}: {reason}")
        return reason

    def _objection(self, hello: Hello) -> str | None:
        differences = [
            f"{name} {hello.versions.get(name)} against the program's {version}"
            for name, version in versions().items()
            if hello.versions.get(name) != version
        ]
        if differences:
            return f"version mismatch: rank {hello.rank} has {', '.join(differences)}"
        if not 0 <= hello.rank < self._size:
            return f"rank {hello.rank} is out of range: there are ranks 0 to {self._size - 1}"
        if holder := self.members.get(hello.rank):
            return (
                f"rank {hello.rank} is a duplicate: it is already taken by process {holder.pid} "
                f"on {holder.host}"
            )
        return None

    def strike(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.members.pop(rank, None)
