"""Checks that every process that runs a layer's `init` gets the same parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pipeactor.compute.fingerprints import Fingerprint
from pipeactor.core.layer import Layer, describe


class InitComparison:
    """The first fingerprint of each layer, to which all later ones must be close.

    Attributes:
        rounded: The layers whose copies differ in their last bits, as when GPUs have tuned
            themselves to different kernels. Those copies have to take the first one's values.
    """

    def __init__(self) -> None:
        self._first: dict[int, Fingerprint] = {}
        self.rounded: set[int] = set()

    def add(self, fingerprints: Mapping[int, Any], layers: Sequence[Layer]) -> None:
        for index, fields in fingerprints.items():
            first = self._first.setdefault(index, new := Fingerprint(*fields))
            if new.bits == first.bits:
                continue
            if layers[index].init is None:
                raise ValueError(
                    f"the parameters of {describe(index, layers[index])} were changed in place "
                    "after the start; give it copies, and change its weights with set_params"
                )
            if not first.is_close_to(new):
                raise ValueError(
                    f"the init of {describe(index, layers[index])} gave different parameters in "
                    "different processes; it must depend on its key alone"
                )
            self.rounded.add(index)
