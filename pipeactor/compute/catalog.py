"""What all ranks know about the whole model's parameters, without holding them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from pipeactor.compute.loaded_layer import LeafInfo


class Entry(NamedTuple):
    """One layer. `outline` is its tree with the `LeafInfo` of trainable leaves, else None.

    `split_axes` has, by position, the axis of each leaf that the stage's mesh splits.
    """

    infos: Sequence[LeafInfo]
    outline: Any
    jit: bool
    split_axes: Mapping[int, int | None] = {}


class Catalog:
    """The shapes, ties and stages of all the model's parameters.

    Raises ValueError if tied leaves disagree. `ties` lists each one's places in model order.
    """

    def __init__(self, entries: Sequence[Entry], layer_stages: Sequence[int]) -> None:
        self.entries, self.layer_stages = entries, layer_stages
        self.ties: dict[str, list[LeafInfo]] = {}
        for entry in entries:
            for info in entry.infos:
                if info.tie is not None:
                    self.ties.setdefault(info.tie, []).append(info)
        for name, (first, *others) in self.ties.items():
            for other in others:
                if _kind(other) != _kind(first):
                    raise ValueError(
                        f"the leaves tied as {name!r} must agree in shape, dtype and trainability: "
                        f"{first} is {_kind(first)}, but {other} is {_kind(other)}"
                    )

    def is_original(self, info: LeafInfo) -> bool:
        """False for all but the earliest place of a tied leaf."""
        return info.tie is None or self.ties[info.tie][0] == info

    def holders(self, tie: str) -> list[int]:
        """The stages that hold a tied leaf. The first owns it."""
        return list(dict.fromkeys(self.layer_stages[info.layer] for info in self.ties[tie]))

    def trained(self) -> tuple[list[LeafInfo], list[Any]]:
        """The leaves that the optimizer updates, and the model of shapes that it sees."""

        def shape(info: LeafInfo) -> jax.ShapeDtypeStruct | None:
            return jax.ShapeDtypeStruct(info.shape, info.dtype) if self.is_original(info) else None

        outlines = [entry.outline for entry in self.entries]
        infos = [info for info in jax.tree.leaves(outlines) if self.is_original(info)]
        return infos, jax.tree.map(shape, outlines)

    def check_differentiable(self) -> None:
        first = None
        for index, entry in enumerate(self.entries):
            if first is not None and not entry.jit:
                raise ValueError(
                    f"layer {index} has jit=False, so it is not differentiated, but it comes after "
                    f"the trainable layer {first}; move it before that, or into your own code"
                )
            if first is None and any(info.trainable for info in entry.infos):
                first = index


def _kind(info: LeafInfo) -> str:
    return f"{'trainable' if info.trainable else 'frozen'} {info.dtype}{list(info.shape)}"
