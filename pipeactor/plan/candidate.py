"""One schedule and one size of microbatch: the best cut for them, and what a step then takes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from pipeactor.plan import cut
from pipeactor.plan.estimate import (
    ChunkCost,
    Estimator,
    Held,
    Memory,
    Number,
    Span,
)
from pipeactor.plan.host_memory import AT_MOST_KEPT, USUALLY_KEPT
from pipeactor.plan.partition import Partition
from pipeactor.plan.profile import (
    SHARE_TOLERANCE,
    ChunkProfile,
    Device,
    blocks_to_recompute,
    joined,
)
from pipeactor.plan.schedules.actions import Kind
from pipeactor.plan.schedules.catalog import build
from pipeactor.plan.simulate import simulate
from pipeactor.plan.steps import plan_step
from pipeactor.plan.strategy import ChunkSettings, StageEstimate, Strategy

_MESSAGE_SECONDS, _LAUNCH_SECONDS, _OPERATION_SECONDS = 1e-4, 6e-5, 1e-6
_FRUGAL_SLOWDOWN = 1.35
"""Every array is then made of fresh pages, which takes 5% to 50% longer, by the machine."""
_USUAL_SEND_SHARE = 0.02
"""In a cut, a usual transfer counts as at most that share of a chunk's work."""


class Candidate:
    """A step of `count` microbatches, each as `estimator` describes it, under this schedule."""

    def __init__(
        self,
        estimator: Estimator,
        devices: Sequence[Device],
        schedule: str,
        chunk_stages: tuple[int, ...],
        count: int,
    ) -> None:
        self._estimator, self._devices, self._count = estimator, devices, count
        self._schedule, self._chunk_stages = schedule, chunk_stages
        stages = len(devices)
        self._chunks = [[c for c, s in enumerate(chunk_stages) if s == i] for i in range(stages)]
        # Further microbatches only lengthen the steady state.
        self._simulated = count if schedule == "gpipe" else min(count, max(3 * stages, 8))
        self._in_flight: list[list[tuple[int, ...]]] = [[(0, 0)]] * stages
        if estimator.profile.train:
            self._in_flight = _in_flight(schedule, stages, self._simulated, len(self._chunks[0]))

    def best_bounds(self) -> list[int]:
        """Where the chunks begin and end.

        With several chunks on a stage, it cuts for one of each stage's at a time.
        """
        estimator, stages, chunks = self._estimator, len(self._devices), len(self._chunk_stages)
        sent, places = estimator.sent, np.arange(len(estimator.sent))
        work = _seconds(estimator.passes((0, places)))
        usual = max(float(np.median(sent[1:-1])) if len(sent) > 2 else 0, 1)
        per_byte = min(
            1 / estimator.rates.link_bytes, _USUAL_SEND_SHARE * work[-1] / chunks / usual
        )
        price = sent.copy()
        for readers, (nbytes, *_) in estimator.ties:
            price[readers[0] + 1 : readers[-1] + 1] += cut.TIED_SHARE * nbytes * estimator.scale
        widths = None
        if estimator.profile.within_layers:
            widths = cut.peak_widths(work, sent) * chunks / (work[-1] or 1)
        bounds = [0] * chunks + [len(places) - 1]
        if chunks > stages:
            alone = work - work[:, None]
            costs = [alone / self._devices[stage].speed for stage in self._chunk_stages]
            bounds = cut.best_cut(costs, price / usual, widths)
        for first in range(0, chunks, stages):
            ends = slice(bounds[first], bounds[first + stages] + 1)
            starts, stops = places[ends, None], places[None, ends]
            costs = []
            for chunk in range(first, first + stages):
                spans: list[Span] = [*itertools.pairwise(bounds)]
                # Nothing comes before the round's first chunk, nor after its last.
                spans[chunk] = (
                    starts[:1] if chunk == first else starts,
                    stops[:, -1:] if chunk == first + stages - 1 else stops,
                )
                costs.append(self._cost(self._chunk_stages[chunk], spans, per_byte))
            found = cut.best_cut(
                costs, price[ends] / usual, None if widths is None else widths[ends]
            )
            bounds[first : first + stages + 1] = (ends.start + bound for bound in found)
        return bounds

    def _cost(self, stage: int, spans: Sequence[Span], per_byte: float) -> np.ndarray:
        estimator, device = self._estimator, self._devices[stage]
        own = [spans[chunk] for chunk in self._chunks[stage]]
        chunks, held = list(map(estimator.passes, own)), estimator.held(own)
        share, peak, frugal = self._fitting(stage, chunks, held)
        sends = sum(estimator.sent[start] + estimator.sent[stop] for start, stop in own)
        each = sum(_seconds(chunk) + share * chunk.recompute for chunk in chunks) + per_byte * sends
        seconds = (self._count * each + estimator.update_seconds(held)) / device.speed
        seconds = seconds * np.where(frugal, _FRUGAL_SLOWDOWN, 1)
        return np.where(peak <= device.memory, seconds, cut.TOO_LARGE * (peak / device.memory))

    def _fitting(
        self, stage: int, chunks: Sequence[ChunkCost], held: Held
    ) -> tuple[Number, Number, Number]:
        """The share to recompute, the peak, and whether the allocator must keep nothing.

        It is usually faster to recompute more, so that the allocator has room.
        """
        device = self._devices[stage]
        least = functools.partial(
            self._estimator.least_share, chunks, held, self._in_flight[stage], device
        )
        share, peak = least(AT_MOST_KEPT * (device.platform == "cpu"))
        if device.platform != "cpu" or not np.any(frugal := peak > device.memory):
            return share, peak, False
        lean_share, lean_peak = least()
        return np.where(frugal, lean_share, share), np.where(frugal, lean_peak, peak), frugal

    def strategy(self, bounds: Sequence[int], slices: int) -> Strategy:
        """Each stage recomputes as little as lets it fit. Its counts are those of the programs."""
        estimator, spans = self._estimator, list(itertools.pairwise(bounds))
        settings: dict[int, ChunkSettings] = {}
        costs: dict[tuple[Kind, int], float] = {}
        stages, steady, update = [], 0.0, 0.0
        for stage, (device, own) in enumerate(zip(self._devices, self._chunks, strict=True)):
            parts = [joined(estimator.parts[slice(*spans[chunk])]) for chunk in own]
            chunks = [estimator.passes(spans[chunk]) for chunk in own]
            held, in_flight = estimator.held([spans[c] for c in own]), self._in_flight[stage]
            needed, _, frugal = map(float, self._fitting(stage, chunks, held))
            shares, again, freed, freeable = zip(
                *(self._recomputing(part, min(needed / SHARE_TOLERANCE, 1)) for part in parts),
                strict=True,
            )
            peak = functools.partial(estimator.memory, chunks, held, in_flight, shares, device)
            keeps = device.platform == "cpu" and not frugal
            memory = peak(USUALLY_KEPT * keeps)
            hoisted = sum(part.hoisted_bytes for part in parts)
            if hoists := peak(AT_MOST_KEPT * keeps).total + hoisted <= device.memory:
                memory = memory._replace(weights=memory.weights + hoisted)
            each, speed = 0.0, device.speed / (_FRUGAL_SLOWDOWN if frugal else 1)
            for chunk, part, cost, share, extra in zip(
                own, parts, chunks, shares, again, strict=True
            ):
                own_slices = slices if chunk == len(spans) - 1 else 1
                rewritten = part.rewritten or share > 0 or own_slices > 1
                settings[chunk] = ChunkSettings(
                    rewritten, share, own_slices, bool(hoists), bool(frugal)
                )
                cost = cost._replace(input_grad=cost.input_grad + extra)
                times = self._pass_seconds(part, cost, spans[chunk])
                costs |= {(kind, chunk): time / speed for kind, time in times.items()}
                each += _seconds(cost)
            busy = sum(costs[kind, chunk] for kind in self._kinds for chunk in own)
            steady = max(steady, busy)
            own_update = estimator.update_seconds(held) / device.speed
            update = max(update, own_update + 2 * held.exchange / estimator.rates.link_bytes)
            memory = Memory._make(map(float, memory))
            recomputed = sum(freed) / sum(freeable) if sum(freeable) > 0 else 0.0
            seconds = float(self._count * busy + own_update)
            work = float(self._count * each + estimator.update_seconds(held))
            leaving = (c for c in own if self._chunk_stages[c + 1 :][:1] != (stage,))
            sent = (
                sum(estimator.sent[spans[c][1]] for c in leaving)
                * self._count
                * estimator.replicas
                * estimator.mean_scale
                / estimator.scale
            )
            stages.append(StageEstimate(device, memory, seconds, work, recomputed, float(sent)))
        seconds = max(stage.seconds for stage in stages)
        if estimator.profile.train:
            seconds = (
                self._makespan(costs, spans) + (self._count - self._simulated) * steady + update
            )
        busy = sum(stage.seconds for stage in stages) / len(stages)
        return Strategy(
            tuple(stop - start for start, stop in spans),
            self._chunk_stages,
            self._schedule,
            self._count,
            1,
            tuple(settings[chunk] for chunk in sorted(settings)),
            tuple(stages),
            float(seconds),
            float(1 - busy / seconds) if seconds else 0.0,
        )

    @functools.cached_property
    def _kinds(self) -> tuple[Kind, ...]:
        """The passes of a microbatch in the steady state."""
        if not self._estimator.profile.train:
            return (Kind.FORWARD,)
        actions = build(self._schedule, len(self._devices), self._simulated, len(self._chunks[0]))
        if any(action.kind is Kind.BACKWARD for action in actions.actions[0]):
            return Kind.FORWARD, Kind.BACKWARD
        return Kind.FORWARD, Kind.INPUT_GRAD, Kind.WEIGHT_GRAD

    def _recomputing(self, part: ChunkProfile, share: float) -> tuple[float, float, float, float]:
        """In whole blocks: the share, its seconds, the bytes freed, and those that could be."""
        chosen = blocks_to_recompute(part.blocks, share)
        useful = [block for block in part.blocks if block.freed_bytes > 0]
        optional = [(block, chosen.get(block.number, 0)) for block in useful if not block.forced]
        possible = sum(block.repeats * block.freed_bytes for block, _ in optional)
        return (
            sum(count * block.freed_bytes for block, count in optional) / (possible or 1),
            sum(count * self._estimator.seconds(block) for block, count in optional),
            sum(chosen.get(block.number, 0) * block.freed_bytes for block in useful),
            sum(block.repeats * block.freed_bytes for block in useful),
        )

    def _pass_seconds(self, part: ChunkProfile, cost: ChunkCost, span: Span) -> dict[Kind, float]:
        """With what it takes to launch each program, and to send and receive."""
        estimator = self._estimator
        launch = _LAUNCH_SECONDS + _OPERATION_SECONDS * part.operations
        moving = launch + estimator.sent[list(span)].sum() / estimator.rates.link_bytes / 2
        storing = cost.deferred / estimator.rates.bytes
        return {
            Kind.FORWARD: moving + cost.forward,
            Kind.BACKWARD: moving + launch + cost.input_grad + cost.weight_grad,
            Kind.INPUT_GRAD: moving + storing + cost.input_grad + launch * (cost.loops > 0),
            Kind.WEIGHT_GRAD: storing + cost.weight_grad + launch * (cost.loops == 0),
        }

    def _makespan(self, costs: dict[tuple[Kind, int], float], spans: Sequence[Span]) -> float:
        estimator = self._estimator
        chain = Partition.of([1] * len(spans), self._chunk_stages)
        sent = max(estimator.sent[start] for start, _ in spans)
        transfer = _MESSAGE_SECONDS + sent / estimator.rates.link_bytes
        plan = plan_step(chain, self._schedule, self._simulated)
        return simulate(plan, costs, transfer=transfer).makespan


def _seconds(cost: ChunkCost) -> np.ndarray:
    return cost.forward + cost.input_grad + cost.weight_grad


@functools.lru_cache(maxsize=128)
def _in_flight(schedule: str, stages: int, count: int, chunks: int) -> list[list[tuple[int, ...]]]:
    """By stage, the moments at which it may hold most.

    Each has the number of microbatches whose residuals each of its chunks holds, and then the
    number whose weight gradient each has put off.
    """
    found = []
    for actions in build(schedule, stages, count, chunks).actions:
        own = sorted({action.piece for action in actions})
        held, moments = [0] * (2 * len(own)), set()
        for kind, chunk, _ in actions:
            saved, deferred = own.index(chunk), len(own) + own.index(chunk)
            held[saved] += kind is Kind.FORWARD
            held[deferred] += kind is Kind.INPUT_GRAD
            moments.add(tuple(held))
            held[saved] -= kind in (Kind.BACKWARD, Kind.INPUT_GRAD)
            held[deferred] -= kind is Kind.WEIGHT_GRAD
        most: list[tuple[int, ...]] = []
        for moment in sorted(moments, reverse=True):
            if not any(all(map(int.__le__, moment, other)) for other in most):
                most.append(moment)
        found.append(most)
    return found
