"""The plan: what each stage receives, runs and sends, in order."""

from __future__ import annotations

from dataclasses import dataclass

from pipeactor.plan.partition import Edge, Partition
from pipeactor.plan.schedules.actions import Kind


@dataclass(frozen=True, slots=True)
class Recv:
    """Wait for one message from the stage `peer`, with the trees of these microbatches."""

    edge: Edge
    microbatches: tuple[int, ...]
    peer: int

    def __str__(self) -> str:
        return f"recv {_contents(self)} from stage {self.peer}"


@dataclass(frozen=True, slots=True)
class Send:
    """Send the trees of these microbatches to the stage `peer`, in one message. It never waits."""

    edge: Edge
    microbatches: tuple[int, ...]
    peer: int

    def __str__(self) -> str:
        return f"send {_contents(self)} to stage {self.peer}"


@dataclass(frozen=True, slots=True)
class Run:
    """One pass of a chunk over these microbatches, from the trees of `reads` to those of `writes`.

    Attributes:
        fused: For a forward pass that ends in the loss, the kind of backward pass that comes next,
            and so may run in the same program.
    """

    kind: Kind
    chunk: int
    microbatches: tuple[int, ...]
    reads: tuple[Edge, ...]
    writes: tuple[Edge, ...]
    fused: Kind | None = None

    def __str__(self) -> str:
        fused = f", fused with its {self.fused.value}" if self.fused else ""
        return f"run {self.kind.value} of chunk {self.chunk} on {list(self.microbatches)}{fused}"


Instruction = Recv | Run | Send


@dataclass(frozen=True)
class Plan:
    """The instructions of each stage, which all its replicas and shards follow.

    The caller's trees come with its request, so no instruction receives them.

    >>> print(plan_step(Partition.of([1, 1], [0, 1]), "1f1b", microbatches=1))
    stage 0
      run forward of chunk 0 on [0]
      send activations 0->1 of [0] to stage 1
      ...
    """

    name: str
    partition: Partition
    instructions: tuple[tuple[Instruction, ...], ...]

    def __str__(self) -> str:
        rows = enumerate(self.instructions)
        return "\n".join("\n  ".join([f"stage {stage}", *map(str, row)]) for stage, row in rows)


@dataclass(frozen=True, slots=True)
class Visit:
    """What a stage does for an inference call, between the call's arrival and its departure.

    The call itself carries the trees of `entry` and `exit`. Without an `exit` it is answered.
    """

    entry: Edge
    receives: tuple[Recv, ...]
    runs: tuple[Run, ...]
    sends: tuple[Send, ...]
    exit: Send | None


def _contents(message: Recv | Send) -> str:
    edge = message.edge
    what = "gradients" if edge.is_gradient else "activations"
    return f"{what} {edge.source}->{edge.target} of {list(message.microbatches)}"
