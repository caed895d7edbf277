"""Keeps track of which gradients are symbolic zeros, on both sides of a cut.

One process never multiplies by a gradient that is absent, so an unused `log(0)` does no harm. To
get the same across a cut, absent gradients must stay absent rather than become arrays of zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


class ZeroTracker:
    """An identity that records which derivatives pass it.

    Pass arrays through it inside `jax.vjp`.

    Attributes:
        active: After the forward trace, the positions that depend on what is differentiated.
        open: Set before a backward trace: only these positions pass their gradient. None for all.
        reached: After a backward trace, the positions that got a gradient.
    """

    def __init__(self) -> None:
        self.active: tuple[int, ...] = ()
        self.open: Sequence[int] | None = None
        self.reached: tuple[int, ...] = ()

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        identity = jax.custom_vjp(lambda *values: values)
        identity.defvjp(self._forward, self._backward, symbolic_zeros=True)
        return list(identity(*arrays)) if arrays else []

    def forget(self) -> None:
        """Call before a backward trace, which may not get as far as this tracker."""
        self.reached = ()

    def _forward(self, *primals: Any) -> tuple[tuple[Any, ...], None]:
        self.active = tuple(i for i, primal in enumerate(primals) if primal.perturbed)
        return tuple(primal.value for primal in primals), None

    def _backward(self, _: None, gradients: Sequence[Any]) -> tuple[Any, ...]:
        self.reached = tuple(
            i
            for i, gradient in enumerate(gradients)
            if not isinstance(gradient, SymbolicZero) and (self.open is None or i in self.open)
        )
        return tuple(g if i in self.reached else None for i, g in enumerate(gradients))
