"""Runs a graph that was traced for one call on a batch of calls.

An operation is vmapped, so that weights are read once for all the calls, unless it touches a large
leaf of state. Then it runs for each call, on that call's own buffer, which is never stacked.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxpr_as_fun, primitives

from pipeactor.core import trees
from pipeactor.ir.builder import bodies, trace
from pipeactor.ir.graph import Graph, Op
from pipeactor.ir.interpreter import bind
from pipeactor.ir.primitives import Cost, Vmap, name_of, nested, scan_counts, traits_of

LARGE_STATE_BYTES = 16 << 10
"""A smaller leaf, such as a position, is cheaper to stack than to handle call by call."""

_REDUCTIONS = ("reduce", "argmax", "argmin")
_BY_OPERANDS = frozenset({"cond", "custom_vjp_call"})


def can_batch(graph: Graph) -> bool:
    """Whether nothing in it has a side effect, or can raise for one call's values."""
    if jax.debug_nans.value or jax.debug_infs.value:
        return False
    eqns = nested(op.eqn for op in graph.ops)
    return not any(eqn.effects or traits_of(eqn).vmap is Vmap.MAY_RAISE for eqn, _ in eqns)


def can_stack(eqns: Iterable[JaxprEqn]) -> bool:
    """Whether `vmap` over microbatches changes only the rounding, if `keeps_gradient` holds too."""
    for eqn, _ in nested(eqns):
        is_safe = traits_of(eqn).vmap is Vmap.SAME_GRADIENT or name_of(eqn) in _BY_OPERANDS
        avals = (var.aval for var in (*eqn.invars, *eqn.outvars))
        if eqn.effects or not is_safe or any(map(trees.draws_otherwise_under_vmap, avals)):
            return False
    return True


def keeps_gradient(graph: Graph, axes: Sequence[int | None]) -> bool:
    """Whether, under `vmap`, a `cond` still takes one branch and a `custom_vjp` rule sees no sum.

    So the predicate must be the same for all microbatches, and the rule's operands must not.
    """

    def found(traced: Graph) -> list[JaxprEqn]:
        inside = nested(op.eqn for op in traced.ops_for(traced.outputs))
        return [eqn for eqn, _ in inside if name_of(eqn) in _BY_OPERANDS]

    def rank(eqn: JaxprEqn) -> int:
        return sum(getattr(var.aval, "ndim", 0) for var in eqn.invars)

    if not (alone := found(graph)):
        return True
    shapes = [
        jax.ShapeDtypeStruct((2,) * (axis == 0) + a.shape, a.dtype, weak_type=a.weak_type)
        for axis, a in zip(axes, (graph.avals[value] for value in graph.inputs), strict=True)
    ]
    stacked = found(trace(jax.vmap(graph, tuple(axes), axis_size=2), shapes)) if 0 in axes else []
    return [*map(name_of, stacked)] == [*map(name_of, alone)] and all(
        name_of(one) == "cond" or rank(many) > rank(one)
        for one, many in zip(alone, stacked, strict=True)
    )


class Occupancy(NamedTuple):
    """The size of a batch, and how many of its places hold calls rather than padding."""

    size: int
    count: Any


class PerCall:
    """A value that differs among the calls: one array with a leading axis, or an array for each.

    It is converted from one form to the other when that is first needed.
    """

    def __init__(self, arrays: Any, *, is_state: bool = False) -> None:
        self.is_state = is_state
        vars(self)["each" if isinstance(arrays, list) else "stacked"] = arrays

    @functools.cached_property
    def stacked(self) -> jax.Array:
        return jnp.stack(self.each)

    @functools.cached_property
    def each(self) -> list[Any]:
        stacked = self.stacked
        return [jax.lax.index_in_dim(stacked, i, keepdims=False) for i in range(len(stacked))]


def run_batch(graph: Graph, args: Sequence[Any], batch: Occupancy) -> list[list[jax.Array]]:
    """For each output, every call's array. An argument is a `PerCall`, or common to all calls."""
    results, size = zip(graph.outputs, _evaluate(graph, args, batch), strict=True), batch.size
    return [[_typed(a, graph.avals[value]) for a in _each(each, size)] for value, each in results]


def _evaluate(graph: Graph, args: Sequence[Any], batch: Occupancy) -> list[Any]:
    return graph(*args, apply=lambda op, operands: _apply(graph, op, operands, batch))


def _apply(graph: Graph, op: Op, args: list[Any], batch: Occupancy) -> list[Any]:
    eqn, name = op.eqn, op.eqn.primitive.name
    if not any(isinstance(arg, PerCall) for arg in args):
        return bind(eqn, *args)
    if name == "scan":
        return _scan(bodies(graph, eqn)[0], eqn, args, batch)
    pairs = list(zip(op.ins, args, strict=True))
    state = max((graph.nbytes([v]) for v, arg in pairs if _is_state(arg)), default=0)
    common = graph.nbytes([v for v, arg in pairs if not isinstance(arg, PerCall)])
    inside = [each for each, _ in nested([eqn])]
    is_product = traits_of(eqn).cost is Cost.PRODUCT
    reads_weights = is_product and common > state
    if (not state or reads_weights) and not any(map(_is_changed_by_vmap, inside)):
        axes = [0 if isinstance(arg, PerCall) else None for arg in args]
        stacked = [arg.stacked if isinstance(arg, PerCall) else arg for arg in args]
        if name == "dot_general" and axes == [None, 0] and jax.default_backend() == "cpu":
            return [PerCall(_product_with_weights_first(eqn, *stacked))]
        try:
            return list(map(PerCall, jax.vmap(functools.partial(bind, eqn), axes)(*stacked)))
        except NotImplementedError:
            pass  # it has no batching rule
    calls = enumerate(zip(*(_each(arg, batch.size) for arg in args), strict=True))
    if _loops(inside):
        guarded = jax.jit(functools.partial(_unless_padding, eqn))  # traced once for all calls
        rows = [guarded(i < batch.count, *own) for i, own in calls]
    else:
        rows = [bind(eqn, *own) for _, own in calls]
    columns = zip(*rows, strict=True)
    # A part or a new version of the state is state too. Attention scores over it are not.
    least = max(LARGE_STATE_BYTES, state // 2 if is_product or name.startswith(_REDUCTIONS) else 0)
    return [
        PerCall(list(column), is_state=bool(state) and graph.nbytes([value]) >= least)
        for value, column in zip(op.outs, columns, strict=True)
    ]


def _product_with_weights_first(eqn: JaxprEqn, weights: Any, stacked: jax.Array) -> jax.Array:
    """On CPUs, XLA repacks a product's second operand each time, so that should be the small one.

    It would swap the two to put the calls' axis first, but for the barrier.
    """
    axis = jnp.ndim(weights) - len(eqn.params["dimension_numbers"][0][0])
    (product,) = jax.vmap(functools.partial(bind, eqn, weights), out_axes=axis)(stacked)
    return jnp.moveaxis(jax.lax.optimization_barrier(product), axis, 0)


def _unless_padding(eqn: JaxprEqn, is_call: Any, *args: Any) -> list[Any]:
    """Apply an operation that is or holds a loop, which might never end on padding's values."""
    test = eqn.params.get("cond_jaxpr")
    avals: list[Any] = [var.aval for var in eqn.outvars]
    if test is None or _loops(each for each, _ in nested(test.eqns)):
        zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
        return jax.lax.cond(is_call, lambda: bind(eqn, *args), lambda: zeros)
    # A further condition in the loop's own test compiles and runs faster than a cond around it.
    first, carry = eqn.params["cond_nconsts"], len(args) - len(avals)

    def goes_on(is_call: Any, *operands: Any) -> Any:
        return jaxpr_as_fun(test)(*operands)[0] & is_call

    traced = jax.make_jaxpr(goes_on)(is_call, *args[:first], *args[carry:])
    params = {**eqn.params, "cond_jaxpr": traced, "cond_nconsts": first + 1}
    return bind(eqn.replace(params=params), is_call, *args)


def _loops(eqns: Iterable[JaxprEqn]) -> bool:
    return any(eqn.primitive.name == "while" for eqn in eqns)


def _scan(body: Graph, eqn: JaxprEqn, args: list[Any], batch: Occupancy) -> list[Any]:
    """One loop for all the calls, whose body is batched in the same way."""
    (first, carried), size = scan_counts(eqn), batch.size
    carry = range(first, first + carried)
    own = {i for i, arg in enumerate(args) if isinstance(arg, PerCall)}
    while True:  # a carry that starts out common, such as zeros, may come to differ
        varying = body.dependents(body.inputs[i] for i in own)
        if not (more := {i for i in carry if body.outputs[i - first] in varying} - own):
            break
        own |= more
    # The loop takes state as a list, a stacked array as a tuple of one, and the rest as it is.
    forms = [list if _is_state(a) else tuple if i in own else None for i, a in enumerate(args)]
    packed = [_packed(arg, form, size) for arg, form in zip(args, forms, strict=True)]

    def iterate(state: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _evaluate(body, list(map(_unpacked, [*packed[:first], *state, *xs])), batch)
        ys = results[carried:]
        kinds = [list if _is_state(y) else tuple if isinstance(y, PerCall) else None for y in ys]
        return (
            [_packed(results[i - first], forms[i], size) for i in carry],
            [_packed(y, form, size) for y, form in zip(ys, kinds, strict=True)],
        )

    xs = list(map(_axes_swapped, packed[carry.stop :]))
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    state, ys = jax.lax.scan(iterate, packed[first : carry.stop], xs, **options)
    return list(map(_unpacked, [*state, *map(_axes_swapped, ys)]))


def _packed(value: Any, form: type | None, size: int) -> Any:
    if form is tuple:
        return (value.stacked if isinstance(value, PerCall) else jnp.stack([value] * size),)
    return _each(value, size) if form is list else value


def _unpacked(packed: Any) -> Any:
    if isinstance(packed, tuple):
        return PerCall(packed[0])
    return PerCall(packed, is_state=True) if isinstance(packed, list) else packed


def _axes_swapped(packed: Any) -> Any:
    """Between calls first and iterations first."""
    return (jnp.swapaxes(packed[0], 0, 1),) if isinstance(packed, tuple) else packed


def _each(value: Any, size: int) -> list[Any]:
    return value.each if isinstance(value, PerCall) else [value] * size


def _is_state(value: Any) -> bool:
    return isinstance(value, PerCall) and value.is_state


def _is_changed_by_vmap(eqn: JaxprEqn) -> bool:
    """A call might run the others' branches and iterations, or draw with the first one's key."""
    avals: Iterable[Any] = (var.aval for var in (*eqn.invars, *eqn.outvars))
    other_generator = any(map(trees.draws_otherwise_under_vmap, avals))
    return other_generator or traits_of(eqn).vmap < Vmap.SAME_VALUE


def _typed(array: Any, aval: Any) -> Any:
    """Exactly the type that a lone call gives, since the next program is looked up by it."""
    if trees.is_key(aval):
        return array
    options = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
    found = jax.typeof(array)
    if (found.dtype, found.weak_type) == (aval.dtype, aval.weak_type):
        return array
    return primitives.convert_element_type_p.bind(array, **options)
