"""What is known of JAX's primitives.

Each set lists those for which something is known to be safe. So a primitive of a later JAX, or of
another library, takes the careful path.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from pipeactor.core import compat


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARITHMETIC = _names(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj cos cosh cospi digamma div eq eq_to erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi
    ne neg nextafter not one_minus_square or polygamma polynomial population_count pow real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi
    xor zeta

    approx_top_k argmax argmin cumlogsumexp cummax cummin cumprod cumsum reduce reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_window reduce_window_max
    reduce_window_min reduce_window_sum reduce_xor scatter scatter-add scatter-max scatter-min
    scatter-mul scatter-sub select_and_gather_add select_and_scatter select_and_scatter_add sort
    top_k

    conv_general_dilated dot_general fft ragged_dot_general scaled_dot triangular_solve

    bitcast_convert_type empty from_edtype iota iota_2x32_shape random_bits random_clone
    random_fold_in random_gamma random_seed random_split random_unwrap random_wrap philox2x32
    philox4x32 threefry2x32 threefry4x32 to_edtype zeros_like
    """
)
MOVES = _names(
    """
    broadcast_in_dim broadcast_to concatenate convert_element_type copy device_put dynamic_slice
    dynamic_update_slice gather layout_constraint name optimization_barrier pad reshape reshard rev
    sharding_constraint slice split squeeze stack stage stop_gradient tile transpose unstack
    """
)
"""These pick, arrange or convert entries."""

SIMPLE = ARITHMETIC | MOVES
"""These end and do not fail, whatever the values."""

BUILT_IN = SIMPLE | _names(
    """
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu
    lu_pivots_to_permutation ormqr qr random_gamma_grad random_poisson schur svd symmetric_product
    tridiagonal tridiagonal_solve
    """
)
"""Functions of their operands alone, which run no code of the user's or of a library's."""

SAME_GRADIENT_UNDER_VMAP = BUILT_IN | _names(
    "closed_call custom_jvp_call custom_linear_solve eval_jaxpr jit remat2 scan"
)
"""A `cond` is not: every branch would run, and its NaN would reach the gradient. Nor is a
`custom_vjp`, whose rule may be nonlinear and would see a sum of gradients."""

SAME_VALUE_UNDER_VMAP = SAME_GRADIENT_UNDER_VMAP | _names(
    """
    composite custom_partitioning custom_vjp_call dot_product_attention_fwd_wrapper platform_index
    scaled_matmul_wrapper shard_map pvary
    """
)

NEVER_RAISE = SAME_VALUE_UNDER_VMAP | _names("cond custom_vmap_call rng_bit_generator while")
"""Unlike a callback, these cannot fail for one call's values."""


def name_of(eqn: JaxprEqn) -> str:
    """The primitive's name, which is the same for JAX's old and new form of it."""
    return compat.classic_form(eqn)[0]


def params_of(eqn: JaxprEqn) -> Mapping[str, Any]:
    return compat.classic_form(eqn)[1]


def jaxprs_in(eqn: JaxprEqn) -> Iterator[Any]:
    """The operation's bodies."""
    return jaxprs_in_params(params_of(eqn))
