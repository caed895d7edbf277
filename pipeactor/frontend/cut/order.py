"""Reorders a model's operations, where the order of the user's code would make a poor cut."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pipeactor.ir.graph import Op

_WORTH_MOVING = 0.1
"""A share of the work. Below it lies, say, a decoder's lookup in the encoder's embedding."""


def by_weights(
    trunk: Sequence[Op], reads: Sequence[Collection[int]], flops: Sequence[float]
) -> list[Op]:
    """Run a second use of some layers beside the first, or every stage would need all of them.

    `reads` has the weights that each node reads, and `flops` its work.
    """
    first_read: dict[int, int] = {}
    made: dict[int, int] = {}
    moved: set[int] = set()
    places, furthest, overtaking = [], 0, 0.0
    for own, (node, weights) in enumerate(zip(trunk, reads, strict=True)):
        after = [first_read.setdefault(weight, own) for weight in weights]
        after += [made[value] for value in node.ins if value in made]
        may_move = not node.eqn.effects and (weights or not moved.isdisjoint(node.ins))
        place = max(after) if may_move else own
        made.update(dict.fromkeys(node.outs, place))
        if place < furthest:
            moved.update(node.outs)
            overtaking += flops[own]
        furthest = max(furthest, place)
        places.append(place)
    if overtaking <= _WORTH_MOVING * sum(flops):
        return list(trunk)
    return _sorted(trunk, places)


def with_early_writes(trunk: Sequence[Op], results: Collection[int]) -> list[Op]:
    """Put what only the new state needs right after its operands, where the old state is."""
    wanted = set(results)
    for node in reversed(trunk):
        if node.eqn.effects or not wanted.isdisjoint(node.outs):
            wanted.update(node.ins, node.outs)
    made: dict[int, int] = {}
    places = []
    for place, node in enumerate(trunk):
        if not node.eqn.effects and wanted.isdisjoint(node.outs):
            place = max((made[value] for value in node.ins if value in made), default=place)
        made.update(dict.fromkeys(node.outs, place))
        places.append(place)
    return _sorted(trunk, places)


def _sorted(trunk: Sequence[Op], places: Sequence[int]) -> list[Op]:
    return [trunk[i] for i in sorted(range(len(trunk)), key=places.__getitem__)]
