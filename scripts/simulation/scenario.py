"""One seeded run: a real `Trainer` at work, faults at random points, and the checks."""

from __future__ import annotations

import asyncio
import contextlib
import io
import itertools
import logging
from collections import Counter
from collections.abc import Coroutine
from types import SimpleNamespace
from typing import Any, NamedTuple

import pipeactor as pa
from pipeactor.core.topology import CALLER
from pipeactor.frontend.layer_list import LayerList
from pipeactor.plan.partition import Partition
from scripts.simulation.ranks import Rank, SimulatedFleet
from scripts.simulation.world import Process, World

_SHAPES = [(2, 1, 1), (3, 1, 1), (1, 2, 1), (2, 2, 1), (2, 1, 2), (1, 1, 3), (1, 3, 1), (2, 2, 2)]
_SHAPE_WEIGHTS = [6, 4, 3, 5, 4, 1, 1, 0.5]
_OPERATIONS = {
    "step": 12,
    "calls": 2,
    "evaluate": 1,
    "grad": 1,
    "save": 2,
    "background save": 2,
    "resize": 1,
    "restore": 2,
    "params": 1,
}
_FAULTS = {"kill": 3, "freeze briefly": 1, "freeze until replaced": 1, "fail": 4, "cancel": 2}
_FOR_GOOD = "kill for good"
_MOST_STAGES = 3
_FAULTS_PER_RUN = 12
_START_SECONDS, _HANG_SECONDS = 100.0, 1500.0  # of virtual time
_FOLDER = "/simulated/checkpoint"


class Outcome(NamedTuple):
    """`faults` counts them by kind, point, and whether a recovery was under way."""

    violations: list[str]
    faults: Counter[tuple[str, str, bool]]
    steps: int
    digest: int


def run(seed: int, faults: int = _FAULTS_PER_RUN) -> Outcome:
    scenario, logger = Scenario(seed, faults), logging.getLogger("pipeactor")
    world, was_disabled, logger.disabled = scenario.world, logger.disabled, True
    try:
        with (
            contextlib.redirect_stderr(io.StringIO()),
            asyncio.Runner(loop_factory=lambda: world.loop) as runner,
        ):
            runner.run(scenario.main())
    finally:
        logger.disabled = was_disabled
    return Outcome(world.violations, scenario.faults, scenario.steps, world.digest)


class _Trainer(pa.Trainer):
    """Sends every chunk the input, and the first chunk's output to every later one."""

    def _place(self) -> None:
        super()._place()
        deployment = self._deployment
        stages, self.driver = deployment.partition.chunk_stages, deployment.driver
        chunks = range(len(stages))
        shortcuts = [(source, chunk) for source in (CALLER, 0) for chunk in chunks[1:]]
        model = LayerList(deployment.layers[: len(stages)])
        model.route, model.route_depends_on_cut = lambda x, train: dict.fromkeys(chunks, x), True
        partition = Partition.of([1] * len(stages), stages, shortcuts)
        deployment.place(model, partition, deployment.devices)


class Scenario:
    """`learned` is what one process would have learned from the steps that count."""

    def __init__(self, seed: int, faults: int) -> None:
        self.world = world = World(seed)
        self.fleet, self._random = SimulatedFleet(world), world.random
        self.faults: Counter[tuple[str, str, bool]] = Counter()
        self.learned: tuple[int, ...] = ()
        self.steps = 0
        self._faults_left, self._countdown = faults, -1
        self._batches = itertools.count()
        self._saving: tuple[int, ...] | None = None
        """What the latest background save has to hold."""
        self._operation: asyncio.Task[Any] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        (shape,) = self._random.choices(_SHAPES, _SHAPE_WEIGHTS)
        self._topology = topology = pa.Topology(*shape)
        self._microbatches = self._random.randint(1, 3)
        self._restarts = self._random.choice([0, 2, *[100] * 18])
        twice = ["interleaved", "zb-v", "dualpipe-v", "v-half"]
        schedule = self._random.choice(["1f1b"] * 4 + ["gpipe", "zb-h1", *twice])
        self._min_stages = self._random.choice([None, 1])
        chunks = _MOST_STAGES * (2 if schedule in twice else 1)
        self.trainer = _Trainer(
            [pa.Layer(len, jit=False)] * chunks,
            len,
            SimpleNamespace(init=len, update=len),
            schedule=schedule,
            stages=topology.stages,
            replicas=topology.replicas,
            shards=topology.shards,
            launcher=self.fleet,
            restarts=self._restarts,
            min_stages=self._min_stages,
            start_timeout=_START_SECONDS,
            snapshot_every=self._random.choice([1, 2, 4, 5]),
            snapshot_dir="/simulated",
        )
        world.on_point = self._on_point

    def _on_point(self, process: Process, point: str) -> None:
        if self._countdown != 0 or not self._faults_left or process.frozen:
            self._countdown -= self._countdown > 0
            return
        fault = self._fault
        if fault == "cancel":
            if self._operation is None or not self._operation.cancel():
                return
        elif not isinstance(process, Rank) or self.fleet.ranks.get(process.rank) is not process:
            return
        elif fault == "fail":
            if not point.startswith("in "):
                return
            process.must_fail = True
        elif fault.startswith("kill"):
            self.fleet.has_spares = fault == "kill"
            process.kill()
        else:
            process.freeze(self._random.uniform(*((0, 1) if "briefly" in fault else (12, 13))))
        self.faults[fault, point, self.trainer.driver.controller.state.name == "RECOVERING"] += 1
        self._faults_left -= 1
        self._arm()

    def _arm(self) -> None:
        """The next fault comes at once, within this recovery, or some operations later."""
        weights = _FAULTS | {_FOR_GOOD: 1 if self._min_stages else 0}
        (self._fault,) = self._random.choices(list(weights), list(weights.values()))
        self._countdown = self._random.randrange(
            self._random.choice([3, 25, 70, 200]) * self._topology.size
        )

    async def main(self) -> None:
        main = asyncio.current_task()
        self._set_deadline(main)
        try:
            async with self.trainer:
                self._arm()
                while self._faults_left and not self.world.violations:
                    self._set_deadline(main)
                    await self._operate()
                await self._check_saved()
                await self._check_all_ranks()
        except pa.StageLost as error:  # a final loss needs a reason
            used_up = len(self.world.processes) > self._restarts or not self._restarts
            excused = (self._restarts < 100 and used_up) or "injected" in str(error)
            self.world.require(
                excused or self._has_too_few_ranks(error), f"the run ended with {error}"
            )
        except asyncio.CancelledError:
            if "a hang" not in self.world.violations:
                raise
        except Exception as error:
            self.world.violations.append(f"an error that no fault explains: {error!r}")

    def _set_deadline(self, main: Any) -> None:
        def expire() -> None:
            self.world.violations.append("a hang")
            main.cancel()
            self._set_deadline(main)  # closing waits for a background save, which may hang too

        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = self.world.loop.call_later(_HANG_SECONDS, expire)

    def _has_too_few_ranks(self, error: pa.StageLost) -> bool:
        """Whether ranks failed to join, and a smaller pipeline was not allowed or not possible."""
        topology, members = (
            self.trainer.driver.topology,
            self.trainer.driver.controller.roster.members,
        )
        whole = [r for r in members if set(topology.peers(r, "shards")) <= members.keys()]
        too_few = not self._min_stages or len(whole) < topology.replicas * topology.shards
        # A rank that is killed while it rejoins has nobody to report it.
        lost_for_good = not (self.fleet.has_spares and self.fleet.starts_ranks) or any(
            fault == _FOR_GOOD for fault, _, _ in self.faults
        )
        return too_few and lost_for_good and "have not joined" in str(error)

    async def _attempt(self, operation: Coroutine[Any, Any, Any]) -> tuple[Any, str]:
        """Its result and "done", or else None and "cancelled" or "failed"."""
        task = self._operation = asyncio.ensure_future(operation)
        await asyncio.wait([task])
        if task.cancelled():
            return None, "cancelled"
        error = task.exception()
        if isinstance(error, pa.StageError) and "injected" in str(error):
            return None, "failed"
        if type(error) is pa.PipelineError and "so the trainer goes on" in str(error):
            return None, "failed"
        return task.result(), "done"

    async def _operate(self) -> None:
        (name,) = self._random.choices(list(_OPERATIONS), list(_OPERATIONS.values()))
        trainer, require, number = self.trainer, self.world.require, next(self._batches)
        batch = pa.Microbatches([number] * self._microbatches * self._topology.replicas)
        saved = self.fleet.disk[_FOLDER].get("current")
        if name == "step":
            result, outcome = await self._attempt(trainer.step(batch, None))
            applied = trainer.step_count == len(self.learned) + 1
            expected = outcome == "done" and not result.skipped
            require(
                applied == expected or outcome == "cancelled",
                f"a step that {outcome} is miscounted",
            )
            require(outcome != "done" or result.loss == number, "a step gave another's loss")
            self.learned += (number,) * applied
            self.steps += applied
        elif name == "calls":
            await self._attempt(self._calls(number))
        elif name in ("evaluate", "grad"):
            method = trainer.evaluate if name == "evaluate" else trainer.value_and_grad
            await self._attempt(method(batch, None))
        elif name == "resize":
            stages = self._random.randint(1, _MOST_STAGES)
            faults, (_, outcome) = self.faults.total(), await self._attempt(trainer.resize(stages))
            calm = faults == self.faults.total() and outcome == "done"
            require(not calm or trainer.workers[-1].stage == stages - 1, "a resize has not applied")
        elif name == "background save":
            await self._check_saved()
            if (await self._attempt(trainer.save(_FOLDER, wait=False)))[1] == "done":
                self._saving = self.learned
        elif name == "save":
            await self._check_saved()
            if (await self._attempt(trainer.save(_FOLDER)))[1] == "done":
                saved = self.fleet.disk[_FOLDER]["current"]
                require(saved.learned == self.learned, "a checkpoint holds other weights")
        elif name == "params":
            params, outcome = await self._attempt(trainer.params())
            require(outcome != "done" or set(params) == {self.learned}, f"params() gave {params}")
        elif saved is not None and len(saved.learned) != len(self.learned):
            await self._check_saved()
            if len(self.fleet.disk[_FOLDER]["current"].learned) == len(self.learned):
                return
            _, outcome = await self._attempt(trainer.restore(_FOLDER))
            saved = self.fleet.disk[_FOLDER]["current"]  # a cancelled save may have got through
            if outcome == "done" or trainer.step_count != len(self.learned):
                require(outcome != "failed", "a restore that failed has applied")
                self.learned = saved.learned
        require(trainer.step_count == len(self.learned), "step_count is wrong")

    async def _check_saved(self) -> None:
        """A background save holds the step at which it was asked for, whatever came after it."""
        expected, self._saving = self._saving, None
        while (outcome := (await self._attempt(self.trainer.saved()))[1]) == "cancelled":
            pass
        if outcome == "done" and expected is not None:
            saved = self.fleet.disk[_FOLDER]["current"].learned
            self.world.require(saved == expected, f"a background save has {saved}, not {expected}")

    async def _calls(self, number: int) -> None:
        names = [f"{number}.{index}" for index in range(3)]
        answers = await asyncio.gather(*map(self.trainer, names), return_exceptions=True)
        for name, answer in zip(names, answers, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            self.world.require(answer == f"{name} {self.learned}", f"a call gave {answer}")

    async def _check_all_ranks(self) -> None:
        """Once all is quiet, every rank has learned each step that counts, once."""
        await asyncio.sleep(20)
        await self.trainer.params()
        await asyncio.sleep(20)
        for worker in self.trainer.workers:
            rank = next(p for p in self.world.processes.values() if p.pid == worker.pid)
            learned = rank.learner.learned
            self.world.require(
                learned == self.learned, f"rank {rank.rank} has {learned}, not {self.learned}"
            )
