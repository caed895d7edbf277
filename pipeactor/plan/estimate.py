"""A stage's time and peak memory, for any run of a model's parts.

A run is given by its two ends. They may be arrays, and then every run is estimated at once.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeactor.plan import host_memory
from pipeactor.plan.profile import ChunkProfile, Device, ModelProfile, RematBlock

Number = Any
"""A float, or an array of them."""
Span = tuple[Number, Number]


class Rates(NamedTuple):
    """What a nominal device does in a second, and the size of its cache.

    They serve to compare plans, and not to predict.
    """

    flops: float
    bytes: float
    link_bytes: float
    cache_bytes: float = math.inf

    @staticmethod
    def of(device: Device) -> Rates:
        if device.platform == "cpu":
            return Rates(5e10 * device.mesh_size, 1e10, 1e9, 4 << 20)
        return Rates(5e13 * device.mesh_size, 2e12, 1e10)


_WEIGHT_TRAFFIC = 3  # weights come from main memory, and a product first packs them
_GRADIENT_TRAFFIC = 5  # a gradient is written, and then added to its accumulator
_UPDATE_TRAFFIC = 3
_MESSAGES_HELD = 3  # on each edge: one that is arriving, one in use, and a gradient
_TIES_FOLLOWED = 8
_SLOWER_PER_DOUBLING, _MOST_DOUBLINGS = 0.06, 3  # of an operation's arrays, beyond the cache

_GONE_BY_THEN = 0.6  # of an operation's scratch, when its weight's gradient is made
_ALSO_SAVED = 0.6  # of what a weight gradient keeps
_FRAGMENTATION = 0.02


class ChunkCost(NamedTuple):
    """One microbatch in one chunk: seconds on the nominal device, and bytes.

    `recompute` is the time of all the blocks that may be recomputed, which frees `freeable`.
    """

    forward: Number
    input_grad: Number
    weight_grad: Number
    recompute: Number
    saved: Number
    freeable: Number
    deferred: Number
    loop_bytes: Number
    batch: Number
    loops: Number
    code: Number
    scratch: Number
    weight_scratch: Number
    loop_code: Number
    block: Number
    forced_block: Number
    buffers: Number = 0.0


class Held(NamedTuple):
    """The bytes that a stage holds for its weights, and needs for a moment to `exchange` them.

    `largest` is what it needs to make or to update its largest array.
    """

    weights: Number
    gradients: Number
    optimizer: Number
    updated: Number
    exchange: Number
    largest: Number


class Memory(NamedTuple):
    """A stage's peak on each of its devices, by kind."""

    weights: Number
    gradients: Number
    optimizer: Number
    activations: Number
    scratch: Number
    buffers: Number
    runtime: Number

    @property
    def total(self) -> Number:
        return sum(self)


_LARGEST = slice(ChunkCost._fields.index("scratch"), ChunkCost._fields.index("buffers"))


class Estimator:
    """Estimates for microbatches that have `scale` times the rows of the profile.

    Args:
        mean_scale: If they differ in size, that of their mean. `scale` is then the largest's.
        slices: In how many the head and the loss run.
    """

    def __init__(
        self,
        profile: ModelProfile,
        rates: Rates,
        scale: float = 1.0,
        mean_scale: float = 1.0,
        slices: int = 1,
        replicas: int = 1,
        shard_optimizer: bool = False,
    ) -> None:
        self.profile, self.rates, self.scale, self.mean_scale = profile, rates, scale, mean_scale
        self.replicas, self._optimizer_share = replicas, 1 / replicas if shard_optimizer else 1
        self.parts = [*profile.parts[:-1], profile.parts[-1].with_tail(slices)]
        self._kernels = len(frozenset().union(*(part.kernels for part in self.parts)))
        table = np.array([self._passes(part)[:-1] for part in self.parts], float).T
        self._sums = _prefix_sums(table[: _LARGEST.start])
        self._largest = list(map(_range_maxima, table[_LARGEST]))
        self.sent = scale * np.array([0, *(part.sent_bytes for part in self.parts[:-1]), 0], float)
        own, largest = np.zeros((3, len(self.parts))), np.zeros(len(self.parts))
        tied: dict[tuple[int, ...], np.ndarray] = defaultdict(lambda: np.zeros(3))
        stacks: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(self.parts)))
        for *sizes, readers, stack in profile.weights:
            own[:, readers[-1]] += sizes
            # Making a leaf takes two more like it, and its update a copy of its optimizer state.
            working = max(2 * sizes[0], *sizes)
            largest[list(readers)] = np.maximum(largest[list(readers)], working)
            if stack is not None:
                stacks[stack][readers[0]] += working
            if len(readers) > 1:
                tied[readers] += sizes
        self._owned, self._largest_weight = _prefix_sums(own), _range_maxima(largest)
        for rows in {tuple(each) for each in stacks.values()}:
            sums = np.cumsum([0, *rows])
            np.maximum(self._largest_weight, sums - sums[:, None], out=self._largest_weight)
        self.ties = sorted(tied.items(), key=lambda tie: -tie[1][0] * (tie[0][-1] - tie[0][0]))

    def seconds(self, work: RematBlock | ChunkProfile) -> float:
        """Of a forward pass."""
        rates = self.rates
        own = work.flops / rates.flops + work.moved_bytes / rates.bytes
        return self.mean_scale * own + _WEIGHT_TRAFFIC * work.read_bytes / rates.bytes

    @functools.cached_property
    def cache_slowdown(self) -> float:
        """How many times longer the passes take, since their arrays do not stay in the cache."""
        scratch, work = np.array([(p.scratch_bytes, self.seconds(p)) for p in self.parts]).T
        doublings = np.log2(np.maximum(self.scale * scratch / self.rates.cache_bytes, 1))
        slowed = work @ np.minimum(doublings, _MOST_DOUBLINGS) / (work.sum() or 1)
        return float(1 + _SLOWER_PER_DOUBLING * slowed)

    def _passes(self, part: ChunkProfile) -> ChunkCost:
        rates, scale = self.rates, self.scale
        forced = [block for block in part.blocks if block.forced]
        optional = [block for block in part.blocks if not block.forced and block.freed_bytes > 0]

        def seconds(blocks: list[RematBlock]) -> float:
            return sum(block.repeats * self.seconds(block) for block in blocks)

        def freed(blocks: list[RematBlock]) -> float:
            return scale * sum(block.repeats * block.freed_bytes for block in blocks)

        def inner(blocks: list[RematBlock]) -> float:
            return scale * max((block.inner_bytes for block in blocks), default=0)

        flops = part.backward_flops - part.weight_flops
        backward = ChunkProfile(
            flops, part.backward_bytes, read_bytes=part.read_bytes * (flops > 0)
        )
        written = _GRADIENT_TRAFFIC * part.gradient_bytes / rates.bytes
        return ChunkCost(
            forward=self.seconds(part) + self.mean_scale * part.measured_seconds,
            input_grad=self.seconds(backward) + seconds(forced),
            weight_grad=self.mean_scale * part.weight_flops / rates.flops + written,
            recompute=seconds(optional),
            saved=scale * part.saved_bytes - freed(forced),
            freeable=freed(optional),
            deferred=scale * part.deferred_bytes,
            loop_bytes=part.loop_bytes,
            batch=part.batch_bytes,
            loops=part.loops,
            code=part.code,
            scratch=scale * part.scratch_bytes,
            weight_scratch=part.weight_scratch_bytes,
            loop_code=part.loop_code,
            block=inner([*optional, *forced]),
            forced_block=inner(forced),
        )

    def passes(self, span: Span) -> ChunkCost:
        start, stop = span
        sums = (each[stop] - each[start] for each in self._sums)
        buffers = _MESSAGES_HELD * (self.sent[start] + self.sent[stop])
        found = ChunkCost._make([*sums, *(each[start, stop] for each in self._largest), buffers])
        waits = found.loops == 0
        return found._replace(
            input_grad=found.input_grad + found.weight_grad * ~waits,
            weight_grad=found.weight_grad * waits,
            deferred=found.deferred * waits,
        )

    def held(self, spans: Sequence[Span]) -> Held:
        """For many runs at once, it looks only at the largest of the tied weights."""
        weights, gradients, optimizer = (
            sum(each[stop] - each[start] for start, stop in spans) for each in self._owned
        )
        updated, exchange = weights * (gradients > 0) + gradients + optimizer, 0.0
        is_one = all(np.ndim(end) == 0 for span in spans for end in span)
        for readers, (nbytes, gradient_bytes, _) in self.ties[: None if is_one else _TIES_FOLLOWED]:
            count = sum(np.searchsorted(readers, b) - np.searchsorted(readers, a) for a, b in spans)
            owns = sum((a <= readers[-1]) & (readers[-1] < b) for a, b in spans)
            copies = (count > 0) & (owns == 0)
            weights, gradients = weights + nbytes * copies, gradients + gradient_bytes * copies
            exchange = exchange + gradient_bytes * ((count > 0) & (count < len(readers)))
        largest = functools.reduce(np.maximum, (self._largest_weight[span] for span in spans))
        return Held(
            weights, gradients, optimizer * self._optimizer_share, updated, exchange, largest
        )

    def update_seconds(self, held: Held) -> Number:
        return _UPDATE_TRAFFIC * held.updated / self.rates.bytes * self.profile.train

    def memory(
        self,
        chunks: Sequence[ChunkCost],
        held: Held,
        in_flight: Sequence[Sequence[int]],
        shares: Sequence[Number],
        device: Device,
        kept_free: float = 0.0,
    ) -> Memory:
        """The peak if each chunk recomputes its share, under the counts that `in_flight` gives.

        `kept_free` is the share of what the passes allocate that a CPU's allocator keeps besides.
        With `USUALLY_KEPT` it gives the likely peak, and otherwise a bound.
        """
        likely = kept_free == host_memory.USUALLY_KEPT
        kept = [
            each.saved - share * each.freeable for each, share in zip(chunks, shares, strict=True)
        ]
        sizes = [*kept, *(each.deferred for each in chunks)]
        activations = _largest(
            sum(count * size for count, size in zip(counts, sizes, strict=True) if count)
            - (_in_both(counts, sizes) if likely else 0)
            for counts in in_flight
        )
        scratch = _largest(
            each.scratch + each.weight_scratch + each.loop_bytes
            - likely * np.minimum(_GONE_BY_THEN * each.scratch, each.weight_scratch)
            + np.where(share > 0, each.block, each.forced_block)
            for each, share in zip(chunks, shares, strict=True)
        )  # fmt: skip
        buffers = sum(each.buffers + each.batch for each in chunks)
        # The activations are gone by the update, and nothing but the weights is there at the start.
        on_host = device.platform == "cpu"
        update = (
            held.exchange
            + held.largest * (held.gradients > 0)
            + held.gradients * (self.replicas > 1)
        )
        loading = held.weights if self.profile.given and on_host else held.largest
        between = np.maximum(update, loading - held.gradients - held.optimizer)
        passing = activations + scratch + buffers
        runtime = _FRAGMENTATION * (held.weights + held.gradients + held.optimizer + passing)
        exchange = np.maximum(between - passing, 0)
        if on_host:
            code = []
            for each, share in zip(chunks, shares, strict=True):
                again = np.maximum(share, each.forced_block > 0)
                # A bound is the same for every share above zero, which keeps the peak convex.
                # Where the allocator keeps nothing, trimming could not make up for an error.
                again = again if likely else np.where(again > 0, 1, 0.5 if kept_free else 1)
                code.append(host_memory.operations(each.code, each.loop_code, again, self._kernels))
            unused = host_memory.kept(kept_free, passing, scratch, between)
            arrays = (1 + _FRAGMENTATION) * passing + exchange
            runtime = runtime + host_memory.overhead(code, arrays, unused, device.mesh_size)
        buffers = buffers + exchange
        return Memory(*held[:3], activations, scratch, buffers, runtime)

    def least_share(
        self,
        chunks: Sequence[ChunkCost],
        held: Held,
        in_flight: Sequence[Sequence[int]],
        device: Device,
        kept_free: float = 0.0,
    ) -> tuple[Number, Number]:
        """The share to recompute so as to fit, or to come nearest; and the peak with that share."""

        def peak(share: float) -> Number:
            shares = [share] * len(chunks)
            return self.memory(chunks, held, in_flight, shares, device, kept_free).total

        if np.all((kept := peak(0.0)) <= device.memory):
            return np.zeros_like(kept), kept
        # The peak is convex in the share, so it lies below the line between these two.
        begun, least = peak(math.ulp(0.0)), peak(1.0)
        needed = np.clip((begun - device.memory) / np.maximum(begun - least, 1), 1e-9, 1)
        helps = (kept > device.memory) & (least < kept)
        return needed * helps, np.where(helps, np.maximum(least, device.memory), kept)


def _in_both(counts: Sequence[int], sizes: Sequence[Number]) -> Number:
    """What counts twice during an input gradient: as a residual, and as kept for later."""
    half = len(counts) // 2
    pairs = (i for i in range(half) if counts[i] and counts[half + i])
    return _largest([0, *(np.minimum(sizes[i], _ALSO_SAVED * sizes[half + i]) for i in pairs)])


def _largest(numbers: Any) -> Number:
    return functools.reduce(np.maximum, numbers)


def _prefix_sums(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows.cumsum(axis=1), ((0, 0), (1, 0)))


def _range_maxima(values: np.ndarray) -> np.ndarray:
    """At `[i, j]`, the largest of `values[i:j]`."""
    later = np.triu(np.broadcast_to(values, (len(values), len(values))))
    return np.pad(np.maximum.accumulate(later, axis=1), ((0, 1), (1, 0)))
