"""Everything that relies on JAX's private parts, so that a new JAX can break one file only."""

from __future__ import annotations

import inspect
import operator
from typing import Any

import jax
from jax._src import distributed as _distributed
from jax._src import tree_util as _tree_util
from jax._src import xla_bridge as _xla_bridge
from jax._src.lax import lax as _lax
from jax._src.lib import _jax


def is_registered(cls: type) -> bool:
    return cls in _tree_util._registry


def flatten_node(node: Any) -> tuple[Any, Any]:
    """The children and auxiliary data of an instance of a registered class."""
    return _tree_util._registry[type(node)].to_iter(node)


def unflatten_node(cls: type, aux: Any, children: Any) -> Any:
    return _tree_util._registry[cls].from_iter(aux, children)


def registration(cls: type) -> tuple[Any, tuple[Any, ...]]:
    """`(register, args)` such that `register(cls, *args)` makes `cls` a pytree as it is here."""
    flatten, unflatten = _tree_util._registry[cls]
    made_by_jax = inspect.isfunction(flatten) and flatten.__module__ == _tree_util.__name__
    captured = inspect.getclosurevars(flatten).nonlocals if made_by_jax else {}
    if "data_fields" in captured:
        fields = (captured["data_fields"], captured["meta_fields"])
        return jax.tree_util.register_dataclass, fields
    # JAX does not keep the keyed flattener where Python can ask for it.
    with_keys = captured.get("flatten_with_keys", getattr(cls, "tree_flatten_with_keys", None))
    return jax.tree_util.register_pytree_node, (flatten, unflatten, with_keys)


type_of = operator.attrgetter("aval")
"""`jax.typeof` of a JAX array, without its look at the sharding."""


def with_weak_type(array: Any, weak: bool = True) -> jax.Array:
    return _lax._convert_element_type(array, array.dtype, weak_type=weak)


def listen_for_gloo_on(host: str) -> None:
    """Before the backend starts. By itself gloo takes whatever the machine's name resolves to."""

    def make_client() -> Any:
        client: Any = _distributed.global_state.client
        return _xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=host))

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        _xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def poison(connection: Any) -> None:
    """Fail the pulls that are pending on a transfer connection."""
    connection._poison_connection()
