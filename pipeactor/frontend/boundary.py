"""`boundary`, with which a user marks where a model may be cut."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from pipeactor.core import trees
from pipeactor.ir.primitives import name_of, nested, params_of

T = TypeVar("T")

_NAME = "pipeactor.boundary"


def boundary(x: T) -> T:
    """Return `x`, any pytree. A `Model` that has boundaries is cut only at them.

    >>> for block in params["blocks"]:
    ...     h = boundary(apply_block(block, h))
    """

    def is_traced(leaf: Any) -> bool:
        return isinstance(leaf, jax.core.Tracer)

    trees.check_limits("x", x)
    if not any(map(is_traced, jax.tree.leaves(x))):
        return x
    # JAX's own named identity already has a rule for every transformation.
    return jax.tree.map(lambda a: checkpoint_name(a, _NAME) if is_traced(a) else a, x)


def is_boundary(eqn: JaxprEqn) -> bool:
    return name_of(eqn) == "name" and params_of(eqn)["name"] == _NAME


def has_boundary(eqn: JaxprEqn) -> bool:
    """Whether the operation is a boundary, or has one at any depth of its body."""
    return any(is_boundary(each) for each, _ in nested([eqn]))
