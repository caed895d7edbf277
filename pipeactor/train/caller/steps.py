"""A step on the caller's side: choosing how its batch is split, and running it on the ranks."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeactor.errors import StageError
from pipeactor.plan.strategy import Strategy, shardable_count
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.train.caller import batches, dispatch, preludes
from pipeactor.train.caller.analysis import BatchAnalyses, Inputs, RowLayout
from pipeactor.train.caller.batches import Splitting, StepArguments
from pipeactor.train.caller.dispatch import RankBatch
from pipeactor.train.caller.planning import FOR_A_STEP, StepPlanner
from pipeactor.train.stage.analysis import StaleAnalysisError
from pipeactor.train.whole_batch.chunk_analysis import Findings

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
        findings, is_given: Of the latest kind of batch: what the analysis found, if it had one, and
            whether the user made its microbatches.
    """

    def __init__(self, deployment: Deployment, splitting: Splitting, takes_targets: bool) -> None:
        self._deployment, self._splitting = deployment, splitting
        self.takes_targets = takes_targets
        self._analyses, self.planner = BatchAnalyses(deployment), StepPlanner(deployment)
        self.findings: Findings | None = None
        self.is_given: bool | None = None
        self.compile_ahead = self._has_warned = self._prelude_needs_all = False
        self._joined: weakref.WeakSet[StepArguments] = weakref.WeakSet()
        """The batches that the plain layers got in parts, as they must again in a replay."""

    def pack(self, batch: StepArguments, train: bool) -> list[RankBatch] | None:
        """The batch for each rank, or None if that cannot be told without asking them."""
        if train and not self._has_prelude and batch.kind not in self.planner.known:
            return None
        if (found := self._without_analysis(batch, train)) is not None:
            strategy = self._deployment.example_strategy if self._has_prelude else None
            return self._with(found, strategy or self._strategy(batch, train))
        if self._has_prelude or any(layer.state is not None for layer in self._deployment.layers):
            return None  # a state may change its type, and then the batch is analyzed again
        inputs, known = self._inputs(batch, train), self._analyses.known
        if inputs is not None and inputs.key not in known:
            return None
        layout = None if inputs is None else known[inputs.key]
        return self._split(batch, train, inputs, layout, self._strategy(batch, train))

    async def prepare(
        self,
        batch: StepArguments,
        request: StepRequest,
        rehearsal: m.WarmUp = FOR_A_STEP,
    ) -> tuple[StepArguments, list[RankBatch]]:
        """`pack`, with the plain layers, the analysis and the plan. Also what those layers make."""
        train, inputs, layout = request.train, None, None
        if (as_it_is := self._without_analysis(batch, train)) is not None and self._has_prelude:
            # To trace these microbatches, the plain layers would have to run twice.
            return batch, self._with(as_it_is, self._deployment.example_strategy)
        if self._has_prelude:
            batch = await self._run_prelude(batch, request)
        if as_it_is is None and (inputs := self._inputs(batch, train)) is not None:
            try:
                layout = await self._analyses.layout(inputs, rehearsal.first_step)
            except StageError as error:
                batch.explain_failure(error)
                raise

        def split(strategy: Strategy | None) -> list[RankBatch]:
            if as_it_is is not None:
                return self._with(as_it_is, strategy)
            found = self._split(batch, train, inputs, layout, strategy)
            return (
                [each._replace(prelude="after") for each in found] if self._has_prelude else found
            )

        if train and batch.kind not in self.planner.known:
            usual, splitting = split(None), self._splitting
            count = splitting.count(1) if splitting.per_microbatch else splitting.microbatches
            example = None if self._has_prelude else self.planner.for_example(batch.kind)
            if example and usual[0].split and usual[0].split.bounds[-1] == batch.rows:
                found: Strategy | None = self.planner.adopt(batch.kind, example)
            else:
                found = await self.planner.plan(batch, usual, count, rehearsal)
            # There is then no room to compile while activations are held.
            is_tight = found is not None and found.is_tight
            self.compile_ahead |= is_tight and rehearsal.first_step and not self._has_prelude
        if train:
            self.findings = None if layout is None else layout.findings
            self.is_given = batch.given is not None
        return batch, split(self._strategy(batch, train))

    def _strategy(self, batch: StepArguments, train: bool) -> Strategy | None:
        """An evaluation keeps no activations, so it takes the latest plan if it has none."""
        known = self.planner.known
        if batch.kind not in known:
            return None if train else self._deployment.strategy
        if train:
            self._deployment.strategy = known[batch.kind]
        return known[batch.kind]

    @staticmethod
    def _with(by_rank: list[RankBatch], strategy: Strategy | None) -> list[RankBatch]:
        return [each._replace(strategy=strategy) for each in by_rank]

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
        batch, by_rank = (batch, packed) if packed else await self.prepare(batch, request)
        stack = await self.planner.stack(batch, by_rank)
        if self.compile_ahead and request.train:
            self.compile_ahead = False
            if stack == 1:  # else choosing has compiled it
                await self._compile(by_rank)

        def commit() -> None:
            on_commit(
                sum(each.payload.nbytes for each in by_rank[:: deployment.driver.topology.shards])
            )

        return await _transaction(deployment, *request, by_rank, stack, commit)

    async def _compile(self, by_rank: Sequence[RankBatch]) -> None:
        """Have all stages compile at the same time, instead of each when its data arrives."""
        answers = await dispatch.rehearse(self._deployment, by_rank, FOR_A_STEP)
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

    def _split(
        self,
        batch: StepArguments,
        train: bool,
        inputs: Inputs | None,
        layout: RowLayout | None,
        strategy: Strategy | None,
    ) -> list[RankBatch]:
        count, splitting = self._count, self._splitting
        if strategy and splitting.microbatches is None and not splitting.per_microbatch:
            planned = strategy.microbatches * self._deployment.driver.topology.replicas
            count = planned if train else max(count, planned)
        if layout is not None and splitting.microbatches is None and not (train and strategy):
            replicas = self._deployment.driver.topology.replicas
            count = shardable_count(count, layout.rows, layout.findings.row_multiple, replicas)
        if inputs is None or layout is None or count == 1 or not self._divides(layout):
            return self._with(self._whole(batch, train), strategy)
        return self._with(
            dispatch.deal(self._deployment, layout.split(inputs, count), train), strategy
        )

    def _divides(self, layout: RowLayout) -> bool:
        if (mixing := layout.findings.between) is None:
            return True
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
        return False

    async def _run_prelude(self, batch: StepArguments, request: StepRequest) -> StepArguments:
        """The batch after the plain layers."""
        is_whole = self._prelude_needs_all and batch not in self._joined
        own = batch.cut(1 if is_whole else self._count)
        by_rank = dispatch.pack(
            self._deployment, own._replace(targets=[None] * len(own.fractions)), False
        )
        by_rank = [each._replace(prelude="only") for each in by_rank]
        answers = await _transaction(self._deployment, *request, by_rank, 1)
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
    deployment: Deployment,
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
        batch = own.first_microbatch, own.fractions, stack
        planned = dispatch.planned(deployment, own)
        return m.Step(id, mode, number, *batch, optimizer_args, draw, *how, **planned)

    driver = deployment.driver
    answers = await driver.transaction(record, lambda r: by_rank[r].payload, lambda _: on_commit())
    return [answer for _, answer in sorted(answers.items()) if answer is not None]
