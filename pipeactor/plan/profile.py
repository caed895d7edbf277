"""What a model costs, counted from its shapes. The planner makes every choice from this."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

SHARE_TOLERANCE = 0.999
"""A stage counts the bytes of its blocks again, and must come to the same choice."""
_FLOPS_PER_BYTE = 5


class Device(NamedTuple):
    """What a stage runs on: `mesh_size` devices, of which each may use `memory` bytes."""

    memory: float = math.inf
    speed: float = 1.0
    platform: str = "cpu"
    mesh_size: int = 1


class RematBlock(NamedTuple):
    """Operations that are recomputed together, in each of `repeats` iterations of their loop.

    Attributes:
        freed_bytes: What a microbatch then no longer holds between its two passes.
        inner_bytes: What exists while the block is recomputed.
        forced: Whether the user has asked for that.
    """

    number: tuple[int, ...]
    freed_bytes: float
    inner_bytes: float
    flops: float
    moved_bytes: float
    read_bytes: float
    forced: bool = False
    repeats: int = 1


class ChunkProfile(NamedTuple):
    """The work and the memory of a run of operations, on the input that they were traced on.

    Bytes are those of one device. The first group grows with a microbatch's rows:

    Attributes:
        flops, moved_bytes: The arithmetic of the forward pass, and its traffic of activations.
        backward_flops, backward_bytes: Likewise for the backward pass.
        weight_flops: The part of that which only the weights' gradients need.
        measured_seconds: The time of a plain layer, which has no trace.
        saved_bytes: The residuals that the forward pass keeps, if nothing is recomputed.
        deferred_bytes: What a weight gradient keeps if it is put off.
        scratch_bytes, sent_bytes: The most that a pass needs for a moment; what it passes on.

    The second group does not:

    Attributes:
        operations, code: How many operations a pass runs, and how many are compiled for it.
        loop_code: The size of the largest loop's body, which `code` leaves out.
        read_bytes, gradient_bytes: The weights that a pass reads, and the gradients that it writes.
        weight_scratch_bytes: The largest copy of a weight or a gradient that a pass makes.
        loop_bytes: Such copies that last for as long as a loop does.
        hoisted_bytes: What could be made from the weights once in a step.
        batch_bytes: The arrays of the batch that it reads.
        loops: How many of its loops have a weight gradient that cannot be put off.
        tail: The head and the loss, which the other fields leave out.
        lengths: In a `tail`, the axes that it can be sliced along: the rows, and the longest other.
        rewritten: Whether a stage should rewrite its checkpoints and loops even if it has room.
        stackable: Whether `vmap` over microbatches keeps its gradient.
        counts_microbatches: Whether it draws random numbers or has effects, so that the number of
            microbatches shows in what it does.
        row_multiple: Among how many devices it divides the rows.
        kernels: Its different operations, each as a name with the shapes that it works on.
    """

    flops: float = 0
    moved_bytes: float = 0
    backward_flops: float = 0
    backward_bytes: float = 0
    weight_flops: float = 0
    measured_seconds: float = 0
    saved_bytes: float = 0
    deferred_bytes: float = 0
    operations: float = 0
    read_bytes: float = 0
    gradient_bytes: float = 0
    code: float = 0
    loop_bytes: float = 0
    hoisted_bytes: float = 0
    batch_bytes: float = 0
    loops: float = 0
    scratch_bytes: float = 0
    weight_scratch_bytes: float = 0
    loop_code: float = 0
    row_multiple: int = 1
    rewritten: bool = False
    counts_microbatches: bool = False
    stackable: bool = True
    sent_bytes: float = 0
    blocks: tuple[RematBlock, ...] = ()
    tail: ChunkProfile | None = None
    lengths: tuple[int, int] = (1, 1)
    kernels: frozenset[Hashable] = frozenset()

    def repeated(self, times: int) -> ChunkProfile:
        """As the body of a loop."""
        count = self._fields.index("code")
        numbers: tuple[Any, ...] = self[:count]
        return ChunkProfile._make([*(times * number for number in numbers), *self[count:]])

    def with_tail(self, slices: int) -> ChunkProfile:
        """With the tail counted in. Each of several slices is recomputed in the backward pass."""
        if (tail := self.tail) is None:
            return self
        if slices > 1:
            tail = tail._replace(
                backward_flops=tail.backward_flops + tail.flops,
                backward_bytes=tail.backward_bytes + tail.moved_bytes,
                saved_bytes=tail.sent_bytes,
                scratch_bytes=(tail.saved_bytes + tail.scratch_bytes) / slices + tail.sent_bytes,
                operations=tail.operations * slices,
                code=2 * tail.code,
                read_bytes=1.5 * slices * tail.read_bytes,
                gradient_bytes=(slices + 1) * tail.gradient_bytes,
                # The loop carries the head's gradient, and XLA makes it a transposed head.
                weight_scratch_bytes=tail.weight_scratch_bytes
                + tail.gradient_bytes
                + tail.read_bytes,
                loops=tail.gradient_bytes > 0,
            )
        return joined([tail, self])._replace(tail=None)


_SUMMED = ChunkProfile._fields.index("scratch_bytes")
_LARGEST = ChunkProfile._fields.index("stackable")


def joined(parts: Iterable[ChunkProfile]) -> ChunkProfile:
    """The profile of these, run one after another."""
    every = list(parts) or [ChunkProfile()]
    columns = list(zip(*every, strict=True))
    blocks: dict[tuple[int, ...], RematBlock] = {}
    for block in (block for part in every for block in part.blocks):
        if (earlier := blocks.get(block.number)) is not None:  # a block may lie in several parts
            names = "freed_bytes", "flops", "moved_bytes", "read_bytes"
            block = block._replace(**{n: getattr(block, n) + getattr(earlier, n) for n in names})
        blocks[block.number] = block
    numbers = [*map(sum, columns[:_SUMMED]), *map(max, columns[_SUMMED:_LARGEST])]
    rest = all(columns[_LARGEST]), every[-1].sent_bytes, tuple(blocks.values()), every[-1].tail
    return ChunkProfile._make([*numbers, *rest, (1, 1), frozenset().union(*columns[-1])])


def blocks_to_recompute(blocks: Iterable[RematBlock], share: float) -> dict[tuple[int, ...], int]:
    """By block, in how many iterations to recompute it, to free a `share` of what can be freed.

    The blocks that free most for their work come first. Forced ones come on top of the share.
    """
    blocks = list(blocks)
    chosen = {block.number: block.repeats for block in blocks if block.forced}
    optional = [block for block in blocks if not block.forced and block.freed_bytes > 0]
    lacking = SHARE_TOLERANCE * share * sum(block.repeats * block.freed_bytes for block in optional)

    def price(block: RematBlock) -> float:
        # Rounded, so that equal blocks keep their order.
        return float(
            f"{(block.flops + _FLOPS_PER_BYTE * block.moved_bytes) / block.freed_bytes:.2g}"
        )

    for block in sorted(optional, key=price):
        if lacking <= 0 and share < 1:
            break
        enough = block.repeats if share >= 1 else math.ceil(lacking / block.freed_bytes)
        chosen[block.number] = min(block.repeats, enough)
        lacking -= chosen[block.number] * block.freed_bytes
    return chosen


class Weight(NamedTuple):
    """An array that every stage holds which has one of the parts `readers`. Sizes are by device.

    The last of those stages also holds the optimizer's state for it.
    """

    nbytes: float
    gradient_bytes: float
    optimizer_bytes: float
    readers: tuple[int, ...]
    stack: int | None = None
    """The leaf, if this is some of its rows. A chunk holds all of its own as one array."""


class ModelProfile(NamedTuple):
    """A model in the smallest `parts` that it may be cut into, traced on that many `rows`.

    Attributes:
        given: Whether the weights are sent to the stages, rather than made there.
        within_layers: Whether the parts are single operations, and so may end inside a layer.
    """

    parts: tuple[ChunkProfile, ...]
    weights: tuple[Weight, ...] = ()
    rows: int = 1
    train: bool = False
    given: bool = False
    within_layers: bool = False
