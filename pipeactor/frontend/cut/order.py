"""Moving nodes of the trunk forward, where the order of the user's code would make a poor cut."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pipeactor.frontend.cut.split_trace import Node

_WORTH_MOVING = 0.1
"""A share of the work. Below it lies, say, a decoder's lookup in the encoder's embedding."""


def by_weights(trunk: Sequence[Node], reads: Sequence[Collection[int]]) -> list[Node]:
    """Run a second use of some layers beside the first, or every stage would need all of them.

    `reads` has the weights that each node reads.
    """
    first_read: dict[int, int] = {}
    made: dict[int, int] = {}
    moved: set[int] = set()
    places, furthest, overtaking = [], 0, 0.0
    for own, (node, weights) in enumerate(zip(trunk, reads, strict=True)):
        after = [first_read.setdefault(weight, own) for weight in weights]
        after += [made[value] for value in node.ins if value in made]
        may_move = not node.has_effects and (weights or not moved.isdisjoint(node.ins))
        place = max(after) if may_move else own
        made.update(dict.fromkeys(node.outs, place))
        if place < furthest:
            moved.update(node.outs)
            overtaking += node.flops
        furthest = max(furthest, place)
        places.append(place)
    if overtaking <= _WORTH_MOVING * sum(node.flops for node in trunk):
        return list(trunk)
    return _sorted(trunk, places)


def with_early_writes(trunk: Sequence[Node], results: Collection[int]) -> list[Node]:
    """Put what only the new state needs right after its operands, where the old state is."""
    wanted = set(results)
    for node in reversed(trunk):
        if node.has_effects or not wanted.isdisjoint(node.outs):
            wanted.update(node.ins, node.outs)
    made: dict[int, int] = {}
    places = []
    for place, node in enumerate(trunk):
        if not node.has_effects and wanted.isdisjoint(node.outs):
            place = max((made[value] for value in node.ins if value in made), default=place)
        made.update(dict.fromkeys(node.outs, place))
        places.append(place)
    return _sorted(trunk, places)


def _sorted(trunk: Sequence[Node], places: Sequence[int]) -> list[Node]:
    return [trunk[i] for i in sorted(range(len(trunk)), key=places.__getitem__)]
