"""Measure what `example=` gains, what a `Model` and tracing cost, and the bubble.

Run it as `python -m benchmarks.insight`, on an idle machine with two cores or accelerators.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import optax

import pipeactor as pa
from benchmarks import command_line
from benchmarks.jax_model import block, forward, squared_error
from benchmarks.measure import Laps, Settings
from benchmarks.pipeactor_model import increment_layers, residual_layers
from benchmarks.workloads import (
    LEARNING_RATE,
    STAGES,
    batch,
    block_weights,
    payload,
    request,
    size_label,
)
from pipeactor import schedules
from scripts import privileges

SMALL = Settings(blocks=8, width=64, rows=8, microbatches=16)
LARGE = Settings(blocks=8, width=512, rows=128, microbatches=16)


def trainer(workload: Settings, schedule: str = "1f1b") -> pa.Trainer:
    return pa.Trainer(
        residual_layers(workload),
        squared_error,
        optax.sgd(LEARNING_RATE),
        stages=STAGES,
        schedule=schedule,
        microbatches=workload.microbatches,
    )


async def cut(workload: Settings, rounds: int, scratch: Path) -> None:
    """Eleven layers, of which the first does ten times the work of each other one."""

    def tenfold(weights: Any, x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, _: (block(weights, x), None), x, length=10)[0]

    fns: list[Callable[..., Any]] = [tenfold, *[block] * 10]
    layers = [pa.Layer(fn, block_weights(i, workload.width)) for i, fn in enumerate(fns)]
    x = request(workload)
    for name, example in (("by count", None), ("by example", x)):
        async with pa.Pipeline(layers, stages=STAGES, example=example) as pipe:
            for _ in (laps := Laps(rounds, warmup=1)):
                await asyncio.gather(*(pipe(x) for _ in range(32)))
        counts = [len(worker.layers) for worker in pipe.workers]
        print(f"  {name:<11} {counts!s:<8} {laps.median_ms / 32:.2f} ms per call")


async def start(workload: Settings, rounds: int, scratch: Path) -> None:
    """Layers that are slow to compile and quick to run. Times are from before `start()`."""

    def tangle(weights: Any, x: jax.Array) -> jax.Array:
        for i in range(workload.width // 32):
            x = jnp.sort(jax.nn.softmax(x @ weights[: 8 + i, :8].T) @ weights[: 8 + i, :8])
        return x

    layers = [pa.Layer(tangle, block_weights(i, workload.width)[0]) for i in range(4)]
    x = request(workload)[:8, :8]
    variants = {
        "no example": ([2, 2], None),
        "example, fixed cut": ([2, 2], x),
        "example, balanced cut": (STAGES, x),
    }
    rows: dict[str, list[list[float]]] = {name: [] for name in variants}
    for _ in range(rounds):
        for name, (stages, example) in variants.items():
            began = time.perf_counter()
            async with pa.Pipeline(layers, stages=stages, example=example) as pipe:
                ready = time.perf_counter() - began
                await pipe(x)
                first = time.perf_counter() - began
                rows[name].append([ready, first, *(rank.compile_s for rank in await pipe.stats())])
    for name, figures in rows.items():
        ready, first, *compiling = map(median, zip(*figures, strict=True))
        each = " and ".join(f"{seconds:.2f}" for seconds in compiling)
        print(f"  {name:<22} ready {ready:.2f} s, first result {first:.2f} s, compiling {each} s")


async def whole(workload: Settings, rounds: int, scratch: Path) -> None:
    """The training step of a Model and of its blocks as layers, in turns, and the time to cut."""
    for name, size, count in (("small", SMALL, 50), ("large", workload, 2)):
        x, targets = batch(size)
        weights = [block_weights(i, size.width) for i in range(size.blocks)]
        forms: list[Any] = [[pa.Layer(block, w) for w in weights], pa.Model(forward, weights)]
        options = {"stages": STAGES, "microbatches": size.microbatches, "example": x}
        times: list[list[float]] = [[], []]
        async with contextlib.AsyncExitStack() as stack:
            made = (
                pa.Trainer(f, squared_error, optax.sgd(LEARNING_RATE), **options) for f in forms
            )
            trainers = [await stack.enter_async_context(each) for each in made]
            for turn in [0, 1] * rounds:
                for _ in (laps := Laps(count, warmup=1)):
                    await trainers[turn].step(x, targets)
                times[turn] += laps.seconds
        by_hand, cut_ms = (1000 * median(seconds) for seconds in times)
        print(
            f"  {name}  layers {by_hand:.2f} ms, Model {cut_ms:.2f} ms: {cut_ms / by_hand - 1:+.1%}"
        )
    for name, scan in (("unrolled", False), ("scanned", True)):
        for _ in (laps := Laps(rounds)):
            pa.explain(transformer(48, workload.width, scan), jnp.zeros((4, 128), int), stages=8)
        print(f"  cutting 48 blocks, {name}: {max(laps.seconds):.2f} s at most")


def transformer(blocks: int, width: int, scan: bool) -> pa.Model:
    """A decoder with a tied embedding."""

    def init(key: jax.Array) -> Any:
        def layer(key: jax.Array) -> Any:
            shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
            return list(map(jax.random.normal, jax.random.split(key, 4), shapes))

        keys = jax.random.split(key, blocks)
        layers = jax.vmap(layer)(keys) if scan else list(map(layer, keys))
        return jax.random.normal(key, (1000, width)), layers

    def fn(params: Any, ids: jax.Array) -> jax.Array:
        def layer(h: jax.Array, weights: Any) -> tuple[jax.Array, None]:
            qkv, out, up, down = weights
            heads = (jax.nn.standardize(h) @ qkv).reshape(*ids.shape, 3, 8, -1)
            q, k, v = jnp.unstack(heads, axis=2)
            h += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape) @ out
            return h + jax.nn.gelu(jax.nn.standardize(h) @ up) @ down, None

        table, layers = params
        if scan:
            return jax.lax.scan(layer, table[ids], layers)[0] @ table.T
        return functools.reduce(lambda h, w: layer(h, w)[0], layers, table[ids]) @ table.T

    return pa.Model(fn, init=init)


async def bubble(workload: Settings, rounds: int, scratch: Path) -> None:
    """The large training step. The simulator is given each action's measured mean time."""
    x, targets = batch(workload)
    for schedule in schedules.NAMES:
        async with trainer(workload, schedule) as model:
            for _ in range(2):
                await model.step(x, targets)
            async with model.trace(scratch / "trace.json"):
                for _ in range(rounds):
                    await model.step(x, targets)
        steps = json.loads((scratch / "trace.json").read_text())["otherData"]["bubbles"]
        measured, simulated, seconds = (
            median(step[name] for step in steps)
            for name in ("measured_bubble", "simulated_bubble", "measured_s")
        )
        print(
            f"  {schedule:<12} measured {measured:.1%}, simulated {simulated:.1%}, "
            f"in {1000 * seconds:.0f} ms of passes"
        )


async def tracing(workload: Settings, rounds: int, scratch: Path) -> None:
    """The training step, with tracing off and on in turns. Writing the file is not timed."""
    for name, size, count in (("small", SMALL, 100), ("large", workload, 2)):
        x, targets = batch(size)
        times: dict[bool, list[float]] = {False: [], True: []}
        async with trainer(size) as model:
            for on in [False, True] * rounds:
                async with model.trace(scratch / "trace.json") if on else contextlib.nullcontext():
                    for _ in (laps := Laps(count, warmup=1)):
                        await model.step(x, targets)
                times[on] += laps.seconds
        off_ms, on_ms = (1000 * median(times[on]) for on in (False, True))
        print(f"  {name}  off {off_ms:.2f} ms, on {on_ms:.2f} ms: {on_ms / off_ms - 1:+.1%}")


async def batching(workload: Settings, rounds: int, scratch: Path) -> None:
    """The chain with batching on and off, in turns: a lone call, and 8 in flight."""
    cases = list(itertools.product((1 << 10, 1 << 20), (1, 8)))
    # Two equal pipelines can differ by several percent for life, so each round starts new ones.
    measured = [await _on_and_off(cases, on_first=bool(turn % 2)) for turn in range(rounds)]
    for (size, callers), pairs in zip(cases, zip(*measured, strict=True), strict=True):
        changes = [on / off - 1 for on, off in pairs]
        print(
            f"  {size_label(size)}, {callers} in flight  "
            f"off {median(off for _, off in pairs):.3f} ms per call, on: {median(changes):+.1%} "
            f"({min(changes):+.1%} to {max(changes):+.1%})"
        )


async def _on_and_off(cases: list[tuple[int, int]], on_first: bool) -> list[tuple[float, ...]]:
    """For each size and number of callers, a call's milliseconds with batching and without."""
    on, off = (pa.Pipeline(increment_layers(), stages=2, max_batch=most) for most in (32, 1))
    results = []

    async def caller(pipe: pa.Pipeline, x: Any) -> None:
        for _ in range(10):
            await pipe(x)

    async with on if on_first else off, off if on_first else on:
        for size, callers in cases:
            x, times = payload(size), {on: [], off: []}
            for pipe in [on, off, off, on] * (64 // callers):
                for _ in (laps := Laps(1, warmup=0)):
                    await asyncio.gather(*(caller(pipe, x) for _ in range(callers)))
                times[pipe] += laps.seconds
            results.append(tuple(100 * median(times[pipe]) / callers for pipe in (on, off)))
    return results


def main() -> None:
    every = cut, start, whole, bubble, tracing, batching
    sections = {section.__name__: section for section in every}
    args = command_line.parse("benchmarks.insight", __doc__, 5, sections)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.sections or sections:
            print(f"{name}: {sections[name].__doc__}", flush=True)
            asyncio.run(sections[name](SMALL if args.tiny else LARGE, args.rounds, Path(scratch)))


if __name__ == "__main__":
    privileges.drop()
    main()
