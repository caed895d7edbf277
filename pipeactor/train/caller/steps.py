"""A step on the caller's side: choosing how its batch is split, and running it on the ranks."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeactor.errors import StageError
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.runtime.caller.driver import Driver
from pipeactor.train.caller import batches, dispatch, preludes, stacking
from pipeactor.train.caller.analysis import BatchAnalyses, Inputs, RowLayout
from pipeactor.train.caller.batches import Splitting, StepArguments
from pipeactor.train.caller.dispatch import RankBatch
from pipeactor.train.stage.analysis import StaleAnalysisError

logger = logging.getLogger("pipeactor")


class StepRequest(NamedTuple):
    """A "step" with this `number`, its "grad", or an "evaluate" with this `draw`."""

    mode: str
    number: int
    optimizer_args: Mapping[str, Any] = {}
    draw: int | bytes = 0

    @property
    def train(self) -> bool:
        return self.mode != "evaluate"


class Steps:
    """Runs batches on a deployment.

    Attributes:
        compile_ahead: Whether the stages are to compile the next step together, from its shapes.
    """

    def __init__(self, deployment: Deployment, splitting: Splitting, takes_targets: bool) -> None:
        self._deployment, self._splitting = deployment, splitting
        self.takes_targets = takes_targets
        self._analyses, self.stacks = BatchAnalyses(deployment), stacking.StackSizes(deployment)
        self.compile_ahead = self._has_warned = self._prelude_needs_all = False
        self._joined: weakref.WeakSet[StepArguments] = weakref.WeakSet()
        """The batches that the plain layers got in parts, as they must again in a replay."""

    def pack(self, batch: StepArguments, train: bool) -> list[RankBatch] | None:
        """The batch for each rank, or None if that cannot be told without asking them."""
        if (found := self._without_analysis(batch, train)) is not None:
            return found
        if self._has_prelude or any(layer.state is not None for layer in self._deployment.layers):
            return None  # a state may change its type, and then the batch is analyzed again
        if (inputs := self._inputs(batch, train)) is None:
            return self._whole(batch, train)
        known = self._analyses.known
        return self._by_layout(batch, inputs, known[inputs.key]) if inputs.key in known else None

    async def prepare(
        self, batch: StepArguments, request: StepRequest, first_step: bool
    ) -> list[RankBatch]:
        """`pack`, with the analysis, and the plain layers before it."""
        train, prelude = request.train, "with"
        if (found := self._without_analysis(batch, train)) is not None:
            return found
        if self._has_prelude:
            batch, prelude = await self._run_prelude(batch, request), "after"
        if (inputs := self._inputs(batch, train)) is None:
            found = self._whole(batch, train)
        else:
            try:
                layout = await self._analyses.layout(inputs, first_step)
            except StageError as error:
                batch.explain_failure(error)
                raise
            found = self._by_layout(batch, inputs, layout)
        return [each._replace(prelude=prelude) for each in found]

    async def prepare_example(self, batch: StepArguments) -> list[RankBatch]:
        return await self.prepare(batch, StepRequest("grad", 0), first_step=False)

    async def run(
        self,
        batch: StepArguments,
        request: StepRequest,
        packed: list[RankBatch] | None = None,
        on_commit: Callable[[int], None] = lambda nbytes: None,
    ) -> list[dict[str, Any]]:
        """The results of the ranks that report one. `on_commit` gets the batch's size."""
        try:
            return await self._run(batch, request, packed, on_commit)
        except StageError as error:
            if not isinstance(error.__cause__, StaleAnalysisError):
                raise
        self._analyses.known.clear()
        return await self._run(batch, request, None, on_commit)

    async def _run(
        self,
        batch: StepArguments,
        request: StepRequest,
        packed: list[RankBatch] | None,
        on_commit: Callable[[int], None],
    ) -> list[dict[str, Any]]:
        deployment = self._deployment
        by_rank = packed or await self.prepare(batch, request, first_step=True)
        stack = await self.stacks.choose(by_rank)
        if self.compile_ahead and request.train:
            self.compile_ahead = False
            if stack == 1:  # else choosing has compiled it
                await self._compile(by_rank)

        def commit() -> None:
            on_commit(
                sum(each.payload.nbytes for each in by_rank[:: deployment.driver.topology.shards])
            )

        return await _transaction(deployment.driver, *request, by_rank, stack, commit)

    async def _compile(self, by_rank: Sequence[RankBatch]) -> None:
        """Have all stages compile at the same time, instead of each when its data arrives."""
        answers = await dispatch.rehearse(self._deployment, by_rank, stacking.FOR_A_STEP)
        for failure, _ in answers.values():
            if failure is not None:
                raise failure.error()

    async def guess_targets(self, x: Any) -> StepArguments | None:
        """The batch of x, and of zeros that the loss takes as its targets."""
        batch = given = self._splitting.batch(x, None)
        if self._has_prelude:
            batch = await self._run_prelude(batch, StepRequest("grad", 0))
        if (inputs := self._inputs(batch, True)) is None:
            return given
        shapes = await self._analyses.guess_targets(inputs)
        return None if shapes is None else self._splitting.batch(x, batches.zeros(shapes))

    @property
    def _count(self) -> int:
        return self._splitting.count(self._deployment.driver.topology.replicas)

    @property
    def _has_prelude(self) -> bool:
        return not all(layer.jit for layer in self._deployment.layers)

    def _without_analysis(self, batch: StepArguments, train: bool) -> list[RankBatch] | None:
        if batch.given is not None:
            return dispatch.pack(self._deployment, batch.given, train)
        as_they_are = self._has_prelude or self._splitting.per_microbatch
        if as_they_are and len(batch.cut(self._count).fractions) == 1:
            return self._whole(batch, train)
        return None

    def _whole(self, batch: StepArguments, train: bool) -> list[RankBatch]:
        return dispatch.pack(self._deployment, batch.as_one(), train)

    def _inputs(self, batch: StepArguments, train: bool) -> Inputs | None:
        own = batch.cut(self._count) if self._splitting.per_microbatch else None
        with contextlib.suppress(TypeError, OverflowError):  # the stage will say what is wrong
            return Inputs(self._deployment.route, batch, train, own)
        return None

    def _by_layout(
        self, batch: StepArguments, inputs: Inputs, layout: RowLayout | None
    ) -> list[RankBatch]:
        if layout is None or self._count == 1:
            return self._whole(batch, inputs.train)
        if (mixing := layout.findings.between) is None:
            return dispatch.deal(self._deployment, layout.split(inputs, self._count), inputs.train)
        replicas, asked = self._deployment.driver.topology.replicas, self._splitting.microbatches
        problem = f"the batch's rows mix between layers, or cannot be shown not to, in {mixing}"
        remedy = "with per_microbatch=True the layers see one microbatch at a time"
        if asked is not None or replicas > 1:
            option = f"replicas={replicas}" if replicas > 1 else f"microbatches={asked}"
            raise ValueError(
                f"{problem}, so {option} would not give what one process computes; leave that "
                f"option out to run the batch whole, or accept that {remedy}"
            )
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s, so it runs as one microbatch, unpipelined; %s", problem, remedy)
        return self._whole(batch, inputs.train)

    async def _run_prelude(self, batch: StepArguments, request: StepRequest) -> StepArguments:
        """The batch after the plain layers."""
        is_whole = self._prelude_needs_all and batch not in self._joined
        own = batch.cut(1 if is_whole else self._count)
        by_rank = dispatch.pack(
            self._deployment, own._replace(targets=[None] * len(own.fractions)), False
        )
        by_rank = [each._replace(prelude="only") for each in by_rank]
        answers = await _transaction(self._deployment.driver, *request, by_rank, 1)
        outputs = [y for each in answers for y in each["outputs"]]
        if joined := outputs if len(outputs) == 1 else preludes.join(outputs, own.bounds):
            if not is_whole:
                self._joined.add(batch)
            return batch.with_input(joined[0])
        self._joined.discard(batch)
        self._prelude_needs_all = True
        logger.warning(
            "what the plain layers make of the microbatches cannot be joined along axis 0, so from "
            "now on they get each batch whole; have them pad to one shape, or pass Microbatches"
        )
        return await self._run_prelude(batch, request)


async def _transaction(
    driver: Driver,
    mode: str,
    number: int,
    optimizer_args: Mapping[str, Any],
    draw: int | bytes,
    by_rank: Sequence[RankBatch],
    stack: int,
    on_commit: Callable[[], None] = lambda: None,
) -> list[dict[str, Any]]:
    """The results of the ranks that report one, by rank."""

    def record(id: int, rank: int) -> m.Step:
        own = by_rank[rank]
        how = own.split, own.prelude, own.is_whole
        return m.Step(
            id, mode, number, own.first_microbatch, own.fractions, stack, optimizer_args, draw, *how
        )

    answers = await driver.transaction(record, lambda r: by_rank[r].payload, lambda _: on_commit())
    return [answer for _, answer in sorted(answers.items()) if answer is not None]
