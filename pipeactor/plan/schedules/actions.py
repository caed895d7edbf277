"""`Action` and `Schedule`: one pass of a microbatch, and each stage's order of them."""

import enum
from dataclasses import dataclass
from typing import NamedTuple


class Kind(enum.Enum):
    """A pass over a chunk. `INPUT_GRAD` and `WEIGHT_GRAD` are the two halves of `BACKWARD`."""

    FORWARD = "forward"
    BACKWARD = "backward"
    INPUT_GRAD = "input gradient"
    WEIGHT_GRAD = "weight gradient"


class Action(NamedTuple):
    """One pass of one microbatch over one chunk, whose number in model order is `piece`."""

    kind: Kind
    piece: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind.value} of microbatch {self.microbatch} on piece {self.piece}"


@dataclass(frozen=True)
class Schedule:
    """The actions of one training step, by stage, in the order in which each stage runs them."""

    name: str
    actions: tuple[tuple[Action, ...], ...]
    piece_stages: tuple[int, ...]
    microbatches: int

    @property
    def stages(self) -> int:
        return len(self.actions)

    @property
    def pieces(self) -> int:
        return len(self.piece_stages)
