"""An optimizer's state tree as a flat list of plain arrays of fixed types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor.ir.regions import AxisRange, Slicing

PYTHON_SCALARS = (bool, int, float, complex)


class StateSlice(NamedTuple):
    """The state leaf at `path`, or one `span` of its `slicing`."""

    path: str
    slicing: Slicing | None = None
    span: AxisRange | None = None


@dataclass(frozen=True)
class Slot:
    """The type of a state leaf that is kept as an array. A random key is kept as its raw data."""

    shape: tuple[int, ...]
    dtype: np.dtype
    weak_type: bool = False
    key_impl: Any = None

    @classmethod
    def of(cls, leaf: Any) -> Slot:
        aval = jax.typeof(leaf)
        if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
            data = jax.eval_shape(jax.random.key_data, leaf)
            return cls(data.shape, data.dtype, key_impl=jax.random.key_impl(leaf))
        return cls(aval.shape, aval.dtype, aval.weak_type)

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)

    def store(self, leaf: Any) -> jax.Array:
        if self.key_impl is not None:
            return jax.random.key_data(leaf)
        if jnp.iscomplexobj(leaf) and not jnp.issubdtype(self.dtype, jnp.complexfloating):
            leaf = leaf.real
        return jnp.asarray(leaf).astype(self.dtype)

    def load(self, array: jax.Array) -> jax.Array:
        if self.key_impl is None:
            return array
        return jax.random.wrap_key_data(array, impl=self.key_impl)


@dataclass(frozen=True)
class StateLayout:
    """The structure of a state: for each leaf a `Slot`, or a Python value that never changes."""

    treedef: Any
    names: list[str]
    leaves: list[Any]

    @classmethod
    def of(cls, state: Any) -> StateLayout:
        pairs, treedef = jax.tree.flatten_with_path(state)
        names = [jax.tree_util.keystr(path) for path, _ in pairs]
        return cls(treedef, names, [Slot.of(x) if _is_array(x) else x for _, x in pairs])

    @property
    def slots(self) -> dict[str, Slot]:
        pairs = zip(self.names, self.leaves, strict=True)
        return {name: leaf for name, leaf in pairs if isinstance(leaf, Slot)}

    def store(self, state: Any) -> list[jax.Array]:
        pairs = zip(self.leaves, jax.tree.leaves(state), strict=True)
        return [slot.store(leaf) for slot, leaf in pairs if isinstance(slot, Slot)]

    def load(self, arrays: Sequence[jax.Array]) -> Any:
        rest = iter(arrays)
        leaves = [x.load(next(rest)) if isinstance(x, Slot) else x for x in self.leaves]
        return self.treedef.unflatten(leaves)

    def after(self, state: Any) -> StateLayout:
        """The layout that holds `state`, which an update made from a state of this layout."""
        leaves, treedef = jax.tree.flatten(state)
        if treedef != self.treedef:
            raise ValueError("an update changes the tree structure of its state")
        changed = map(_leaf_after, self.names, self.leaves, leaves)
        return StateLayout(treedef, self.names, list(changed))

    def keeps_integers_of(self, earlier: StateLayout) -> bool:
        return all(map(_is_inexact_only_if, self.leaves, earlier.leaves))

    def require_room_for(self, other: StateLayout) -> None:
        """Raises ValueError unless a state of that layout can be stored in this one unharmed."""
        for name, ours, theirs in zip(self.names, self.leaves, other.leaves, strict=True):
            if not isinstance(theirs, Slot):
                continue
            if not isinstance(ours, Slot):
                raise ValueError(f"it changes state{name}, so init must make that an array")
            if jnp.result_type(ours.dtype, theirs.abstract()) != ours.dtype:
                raise ValueError(
                    f"it changes the type of state{name} from {ours.dtype} to {theirs.dtype}, "
                    "so init must give it that type"
                )


def _is_inexact_only_if(new: Any, old: Any) -> bool:
    if not isinstance(new, Slot) or not jnp.issubdtype(new.dtype, jnp.inexact):
        return True
    return jnp.issubdtype(old.dtype if isinstance(old, Slot) else type(old), jnp.inexact)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _leaf_after(name: str, old: Any, new: Any) -> Any:
    if not isinstance(old, Slot):
        if new is old or (type(new) is type(old) and new == old):
            return old
        if not isinstance(old, PYTHON_SCALARS):
            raise ValueError(f"an update changes state{name}, which is not an array or a number")
        old = Slot.of(old)
    slot = Slot.of(new)
    if slot.shape != old.shape:
        raise ValueError(f"an update changes the shape of state{name}: {old.shape} to {slot.shape}")
    if jnp.issubdtype(old.dtype, jnp.inexact) and not jnp.issubdtype(slot.dtype, jnp.inexact):
        raise ValueError(f"an update changes the type of state{name}: {old.dtype} to {slot.dtype}")
    return slot
