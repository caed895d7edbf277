"""The table of JAX's primitives: what each costs, which axes it keeps apart, and if it batches.

A primitive of a later JAX, or of another library, is not in the table. It gets the default
`Traits`, with which every pass leaves it whole. To add one, name it in the row that describes it.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, jaxprs_in_params

from pipeactor.core import compat


class Category(enum.IntEnum):
    """What a primitive does. The earlier it is in this list, the more is known about it."""

    IDENTITY = enum.auto()
    """It gives its operands back, perhaps in another dtype or layout."""
    SELECTION = enum.auto()
    """It picks entries of an operand."""
    ARRANGEMENT = enum.auto()
    """It moves or repeats entries."""
    ARITHMETIC = enum.auto()
    """It computes, and it ends without failing whatever the values are."""
    ITERATIVE = enum.auto()
    """It computes, for a time that may depend on the values."""
    OPAQUE = enum.auto()
    """It runs a body, a kernel, or code of the user's."""


class Cost(enum.Enum):
    """The formula by which `cost.flops` counts a primitive."""

    FREE = enum.auto()
    PER_ENTRY = enum.auto()
    """One for each entry of its largest array or, if it has bodies, what they cost."""
    PER_RESULT = enum.auto()
    PER_UPDATE = enum.auto()
    PRODUCT = enum.auto()
    CUBIC = enum.auto()
    SORT = enum.auto()
    FFT = enum.auto()
    HASH = enum.auto()


class Axes(enum.Enum):
    """The rule by which `dimensions` finds the axes along which a primitive can be divided."""

    UNKNOWN = enum.auto()
    ELEMENTWISE = enum.auto()
    CONSTRAINT = enum.auto()
    """Elementwise, with a parameter that says how the whole array is laid out."""
    LEADING = enum.auto()
    """The leading axes over which `vmap` gives the same operation. It takes a trace to tell."""
    NAMED = enum.auto()
    """All but those that a parameter names, which it works along, drops or adds."""
    UNCHANGED = enum.auto()
    """Those of the first operand that keep their length."""
    ALL_REDUCE = enum.auto()
    APPROXIMATE_TOP = enum.auto()
    BROADCAST = enum.auto()
    COLLECTIVE = enum.auto()
    CONVOLUTION = enum.auto()
    DOT = enum.auto()
    FFT = enum.auto()
    GATHER = enum.auto()
    IOTA = enum.auto()
    KEYS = enum.auto()
    MATRICES = enum.auto()
    RANDOM_BITS = enum.auto()
    REDUCE = enum.auto()
    RESHAPE = enum.auto()
    SCATTER = enum.auto()
    TRANSPOSE = enum.auto()
    UPDATE_SLICE = enum.auto()
    WINDOW = enum.auto()


class Vmap(enum.IntEnum):
    """What is known to hold when several calls or microbatches run in one program."""

    MAY_RAISE = enum.auto()
    """Like a callback, it may fail for one call's values, and would take the others with it."""
    NEVER_RAISES = enum.auto()
    """It can run once for each call. Under `vmap`, a `cond` would run every branch."""
    SAME_VALUE = enum.auto()
    """`vmap` keeps its value. A `custom_vjp` rule may be nonlinear, and would see a sum."""
    SAME_GRADIENT = enum.auto()


class Traits(NamedTuple):
    """One row of the table. `linear_in` has the operands in which, taken together, it is linear."""

    category: Category = Category.OPAQUE
    cost: Cost = Cost.PER_ENTRY
    axes: Axes = Axes.UNKNOWN
    vmap: Vmap = Vmap.MAY_RAISE
    linear_in: slice = slice(0)


JIT = frozenset({"jit", "closed_call", "eval_jaxpr"})
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = JIT | CUSTOM_DERIVATIVES
"""Primitives that only call a body. Once differentiation is over, all of them can be inlined."""
REMAT = frozenset({"remat2", "checkpoint"})

_ALL = slice(None)
_TABLE: dict[str, Traits] = {}


def _add(names: str, traits: Traits, **changes: Any) -> None:
    for name in names.split():
        assert name not in _TABLE, name
        _TABLE[name] = traits._replace(**changes)


_IDENTITY = Traits(Category.IDENTITY, Cost.FREE, Axes.ELEMENTWISE, Vmap.SAME_GRADIENT, _ALL)
_add("convert_element_type copy name stage stop_gradient", _IDENTITY)
_add("layout_constraint reshard sharding_constraint", _IDENTITY, axes=Axes.CONSTRAINT)
_add("device_put optimization_barrier", _IDENTITY, axes=Axes.LEADING, linear_in=slice(0))

_SELECTION = _IDENTITY._replace(category=Category.SELECTION)
_add("split unstack", _SELECTION, axes=Axes.NAMED)
_add("slice dynamic_slice", _SELECTION, axes=Axes.UNCHANGED, linear_in=slice(1))
_add("gather", _SELECTION, cost=Cost.PER_RESULT, axes=Axes.GATHER, linear_in=slice(0))

_MOVE = _IDENTITY._replace(category=Category.ARRANGEMENT)
_add("concatenate rev squeeze stack", _MOVE, axes=Axes.NAMED)
_add("pad tile", _MOVE, axes=Axes.UNCHANGED)
_add("broadcast_in_dim", _MOVE, axes=Axes.BROADCAST)
_add("broadcast_to", _MOVE, axes=Axes.LEADING, linear_in=slice(0))
_add("reshape", _MOVE, axes=Axes.RESHAPE)
_add("transpose", _MOVE, axes=Axes.TRANSPOSE)
_add(
    "dynamic_update_slice", _MOVE, cost=Cost.PER_UPDATE, axes=Axes.UPDATE_SLICE, linear_in=slice(2)
)

_ELEMENTWISE = Traits(Category.ARITHMETIC, Cost.PER_ENTRY, Axes.ELEMENTWISE, Vmap.SAME_GRADIENT)
_add("add add_any neg sub", _ELEMENTWISE, linear_in=_ALL)
_add("div", _ELEMENTWISE, linear_in=slice(1))
_add("select_n", _ELEMENTWISE, linear_in=slice(1, None))
_add(
    """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj cos cosh cospi digamma eq eq_to erf erf_inv erfc exp
    exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow
    is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi ne nextafter
    not one_minus_square or polygamma population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi xor zeta
    """,
    _ELEMENTWISE,
)

_ARITHMETIC = _ELEMENTWISE._replace(axes=Axes.LEADING)
_add("cumsum reduce_sum", _ARITHMETIC, axes=Axes.NAMED, linear_in=_ALL)
_add(
    """
    argmax argmin cumlogsumexp cummax cummin cumprod reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_xor top_k
    """,
    _ARITHMETIC,
    axes=Axes.NAMED,
)
_add("sort", _ARITHMETIC, cost=Cost.SORT, axes=Axes.NAMED)
_add("reduce", _ARITHMETIC, axes=Axes.REDUCE)
_add(
    """
    reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter_add
    """,
    _ARITHMETIC,
    axes=Axes.WINDOW,
)
_add(
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub",
    _ARITHMETIC,
    cost=Cost.PER_UPDATE,
    axes=Axes.SCATTER,
)
_add("dot_general", _ARITHMETIC, cost=Cost.PRODUCT, axes=Axes.DOT)
_add("conv_general_dilated", _ARITHMETIC, cost=Cost.PRODUCT, axes=Axes.CONVOLUTION)
_add("ragged_dot_general", _ARITHMETIC, cost=Cost.PRODUCT)
_add("triangular_solve", _ARITHMETIC, cost=Cost.CUBIC, axes=Axes.MATRICES)
_add("approx_top_k", _ARITHMETIC, axes=Axes.APPROXIMATE_TOP)
_add("random_gamma", _ARITHMETIC, axes=Axes.KEYS)
_add("fft", _ARITHMETIC, cost=Cost.FFT, axes=Axes.FFT)
_add("iota", _ARITHMETIC, cost=Cost.FREE, axes=Axes.IOTA)
_add("random_bits", _ARITHMETIC, cost=Cost.HASH, axes=Axes.RANDOM_BITS)
_add(
    """
    bitcast_convert_type empty from_edtype iota_2x32_shape philox2x32 philox4x32
    polynomial random_clone random_fold_in random_seed random_split random_unwrap
    random_wrap scaled_dot select_and_scatter threefry2x32 threefry4x32 to_edtype zeros_like
    """,
    _ARITHMETIC,
)

_ITERATIVE = _ARITHMETIC._replace(category=Category.ITERATIVE, axes=Axes.MATRICES)
_add("cholesky eig eigh lu qr svd", _ITERATIVE, cost=Cost.CUBIC)
_add(
    """
    cholesky_update geqp3 geqrf hessenberg householder_product lu_pivots_to_permutation ormqr
    schur symmetric_product tridiagonal tridiagonal_solve
    """,
    _ITERATIVE,
)
_add("random_poisson", _ITERATIVE, axes=Axes.KEYS)
_add("random_gamma_grad", _ITERATIVE, axes=Axes.ELEMENTWISE)
_add("platform_index", Traits(Category.ITERATIVE, vmap=Vmap.SAME_VALUE))
_add("rng_bit_generator", Traits(Category.ITERATIVE, vmap=Vmap.NEVER_RAISES))

_add(
    "closed_call custom_jvp_call custom_linear_solve eval_jaxpr jit remat2 scan",
    Traits(vmap=Vmap.SAME_GRADIENT),
)
_add(
    """
    composite custom_partitioning custom_vjp_call dot_product_attention_fwd_wrapper
    scaled_matmul_wrapper shard_map
    """,
    Traits(vmap=Vmap.SAME_VALUE),
)
_add("cond custom_vmap_call while", Traits(vmap=Vmap.NEVER_RAISES))

# Inside a `shard_map`, or a `vmap` that names its axis.
_add("pvary", Traits(axes=Axes.ELEMENTWISE, vmap=Vmap.SAME_VALUE, linear_in=_ALL))
_add("psum psum_invariant", Traits(axes=Axes.ALL_REDUCE, linear_in=_ALL))
_add("pmax pmin", Traits(axes=Axes.ALL_REDUCE))
_add("ppermute", Traits(axes=Axes.ELEMENTWISE))
_add("all_gather all_gather_invariant all_to_all reduce_scatter", Traits(axes=Axes.COLLECTIVE))

_UNKNOWN = Traits()


def traits_of(eqn: JaxprEqn) -> Traits:
    return _TABLE.get(name_of(eqn), _UNKNOWN)


def name_of(eqn: JaxprEqn) -> str:
    """The primitive's name, which is the same for JAX's old and new form of it."""
    return compat.classic_form(eqn)[0]


def params_of(eqn: JaxprEqn) -> Mapping[str, Any]:
    return compat.classic_form(eqn)[1]


def jaxprs_in(eqn: JaxprEqn) -> Iterator[Any]:
    """The operation's bodies."""
    return jaxprs_in_params(params_of(eqn))


def body_of(eqn: JaxprEqn) -> Any:
    """The one body of a call, a checkpoint or a `scan`."""
    params = params_of(eqn)
    return params["jaxpr" if "jaxpr" in params else "call_jaxpr"]


def nested(eqns: Iterable[JaxprEqn], times: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Each equation at any depth, with how often the scans around it run it."""
    for eqn in eqns:
        yield eqn, times
        repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for body in jaxprs_in(eqn):
            yield from nested(body.eqns, times * repeats)


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carried)
