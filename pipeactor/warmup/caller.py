"""Measuring a list of layers and compiling ahead, from an example."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pipeactor.core import layer as layer_module
from pipeactor.core import pickling, trees
from pipeactor.core.failure import LOSS, Failure
from pipeactor.errors import PipelineError, StageError, StageValueError
from pipeactor.frontend.layer_summary import LayerSummary
from pipeactor.plan.profile import ChunkProfile
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.train.caller import batches, dispatch
from pipeactor.train.caller.steps import StepRequest, Steps
from pipeactor.transport.codec.payload import UnsendableError, pack_tree

logger = logging.getLogger("pipeactor")

_NO_GUESS = (
    "the loss takes none of the usual targets, so it is left out of the cut, and the first step "
    "will compile; give example_targets="
)


class Example(NamedTuple):
    """The user's example. For training, `x` is a whole batch, which `splitting` splits."""

    x: Any
    targets: Any = None
    splitting: batches.Splitting | None = None
    replicas: int = 1
    has_loss_to_find: bool = False
    """Whether a model that sees one microbatch at a time returns the whole batch's loss."""

    def whole(self) -> batches.StepArguments | None:
        """None unless it is a batch that a step could take."""
        if self.splitting is None or (self.targets is None and not _can_be_cut(self.x)):
            return None
        with _as_a_batch():
            return self.splitting.batch(self.x, self.targets)

    def first(self, has_plain_layers: bool = False) -> batches.Batch:
        """What the layers are traced on: all of it or, if they see only that, a microbatch."""
        if (whole := self.whole()) is None or self.splitting is None:
            return batches.Batch([self.x], [None], [1.0])
        batch = whole.given or whole.as_one()
        if whole.given is None and (has_plain_layers or self.splitting.per_microbatch):
            with _as_a_batch():
                batch = whole.cut(self.splitting.count(self.replicas))
        return batches.Batch(batch.inputs[:1], batch.targets[:1], batch.fractions[:1])


@contextlib.contextmanager
def _as_a_batch() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise type(error)(f"the example cannot be cut as a step's batch: {error}") from None


def _can_be_cut(x: Any) -> bool:
    leaves = trees.flatten(x).leaves
    return isinstance(x, batches.Microbatches) or any(getattr(a, "ndim", 0) for a in leaves)


async def measure(
    deployment: Deployment, example: Example | None
) -> tuple[list[ChunkProfile] | None, list[LayerSummary]]:
    """Each layer's profile, if there is an example that it can take, and its shapes.

    Until the cut is known, `deployment.partition` says which stage measures which layers.
    """
    driver, coords = deployment.driver, deployment.driver.topology.coords
    data: Sequence[Any] = [None] * driver.topology.stages
    request = m.Measure(0, deployment.seed, None, True)
    if example is not None:
        first = example.first(not all(each.jit for each in deployment.layers))
        routed = dispatch.routed(deployment, first, deployment.train_config is not None)
        data = dispatch.by_stage(deployment, routed)
        request = request._replace(fraction=first.fractions[0], guess=example.targets is None)
    with _sending_the_example():
        answers = await driver.ask(
            lambda id, _: request._replace(id=id),
            [rank for rank in driver.ranks if coords(rank)[1] == 0],
            lambda rank: pack_tree((deployment.ship(stage := coords(rank)[0]), data[stage])),
        )
    found = [each for _, each in answers.values()]
    summaries = deployment.by_layer(own for own, _ in found)
    if (failure := _first_failure(answers)) is None:
        profiles = (pickling.loads(own) for _, own in found)
        return None if example is None else deployment.by_layer(profiles), summaries
    if not _may_be_the_zeros(deployment, failure):
        raise _misfit(deployment, failure)
    logger.warning("the layers are cut by count, since %s", _about_zeros(deployment, failure))
    return None, summaries


async def warm_up(deployment: Deployment, example: Example, steps: Steps | None) -> None:
    """Have every rank compile what a first call or step like the example needs."""
    batch = example.first(not all(each.jit for each in deployment.layers))
    if steps is None:
        failure = await _warm_up_call(deployment, example.x, "call")
    else:
        failure = await _warm_up_step(deployment, example, steps)
    if failure is not None and _may_be_the_zeros(deployment, failure):
        logger.warning("running the example, since %s", _about_zeros(deployment, failure))
        failure = await _warm_up_call(deployment, batch.inputs[0], "run")
    if failure is not None:
        raise _misfit(deployment, failure)


async def _warm_up_call(deployment: Deployment, x: Any, mode: str) -> Failure | None:
    count = deployment.driver.topology.replicas
    with _sending_the_example():
        by_rank = dispatch.pack(
            deployment, batches.Batch([x] * count, [None] * count, [1.0] * count), False
        )
    return _first_failure(await dispatch.rehearse(deployment, by_rank, m.WarmUp(0, mode, 0, [])))


async def _warm_up_step(deployment: Deployment, example: Example, steps: Steps) -> Failure | None:
    batch, guess = example.whole(), example.targets is None
    try:
        with _sending_the_example():
            lacks_targets = guess and steps.takes_targets and batch and batch.given is None
            if lacks_targets and (batch := await steps.guess_targets(example.x)) is None:
                logger.warning(_NO_GUESS)
                return None
            request = m.WarmUp(
                0, "step", 0, [], guess=guess and (batch is None or bool(batch.given))
            )
            if batch is None:
                by_rank = dispatch.pack(deployment, example.first(), train=True)
            else:
                steps.planner.example_kind = batch.kind
                batch, by_rank = await steps.prepare(batch, StepRequest("grad", 0), request)
    except StageError as error:
        return Failure.of(error, 0, deployment.driver.topology)
    if batch is not None and await steps.planner.stack(batch, by_rank, request) > 1:
        return None
    answers = await dispatch.rehearse(deployment, by_rank, request)
    if not all(complete for _, complete in answers.values()):
        logger.warning(_NO_GUESS)
    return _first_failure(answers)


@contextlib.contextmanager
def _sending_the_example() -> Iterator[None]:
    try:
        yield
    except UnsendableError as error:
        raise TypeError(f"the example cannot go to the stages: {error}") from error


def _first_failure(answers: Mapping[int, tuple[Failure | None, Any]]) -> Failure | None:
    return next((failure for failure, _ in answers.values() if failure is not None), None)


def _may_be_the_zeros(deployment: Deployment, failure: Failure) -> bool:
    """A plain layer gets zeros for what jitted ones would give, and may depend on the values."""
    index = failure.layer
    until = len(deployment.layers) if index is None or index == LOSS else index + 1
    jitted = [layer.jit for layer in deployment.layers[:until]]
    return True in jitted and not all(jitted[jitted.index(True) :])


def _about_zeros(deployment: Deployment, failure: Failure) -> str:
    index = failure.layer
    where = "the model" if index is None or index == LOSS else _name(deployment, index)
    return (
        f"{where} raised {failure.summary} when a plain layer was given zeros in place of a "
        "jitted layer's output"
    )


def _name(deployment: Deployment, index: int) -> str:
    return layer_module.describe(index, deployment.layers[index])


def _misfit(deployment: Deployment, failure: Failure) -> PipelineError:
    """Names both sides of the boundary at which the example failed."""
    index, original = failure.layer, failure.error()
    if not isinstance(original, StageError):
        return original
    if index == LOSS:
        taker, giver = "the loss", len(deployment.layers) - 1
    elif index is not None:
        taker, giver = _name(deployment, index), index - 1
    else:
        return original
    given = "the example"
    if giver >= 0 and _name(deployment, giver) != taker:  # a model's chunks share its name
        given = f"what {_name(deployment, giver)} makes of the example"
    message = f"{taker} fails on {given}: {failure.message}"
    error = StageValueError(message, rank=failure.rank, stage=failure.stage, layer=original.layer)
    error.__cause__ = original.__cause__
    return error
