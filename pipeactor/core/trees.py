"""Flattens pytrees into a list of leaves and a structure that can be sent as bytes.

Unlike JAX's own flattening, this keeps a dict's order and allows mixed keys, so a cut between two
layers cannot be seen. The skeleton is a cache key and a wire format at once.
"""

from __future__ import annotations

import copy
import functools
import math
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
from jax import tree_util
from jax.extend.core import primitives

from pipeactor.core import pickling

MAX_DEPTH = 128
MAX_LEAVES = 250_000
NUMBERS = (bool, int, float, complex)
ARRAYS = (np.ndarray, np.generic, jax.Array)

_JAX_LEAF = tree_util.tree_structure(0)
_LEAF, _NONE, _TUPLE, _LIST, _DICT, _NAMED_TUPLE, _REGISTERED, _MAPPING = range(8)
_ONE_LEAF = msgpack.packb(_LEAF)
_LONGEST_CACHED_SKELETON = 1 << 18
_TOO_DEEP = f"the tree is nested more than {MAX_DEPTH} levels deep, or contains itself"
_TOO_MANY = (
    f"the tree has too many leaves; the limit is {MAX_LEAVES}. Each number in a list is a leaf, "
    "so pass an array instead"
)


class Flat(NamedTuple):
    """A flattened pytree. `skeleton` is its structure."""

    skeleton: bytes
    leaves: list[Any]


def flatten(tree: Any) -> Flat:
    if type(tree) is np.ndarray or type(tree) is float:
        return Flat(_ONE_LEAF, [tree])
    leaves: list[Any] = []
    return Flat(msgpack.packb(_outline(tree, leaves, 0), unicode_errors="surrogatepass"), leaves)


def check_limits(name: str, tree: Any, leaf_types: tuple[type, ...] = ()) -> None:
    """Raise what `flatten` would. JAX's own flattening leaves Python broken if it goes too deep."""

    def count(node: Any, depth: int) -> int:
        if isinstance(node, leaf_types) or not tree_util.is_tree_node(type(node)):
            return 1
        if depth >= MAX_DEPTH and node is not None:
            raise ValueError(f"{name}: {_TOO_DEEP}")
        total = 0
        is_dict = type(node) in (dict, defaultdict)  # JAX cannot sort mixed keys
        for child in node.values() if is_dict else tree_util.flatten_one_level(node)[0]:
            if (total := total + count(child, depth + 1)) > MAX_LEAVES:
                raise ValueError(f"{name}: {_TOO_MANY}")
        return total

    count(tree, 0)


def unflatten(flat: Flat) -> Any:
    if flat.skeleton == _ONE_LEAF:
        return flat.leaves[0]
    return _build(_parse(flat.skeleton), iter(flat.leaves))


def unflatten_node(cls: type, aux: Any, children: Sequence[Any]) -> Any:
    """An instance of a registered class: the inverse of `jax.tree_util.flatten_one_level`."""
    return tree_util.PyTreeDef.from_node_data_and_children(
        tree_util.default_registry, (cls, aux), [_JAX_LEAF] * len(children)
    ).unflatten(children)


def join(flats: Sequence[Flat]) -> Flat:
    """Several trees as one tuple. A single tree stays as it is."""
    return flats[0] if len(flats) == 1 else flatten(tuple(map(unflatten, flats)))


def separate(flat: Flat, count: int) -> list[Flat]:
    """The `count` trees that `join` has made one."""
    return [flat] if count == 1 else [flatten(tree) for tree in unflatten(flat)] if count else []


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    skeleton, leaves = flatten(tree)
    return unflatten(Flat(skeleton, [fn(leaf) for leaf in leaves]))


def paths(flat: Flat) -> list[str]:
    """Each leaf's place, such as `['mask'][0]`."""
    return [path for path, kind in _walk(_parse(flat.skeleton), "") if kind == "leaf"]


def layout(flat: Flat) -> list[tuple[str, str]]:
    """Each node's place and kind. Unlike skeletons, layouts compare equal across processes."""
    return list(_walk(_parse(flat.skeleton), ""))


def is_numeric(leaf: Any) -> bool:
    """Whether the leaf is an array that JAX can hold."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "biufc" or leaf.dtype.type.__module__ == "ml_dtypes"
    return isinstance(leaf, jax.Array)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def draws_otherwise_under_vmap(leaf: Any) -> bool:
    """Whether it is a key of another generator than Threefry. Those give other bits under vmap."""
    return is_key(leaf) and leaf.dtype.name != "key<fry>"


def narrowed(array: np.ndarray | np.generic) -> np.ndarray:
    """A NumPy array in the dtype that JAX gives it. An integer that does not fit raises."""
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    dtype = jax.dtypes.canonicalize_dtype(native)
    if dtype.kind in "iu" and dtype.itemsize < native.itemsize and array.size:
        limits = np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise OverflowError(
                    f"the {native.name} value {extreme} does not fit {dtype.name}; "
                    "set jax_enable_x64 to keep 64 bits"
                )
    return np.asarray(array, dtype)


def with_weak_type(array: jax.Array) -> jax.Array:
    """The same values, promoted in arithmetic as a Python number is."""
    convert = primitives.convert_element_type_p
    return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def nbytes(array: Any) -> int:
    """Of an array or its type. JAX's own `nbytes` takes several times as long."""
    return math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "dtype") else 0


def raw_bytes(array: Any) -> np.ndarray:
    """The array's bytes in row-major order: a view if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def describe_leaf(leaf: Any) -> str:
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        return f"{leaf.dtype.name}{list(leaf.shape)}"
    return type(leaf).__name__


def describe(flat: Flat, most: int = 8) -> str:
    pairs = zip(paths(flat), flat.leaves[:most], strict=False)
    text = ", ".join(f"{path} {describe_leaf(leaf)}".strip() for path, leaf in pairs)
    return (text or "no leaves") + (", ..." if len(flat.leaves) > most else "")


def _outline(node: Any, leaves: list[Any], depth: int) -> Any:
    if node is None:
        return _NONE
    cls: Any = type(node)
    if cls is np.ndarray:
        leaves.append(node)
        return _LEAF
    head: list[Any]
    if cls is tuple or cls is list:
        head, children = [_TUPLE if cls is tuple else _LIST, None], node
    elif cls is dict:
        keys = list(node)
        plain = all(type(key) is str for key in keys)
        head, children = [_DICT, keys if plain else _dump(keys, "a dict's keys")], node.values()
    elif tree_util.is_tree_node(cls):
        children, aux = tree_util.flatten_one_level(node)
        if aux is cls and isinstance(node, tuple):
            head = [_NAMED_TUPLE, _dump_class(cls)]
        else:
            static = _dump(aux, f"the static part of {cls.__name__}")
            head = [_REGISTERED, [_dump_class(cls), static]]
    elif isinstance(node, (UserDict, dict)) and (keys := _keys_of_arrays(node, depth)):
        # Such as a tokenizer gives. Its other entries are static, as all of it is without arrays.
        shell, children = copy.copy(node), [node[key] for key in keys]
        shell.update(dict.fromkeys(keys))
        head = [_MAPPING, _dump((shell, keys), f"the {cls.__name__}")]
    else:
        leaves.append(node)
        return _LEAF
    if depth >= MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    for child in children:
        head.append(_outline(child, leaves, depth + 1))
        if len(leaves) > MAX_LEAVES:
            raise ValueError(_TOO_MANY)
    return head


def _keys_of_arrays(mapping: Any, depth: int) -> list[Any]:
    def has_arrays(value: Any) -> bool:
        leaves: list[Any] = []
        _outline(value, leaves, depth + 1)
        return any(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves)

    if depth >= MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    return [key for key, value in mapping.items() if has_arrays(value)]


def _dump(value: Any, what: str) -> bytes:
    try:
        return pickling.dumps(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled: {error}") from error


@functools.lru_cache(maxsize=1024)
def _dump_class(cls: Any) -> bytes:
    return _dump(cls, f"the class {cls.__name__}")


_load_class = functools.lru_cache(maxsize=1024)(pickling.loads)


def _parse(skeleton: bytes) -> Any:
    cached = len(skeleton) <= _LONGEST_CACHED_SKELETON
    return _parse_cached(skeleton) if cached else _parse_cached.__wrapped__(skeleton)


@functools.lru_cache(maxsize=256)
def _parse_cached(skeleton: bytes) -> Any:
    return _revive(msgpack.unpackb(skeleton, unicode_errors="surrogatepass"), 0)


def _revive(node: Any, depth: int) -> Any:
    if type(node) is int:
        return node
    if depth >= MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    kind, detail, *children = node
    if kind in (_DICT, _MAPPING) and type(detail) is bytes:
        detail = pickling.loads(detail)
    elif kind == _NAMED_TUPLE:
        detail = _load_class(detail)
    elif kind == _REGISTERED:
        detail = _load_class(detail[0]), pickling.loads(detail[1])
    return kind, detail, [_revive(child, depth + 1) for child in children]


def _build(node: Any, leaves: Iterator[Any]) -> Any:
    if type(node) is int:
        return next(leaves) if node == _LEAF else None
    kind, detail, outlines = node
    children = [_build(child, leaves) for child in outlines]
    if kind == _DICT:
        return dict(zip(detail, children, strict=True))
    if kind == _NAMED_TUPLE:
        return detail._make(children)
    if kind == _MAPPING:
        mapping = copy.copy(detail[0])
        mapping.update(zip(detail[1], children, strict=True))
        return mapping
    if kind == _REGISTERED:
        return unflatten_node(detail[0], detail[1], children)
    return tuple(children) if kind == _TUPLE else children


def _walk(node: Any, path: str) -> Iterator[tuple[str, str]]:
    if type(node) is int:
        yield path, "leaf" if node == _LEAF else "None"
        return
    kind, detail, children = node
    steps = [f"[{key!r}]" for key in (detail if kind == _DICT else range(len(children)))]
    if kind == _NAMED_TUPLE:
        name, steps = detail.__name__, [f".{field}" for field in detail._fields]
    elif kind == _REGISTERED:
        name = detail[0].__name__
    elif kind == _MAPPING:
        name, steps = type(detail[0]).__name__, [f"[{key!r}]" for key in detail[1]]
    else:
        name = {_TUPLE: "tuple", _LIST: "list", _DICT: "dict"}[kind]
    yield path, name
    for step, child in zip(steps, children, strict=True):
        yield from _walk(child, path + step)


def kind_of(array: Any) -> str:
    """Which sort of array it is, beyond shape and dtype."""
    if isinstance(array, jax.Array):
        return "weak" if getattr(array, "weak_type", False) else "jax"
    return "scalar" if isinstance(array, np.generic) else "numpy"


def as_kind(array: Any, kind: str) -> Any:
    """A NumPy array as the sort that `kind_of` has named."""
    if kind == "weak":
        return with_weak_type(jnp.asarray(array))
    return jnp.asarray(array) if kind == "jax" else array[()] if kind == "scalar" else array
