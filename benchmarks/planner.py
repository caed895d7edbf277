"""Check the planner's predictions and choices against what the stages really do.

Run it as `python -m benchmarks.planner`, on an idle machine. A peak is the most that a stage's
process has had resident since it began, less that of a stage which has only computed `x + 1`.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import psutil

import pipeactor as pa
from benchmarks import command_line
from benchmarks.machine import peak_mib
from benchmarks.planner_models import LLAMA_70B, OPTIMIZER, WORKLOADS, Workload, llama
from pipeactor import blocking
from scripts import privileges

MIB = 1 << 20
MODELS = [name for name in WORKLOADS if name != "tiny"]
BY_HAND = [
    {"schedule": "1f1b", "microbatches": 4},
    {"schedule": "1f1b", "microbatches": 8},
    {"schedule": "zb-h1", "microbatches": 16},
    {"schedule": "zb-v", "microbatches": 8},
    {"schedule": "1f1b", "microbatches": 16, "remat": True},
]


class Run(NamedTuple):
    """`time` is relative to another plan's, `loss` is the second, and the lists are by stage."""

    time: float
    measured: list[float]
    predicted: list[float]
    loss: float


def model_of(work: Workload, remat: bool = False) -> pa.Model:
    return pa.Model(work.predict, init=work.init, remat=remat)


def explain(work: Workload, stages: int, **options: Any) -> Any:
    options |= {"loss": work.loss, "optimizer": OPTIMIZER, "example_targets": work.targets}
    return pa.explain(model_of(work), work.x, stages, **options)


def least_mib(work: Workload, stages: int) -> int:
    try:
        explain(work, stages, memory=1)
    except ValueError as error:
        return int(re.findall(r"memory='(\d+)MiB'", str(error))[0])
    raise AssertionError("a budget of one byte has been accepted")


def trainer_of(work: Workload, stages: int = 2, remat: bool = False, **options: Any) -> Any:
    options |= {"stages": stages, "example": work.x, "example_targets": work.targets}
    return blocking.Trainer(model_of(work, remat), work.loss, OPTIMIZER, **options)


@functools.cache
def idle_mib() -> float:
    with blocking.Pipeline([pa.Layer(lambda _, x: x + 1)] * 2, stages=2) as pipe:
        pipe(np.ones(2))
        return min(peak_mib(worker.pid) for worker in pipe.workers)


def timed_step(trainer: Any, work: Workload) -> tuple[float, float]:
    started = time.perf_counter()
    loss = trainer.step(work.x, work.targets).loss
    return time.perf_counter() - started, loss


def in_turns(trainers: list[Any], work: Workload, steps: int) -> list[Run]:
    """Their steps alternate, since a machine's speed drifts. Times are relative to the first's.

    A step returns while its update is still running, so the next one pays for that, as in a run.
    """
    turns = [[timed_step(each, work) for each in trainers] for _ in range(steps + 1)]
    seconds, losses = np.array(turns[1:]).T
    means = seconds.mean(1)
    return [
        outcome(*each) for each in zip(trainers, means, means / means[0], losses[:, 0], strict=True)
    ]


def outcome(trainer: Any, seconds: float, relative: float, loss: float) -> Run:
    plan = trainer.plan
    measured = [peak_mib(worker.pid) - idle_mib() for worker in trainer.workers]
    predicted = [stage.peak_bytes / MIB for stage in plan.stages]
    shares = "/".join(f"{stage.recomputed:.0%}" for stage in plan.stages)
    name = f"{plan.schedule} x{plan.microbatches}, {shares} again, {plan.loss_slices} slices"
    sizes = (" ".join(f"{size:.0f}" for size in each) for each in (measured, predicted))
    peak = f"measured {next(sizes)}, predicted {next(sizes)} MiB"
    print(f"  {name}: {seconds:.2f} s, {relative:.2f} of the first; {peak}", flush=True)
    return Run(relative, measured, predicted, loss)


def budgets(name: str, work: Workload, steps: int) -> bool:
    """The planner at three budgets, beside plans that are set by hand."""
    rows = len(jax.tree.leaves(work.x)[0])
    least, roomy = least_mib(work, 2), max(s.peak_bytes for s in explain(work, 2).stages) / MIB
    limits = [max(round(each), least) for each in (1.75 * roomy, math.sqrt(least * roomy), least)]
    grid = (each | {"microbatches": min(each["microbatches"], rows)} for each in BY_HAND)
    others = [{"memory": limit * MIB} for limit in limits[1:]]
    others += {str(each): each | {"memory": "1TiB", "stack": 1} for each in grid}.values()
    print(f"{name}, at {limits} MiB and by hand", flush=True)
    with trainer_of(work, memory=limits[0] * MIB) as first:
        runs = in_turns([first], work, 1)
        each_mib = sum(runs[0].measured) + 2 * idle_mib()
        at_once = max(1, int(0.9 * psutil.virtual_memory().available / MIB / each_mib))
        for start in range(0, len(others), at_once):
            with contextlib.ExitStack() as stack:
                group = [
                    stack.enter_context(trainer_of(work, **options))
                    for options in others[start : start + at_once]
                ]
                again, *new = in_turns([first, *group], work, steps)
            runs = [again._replace(loss=runs[0].loss), *runs[1:], *new]
    for limit, ours in zip(limits, runs, strict=False):
        ratios = [p / m for p, m in zip(ours.predicted, ours.measured, strict=True)]
        fitting = [each.time for each in runs[len(limits) :] if max(each.measured) <= limit]
        against = f"{ours.time / min(fitting):.2f}" if fitting else "none fits"
        print(
            f"| {name} | {limit} | {max(ours.measured):.0f} | {min(ratios):.2f} to "
            f"{max(ratios):.2f} | {against} |",
            flush=True,
        )
    return all(math.isclose(each.loss, runs[0].loss, rel_tol=1e-4) for each in runs)


def balance(name: str, steps: int) -> bool:
    """Alone, since in turns a stage shares its core with another plan's update."""
    with trainer_of(work := WORKLOADS[name]()) as trainer:
        readings = []
        for count in (2, steps):
            losses = [timed_step(trainer, work)[1] for _ in range(count)]
            readings.append(np.array([rank.busy_s for rank in trainer.stats()]))
    busy = readings[1] - readings[0]
    print(f"{name}: the busier stage works {busy.max() / busy.min():.2f} times as long")
    return bool(np.isfinite(losses).all())


def one_process(name: str, steps: int) -> tuple[float, float]:
    """What plain JAX adds to an idle process, in MiB, and its last loss."""
    jax.jit(lambda x: x + 1)(np.ones(2)).block_until_ready()
    work, idle = WORKLOADS[name](), peak_mib(os.getpid())

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, x: Any, targets: Any) -> Any:
        loss, grads = jax.value_and_grad(lambda p: work.loss(work.predict(p, x), targets))(params)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = work.init(jax.random.key(0))  # as the stages call it; `jit` would round otherwise
    state = OPTIMIZER.init(params)
    for _ in range(steps):
        params, state, loss = jax.block_until_ready(step(params, state, work.x, work.targets))
    return peak_mib(os.getpid()) - idle, float(loss)


def in_a_new_process(fn: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def least(name: str, steps: int) -> bool:
    work = WORKLOADS[name]()
    print(f"{name} on 4 stages at the least budget, {(limit := least_mib(work, 4))} MiB")
    with trainer_of(work, 4, memory=limit * MIB) as trainer:
        (ours,) = in_turns([trainer], work, steps)
    theirs, loss = in_a_new_process(one_process, name, 2)
    print(f"  one process with remat: {theirs:.0f} MiB; share {max(ours.measured) / theirs:.1%}")
    return math.isclose(ours.loss, loss, rel_tol=1e-4)


@contextlib.contextmanager
def half_a_core(pid: int) -> Iterator[None]:
    """A busy loop shares the cores of that process."""
    with subprocess.Popen([sys.executable, "-c", "for _ in range(10**11): pass"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, os.sched_getaffinity(pid))
            yield
        finally:
            rival.kill()


def speeds(name: str, steps: int) -> bool:
    """Each timed step follows one of its own plan, and not another's update on the slow core."""
    work = WORKLOADS[name]()
    with trainer_of(work) as even, trainer_of(work, speeds=[1, 0.5]) as told:
        with half_a_core(even.workers[1].pid):
            pairs = [[timed_step(t, work) for t in (even, even, told, told)] for _ in range(steps)]
        suggested = even.stats().speeds
    turns = [each[1::2] for each in pairs]
    before, after = np.mean(turns, axis=0)[:, 0]
    print(f"{name} with half a core for stage 1: {before:.2f} s, and stats() suggests {suggested}")
    print(f"  with speeds=[1, 0.5]: {after:.2f} s, which is {before / after:.2f} times as fast")
    return math.isclose(turns[-1][0][1], turns[-1][1][1], rel_tol=1e-4)


def plan_70b(scan: bool) -> tuple[float, float, int]:
    started = time.perf_counter()
    plan = explain(llama(LLAMA_70B, 128, 4096, tied=False, scan=scan), 16, memory="120GiB")
    weights = sum(stage.param_bytes for stage in plan.stages)
    return time.perf_counter() - started, peak_mib(os.getpid()), weights // 4


def large() -> bool:
    for scan in (True, False):
        seconds, mib, count = in_a_new_process(plan_70b, scan)
        form = "scanned" if scan else "unrolled"
        print(f"{count / 1e9:.1f} billion parameters, {form}: {seconds:.1f} s and {mib:.0f} MiB")
    return True


def main() -> None:
    names = [*MODELS, "balance", "least", "speeds", "70b"]
    args = command_line.parse("benchmarks.planner", __doc__, 8, names)

    def pick(name: str) -> str:
        return "tiny" if args.tiny else name

    sections = {n: lambda n=n: budgets(n, WORKLOADS[pick(n)](), args.rounds) for n in MODELS}
    sections["balance"] = lambda: balance(pick("vocabulary"), args.rounds)
    sections["least"] = lambda: least(pick("smollm2-short"), args.rounds)
    sections["speeds"] = lambda: speeds(pick("experts"), args.rounds)
    sections["70b"] = large
    print("| model | budget | peak | predicted / peak | time / best by hand |")
    if wrong := [name for name in args.sections or names if not sections[name]()]:
        sys.exit(f"the plans computed different losses in {', '.join(wrong)}")


if __name__ == "__main__":
    privileges.drop()
    main()
