"""How a checkpoint names its leaves, and the record of each one's type in the manifest."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Record = dict[str, Any]
"""A leaf's `dtype` and `shape`, and whatever else it takes to read it."""

_IN_A_LIST = re.compile(r"(params|state)\[(\d+)\](.*)", re.DOTALL)


class LeafKey(NamedTuple):
    """A leaf such as `params['w']` or `state['mean']` of one layer. A `Model` counts as layer 0.

    The optimizer has one state for all layers, so the `layer` of its leaves is None.
    """

    layer: int | None
    name: str

    @property
    def kind(self) -> str:
        return next(k for k in ("params", "state", "optimizer") if self.name.startswith(k))

    def describe(self, layer_names: Sequence[str] | None) -> str:
        """What a message calls it."""
        if layer_names is None or self.layer is None:
            return self.name
        return f"{self.name} of {layer_names[self.layer]}"

    def stored_name(self, is_list: bool) -> str:
        """Its name in the manifest. That of a list's leaf has the index, as in `params[2]['w']`."""
        if self.layer is None or not is_list:
            return self.name
        return f"{self.kind}[{self.layer}]{self.name.removeprefix(self.kind)}"

    @classmethod
    def parse(cls, name: str, is_list: bool) -> LeafKey:
        """The inverse of `stored_name`."""
        if is_list and (match := _IN_A_LIST.fullmatch(name)):
            return cls(int(match[2]), match[1] + match[3])
        return cls(None if name.startswith("optimizer") else 0, name)


def record(array: Any) -> Record:
    """The record of anything that has a shape and a dtype."""
    dtype = array.dtype
    by_code = isinstance(dtype, np.dtype) and dtype.type.__module__ == "numpy"
    name = dtype.str if by_code and dtype.kind not in "biufc" else dtype.name
    return {"dtype": name, "shape": list(array.shape)}


def leaf_names(prefix: str, paths: Mapping[int, str]) -> dict[int, str]:
    """A unique name for each position, even where a class gives two children the same key."""
    uses = Counter(paths.values())
    return {i: f"{prefix}{path}" + f"#{i}" * (uses[path] > 1) for i, path in paths.items()}
