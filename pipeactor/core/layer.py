"""`Layer` and `Shared`, from which users build a list of layers."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import jax

from pipeactor.core import checks, trees


@dataclass(frozen=True, eq=False)
class Shared:
    """A leaf of `params` that is tied to every other leaf of that name, on any stage.

    >>> embed = Layer(lambda p, ids: p[ids], Shared("table", table))
    >>> head = Layer(lambda p, h: h @ p.T, Shared("table", table))
    """

    name: str
    array: Any = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a Shared leaf's name must be a str, not {type(self.name).__name__}")
        if not (hasattr(self.array, "shape") and hasattr(self.array, "dtype")):
            raise TypeError(
                f"Shared({self.name!r}) needs an array, not {type(self.array).__name__}"
            )


class LayerTraits(NamedTuple):
    """What a stage is told about a layer besides its arguments.

    Attributes:
        name: What messages call it.
        key_index: The place in the model that its random keys are derived from.
        paths: What its leaves are called, if not by their paths in its own params.
        constants: The positions of the leaves that are no weights, such as a closed-over mask.
        rules_checked: Whether its custom derivatives are known not to depend on when they run.
    """

    name: str
    key_index: int
    paths: tuple[str, ...] | None = None
    constants: frozenset[int] = frozenset()
    rules_checked: bool = False


@dataclass(frozen=True, eq=False)
class Layer:
    """One step of a model: `fn(params, x) -> y`, on any pytrees.

    >>> Layer(lambda w, x: x @ w, init=lambda key: jax.random.normal(key, (8, 8)))

    Args:
        fn: It also receives `key` and `train` if it declares them as keyword-only.
        params: The parameters, any pytree.
        init: `init(key) -> params`, run only by the processes that own the layer.
        state: A pytree, or a function that makes one. The layer is then called as
            `fn(params, x, state=state) -> (y, new_state)`.
        name: Shown in errors.
        jit: False runs `fn` as plain Python, which is not differentiated.
        trainable: A bool, a prefix tree of bools over `params`, or a function giving one.
        remat: Recompute the forward pass in the backward pass, to save memory.
        specs: A prefix tree of `PartitionSpec` over `params` on the axes of a stage's mesh, or a
            function giving one. By default, arrays that are sharded keep their specs.
    """

    fn: Callable[..., Any]
    params: Any = field(default=None, repr=False)
    _: KW_ONLY
    init: Callable[[Any], Any] | None = None
    state: Any = field(default=None, repr=False)
    name: str | None = None
    jit: bool = True
    trainable: Any = True
    remat: bool = False
    specs: Any = None

    def __post_init__(self) -> None:
        checks.function("fn", self.fn)
        checks.flag("jit", self.jit)
        checks.flag("remat", self.remat)
        if self.init is not None:
            checks.function("init", self.init)
            if self.params is not None:
                raise ValueError("give a layer either params or init, not both")
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name must be a str, not {type(self.name).__name__}")
        for name in ("params", "state", "trainable", "specs"):
            check_tree(name, getattr(self, name))
        if self.specs is not None and not self.jit:
            raise ValueError("specs needs a jitted layer, but this one has jit=False")

    def _traits(self, index: int) -> LayerTraits:
        name = self.name or getattr(self.fn, "__name__", "<lambda>")
        return LayerTraits(f"layer {index}" + f" ({name})" * (name != "<lambda>"), index)

    def _sharing(self, tied: Mapping[str, Any]) -> Layer:
        """The layer to make the parameters of, where the stage has these tied arrays already."""
        return self


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelLayer(Layer):
    """A whole `Model`, or a chunk of one. Its name and its keys are the same under any cut."""

    paths: tuple[str, ...] | None = None
    constants: frozenset[int] = frozenset()

    def _traits(self, index: int) -> LayerTraits:
        return LayerTraits("the model", 0, self.paths, self.constants, rules_checked=True)

    def _sharing(self, tied: Mapping[str, Any]) -> Layer:
        """A chunk's `init` need not make them again."""
        if self.init is None or not tied:
            return self
        init: Callable[..., Any] = self.init
        return replace(self, init=functools.partial(init, held=tied))


def check_tree(name: str, tree: Any) -> None:
    """Refuse a tree beyond the limits, or with a mutable array, which no step could roll back."""
    trees.check_limits(name, tree)
    with contextlib.suppress(ValueError):  # JAX cannot sort a dict's mixed keys
        for path, leaf in jax.tree.leaves_with_path(tree):
            if isinstance(leaf, jax.Ref):
                raise TypeError(
                    f"{name}{jax.tree_util.keystr(path)} is a jax.new_ref, which a layer cannot "
                    "keep; give its array as state, and return the new one: (y, new_state)"
                )


def declares(layer: Layer, keyword: str) -> bool:
    """Whether the layer's function has that keyword-only parameter, and leaves it to us."""
    if isinstance(layer.fn, functools.partial) and keyword in layer.fn.keywords:
        return False
    parameter = _parameters(layer).get(keyword)
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def misplaced_keywords(layer: Layer) -> list[str]:
    """`key` and `train`, where they follow `params` and `x` without a `*` and so are not given."""
    return [
        parameter.name
        for parameter in list(_parameters(layer).values())[2:]
        if parameter.name in ("key", "train") and parameter.kind is not parameter.KEYWORD_ONLY
    ]


def _parameters(layer: Layer) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(layer.fn).parameters
    except (TypeError, ValueError):  # some built-ins have no signature
        return {}


def describe(index: int, layer: Layer) -> str:
    return layer._traits(index).name
