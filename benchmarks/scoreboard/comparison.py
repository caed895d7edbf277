"""Trains one model on three stages and with plain JAX, and measures how far the two are apart."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import pipeactor as pa
from benchmarks.scoreboard.subject import Subject

STAGES, STEPS, TOLERANCE, MOST_WORK = 3, 2, 1e-4, 0.5
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))
"""Adam would make a full step of the rounding in a gradient that should be zero."""

_FAINT = 1e-2
"""A leaf's error is relative to its largest entry, or to this share of the whole tree's."""


class Outcome(NamedTuple):
    """What plain JAX or pipeactor has computed.

    Attributes:
        losses: Before each step, and after the last.
        gradients: Before the first step, and after the last.
    """

    losses: list[float]
    gradients: list[Any]


class Score(NamedTuple):
    """How a step ran, the busiest stage's share of the work, and the largest relative error."""

    step: str
    reason: str
    microbatches: int
    busiest: float
    error: float

    def fault(self, step: str) -> str | None:
        """What is wrong, for a model whose step should run in that way."""
        if not self.error <= TOLERANCE:
            return "differs from one process"
        if self.step != step:
            return f"should be {step}, but {self.reason}"
        if self.microbatches == 1 and step != "whole batch":
            return "one microbatch is no pipeline"
        return "the cut is lopsided" if self.busiest > MOST_WORK else None


def in_one_process(subject: Subject) -> Outcome:
    @jax.jit
    def step(params: Any, state: Any, moments: Any, batch: Any) -> tuple[Any, ...]:
        differentiated = jax.value_and_grad(subject.reference, has_aux=True)
        (loss, state), grads = differentiated(params, state, batch)
        updates, moments = OPTIMIZER.update(grads, moments, params)
        return loss, grads, (optax.apply_updates(params, updates), state, moments)

    carried = subject.params, subject.state, OPTIMIZER.init(subject.params)
    losses, gradients = [], []
    for _ in range(STEPS + 1):
        loss, grads, carried = step(*carried, subject.batch)
        losses.append(float(loss))
        gradients.append(grads)
    return Outcome(losses, [gradients[0], gradients[-1]])


def score(subject: Subject, expected: Outcome) -> Score:
    """With default settings, so each stage is a process and the planner makes every choice."""
    batch = subject.batch
    with pa.blocking.Trainer(subject.model, None, OPTIMIZER, stages=STAGES, example=batch) as run:
        _, first = run.value_and_grad(batch)
        losses = [run.step(batch).loss for _ in range(STEPS)]
        loss, last = run.value_and_grad(batch)
        plan = run.plan
    errors = [abs(a - b) / abs(b) for a, b in zip([*losses, loss], expected.losses, strict=True)]
    errors += map(_error, (first, last), expected.gradients)
    busiest = max(stage.work for stage in plan.stages)
    return Score(plan.step, plan.reason, plan.microbatches, busiest, float(np.max(errors)))


def _error(found: Any, expected: Any) -> float:
    """NaN if either has one, or if the expected gradient is all zero."""
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True))
    floor = _FAINT * np.max([np.abs(b).max() for _, b in pairs])
    return np.max([np.abs(a - b).max() / max(np.abs(b).max(), floor) for a, b in pairs])
