"""Balancing the cut and compiling ahead, from an example."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeactor.api import options
from pipeactor.controller import batches, steps
from pipeactor.controller.deployment import Deployment
from pipeactor.core import layer as layer_module
from pipeactor.core import trees
from pipeactor.core.failure import Failure
from pipeactor.errors import PipelineError, StageValueError
from pipeactor.plan.cut import cheapest_cut
from pipeactor.protocol import messages as m
from pipeactor.transport.codec import payload as payloads
from pipeactor.worker.warmup.jobs import INPUT, TARGETS

logger = logging.getLogger("pipeactor")


class Example(NamedTuple):
    """For training, `x` is a whole batch of that many `microbatches`. Targets may be missing."""

    x: Any
    targets: Any = None
    microbatches: int | None = None

    def batch(self) -> batches.Batch:
        whole = batches.Batch([self.x], [None], [1.0])
        if self.microbatches is None or (self.targets is None and not _can_be_cut(self.x)):
            return whole
        try:
            return batches.cut(self.x, self.targets, self.microbatches)
        except (ValueError, TypeError) as error:
            raise type(error)(f"the example cannot be cut as a step's batch: {error}") from None


def _can_be_cut(x: Any) -> bool:
    leaves = trees.flatten(x).leaves
    return isinstance(x, batches.Microbatches) or any(getattr(a, "ndim", 0) for a in leaves)


async def fit(deployment: Deployment, example: Example, *, recut: bool) -> None:
    """Balance `deployment.counts`. Until then they say which stage measures which layers."""
    cluster, stages, size = deployment.cluster, deployment.chunk_stages, len(deployment.layers)
    if not recut or len(stages) in (1, size):
        return
    batch, coords = example.batch(), cluster.topology.coords
    _send(deployment, INPUT, batch.inputs[0], deployment.ranks_with(0, 0))
    if deployment.train_config is not None:
        _send(deployment, TARGETS, batch.targets[0], deployment.ranks_with(-1, 0))
    fields = (options.bounds(deployment.counts), stages, deployment.seed)
    answers = await cluster.ask(
        lambda id, _: m.Measure(id, *fields, batch.shares[0], example.targets is None),
        [rank for rank in cluster.ranks if coords(rank)[1] == 0],
        lambda rank: deployment.ship(deployment.layers_of(coords(rank)[0])),
    )
    if (failure := _first_failure(answers)) is None:
        costs = deployment.by_layer(costs for _, costs in answers.values())
        deployment.counts = cheapest_cut(costs, len(stages))
        estimates = ", ".join(f"{1000 * cost:.3g}" for cost in costs)
        logger.info("cut the layers as %s; their nominal ms are %s", deployment.counts, estimates)
    elif _may_be_the_zeros(deployment, failure):
        logger.warning("the layers are cut by count, since %s", _about_zeros(deployment, failure))
    else:
        raise _misfit(deployment, failure)


async def warm_up(deployment: Deployment, example: Example) -> None:
    """Have every rank compile what a first call or step like the example needs."""
    batch = example.batch()
    if deployment.train_config is None:
        failure = await _rehearse_call(deployment, example.x, "call")
    else:
        failure = await _rehearse_step(deployment, batch, example.targets is None)
        x = batch.inputs[0] if isinstance(example.x, batches.Microbatches) else example.x
        if failure is None and (unfit := await _rehearse_call(deployment, x, "call")):
            # A model may well be made for microbatches only.
            logger.info("inference on the whole example is not prepared: %s", unfit.summary)
    if failure is not None and _may_be_the_zeros(deployment, failure):
        logger.warning("running the example, since %s", _about_zeros(deployment, failure))
        failure = await _rehearse_call(deployment, batch.inputs[0], "run")
    if failure is not None:
        raise _misfit(deployment, failure)


async def compile_step(deployment: Deployment, orders: list[steps.Order]) -> None:
    """Have all stages compile a step at the same time, instead of each when its data arrives."""
    if failure := _first_failure(
        await _ask_to_compile(deployment, orders, "step", first_step=True)
    ):
        raise failure.error()


async def _ask_to_compile(
    deployment: Deployment, orders: list[steps.Order], mode: str, *, first_step: bool = False
) -> dict[int, Any]:
    def request(id: int, rank: int) -> m.WarmUp:
        return m.WarmUp(id, mode, orders[rank].first_microbatch, orders[rank].shares, first_step)

    return await deployment.cluster.ask_all_or_none(request, [order.payload for order in orders])


async def _rehearse_call(deployment: Deployment, x: Any, mode: str) -> Failure | None:
    replicas = range(deployment.cluster.topology.replicas)
    _send(deployment, INPUT, x, [rank for r in replicas for rank in deployment.ranks_with(0, r)])
    return _first_failure(await deployment.cluster.ask(lambda id, _: m.WarmUp(id, mode)))


async def _rehearse_step(
    deployment: Deployment, batch: batches.Batch, guess: bool
) -> Failure | None:
    orders, mode = steps.orders(deployment, batch), "guess" if guess else "step"
    answers = await _ask_to_compile(deployment, orders, mode)
    if not all(complete for _, complete in answers.values()):
        logger.warning(
            "the loss takes none of the usual targets, so it is left out of the cut, and the "
            "first step will compile; give example_targets="
        )
    return _first_failure(answers)


def _send(deployment: Deployment, tag: str, tree: Any, ranks: list[int]) -> None:
    try:
        payload = payloads.pack_tree(tree)
    except TypeError as error:
        raise TypeError(f"the {tag} cannot go to the stages: {error}") from error
    for rank in ranks:
        deployment.cluster.channel.send(rank, m.Data(tag), payload)


def _first_failure(answers: Mapping[int, tuple[Failure | None, Any]]) -> Failure | None:
    return next((failure for failure, _ in answers.values() if failure is not None), None)


def _may_be_the_zeros(deployment: Deployment, failure: Failure) -> bool:
    """A plain layer gets zeros for what jitted ones would give, and may depend on the values."""
    until = len(deployment.layers) if failure.layer is None else failure.layer + 1
    jitted = [layer.jit for layer in deployment.layers[:until]]
    return True in jitted and not all(jitted[jitted.index(True) :])


def _about_zeros(deployment: Deployment, failure: Failure) -> str:
    where = "the model" if failure.layer is None else _name(deployment, failure.layer)
    return (
        f"{where} raised {failure.summary} when a plain layer was given zeros in place of a "
        "jitted layer's output"
    )


def _name(deployment: Deployment, index: int) -> str:
    return layer_module.describe(index, deployment.layers[index])


def _misfit(deployment: Deployment, failure: Failure) -> PipelineError:
    """Names both sides of the boundary at which the example failed."""
    index, original = failure.layer, failure.error()
    if failure.message.startswith("loss"):
        taker, giver = "the loss", len(deployment.layers) - 1
    elif index is not None and failure.message.startswith("layer"):
        taker, giver = _name(deployment, index), index - 1
    else:
        return original
    given = "the example" if giver < 0 else f"what {_name(deployment, giver)} makes of the example"
    message = f"{taker} fails on {given}: {failure.message}"
    error = StageValueError(message, rank=failure.rank, stage=failure.stage, layer=index)
    error.__cause__ = original.__cause__
    return error
