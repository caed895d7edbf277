"""Finds out how a class was registered as a pytree, so that a stage can do the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import tree_util

from pipeactor.core import compat

_MOST_FIELDS = 1000


class Registration(NamedTuple):
    """`register(cls, *args)` makes the class a pytree."""

    register: Callable[..., Any]
    args: tuple[Any, ...] = ()


def is_registered(cls: type) -> bool:
    """Whether the class is a pytree node by registration, which a named tuple need not be."""
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        # JAX gives a named tuple that nobody has registered its class as auxiliary data.
        blank = tuple.__new__(cls, cls._fields)
        try:
            return tree_util.flatten_one_level(blank)[1] is not cls
        except Exception:  # a flatten function of its own, which wants real values
            return True
    return tree_util.is_tree_node(cls)


def of(cls: type) -> Registration:
    """The registration of a registered class."""
    if functions := compat.pytree_functions(cls):
        return Registration(tree_util.register_pytree_node, functions)
    if hasattr(cls, "tree_flatten_with_keys"):
        return Registration(tree_util.register_pytree_with_keys_class)
    if hasattr(cls, "tree_flatten"):
        return Registration(tree_util.register_pytree_node_class)
    return _of_dataclass(cls) or Registration(_refuse)


def _of_dataclass(cls: Any) -> Registration | None:
    """Find the fields of `register_dataclass` by flattening an instance that holds their names."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    instance = object.__new__(cls)
    names = [field.name for field in fields if field.init]
    for _ in range(_MOST_FIELDS):
        for name in names:
            object.__setattr__(instance, name, name)
        try:
            keyed, static = tree_util.flatten_one_level_with_keys(instance)
        except AttributeError as error:  # a class that is no dataclass does not list its fields
            if error.name is None or error.name in names:
                return None
            names.append(error.name)
        except Exception:  # a flatten function of its own, which wants real values
            return None
        else:
            data = [name if key == tree_util.GetAttrKey(str(name)) else None for key, name in keyed]
            if type(static) is not tuple or not all(name in names for name in (*data, *static)):
                return None
            dropped = [name for name in names if name not in (*data, *static)]
            return Registration(tree_util.register_dataclass, (data, static, dropped))
    return None


def _refuse(cls: type) -> None:
    raise compat.UnsupportedJaxError(
        f"sending the pytree class {cls.__name__}, unless it is registered in a module that the "
        "stages import,",
        "the functions in jax.tree_util.default_registry",
    )
