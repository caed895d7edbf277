"""Inject faults into a run, and compare each of its results with an undisturbed run's."""

from __future__ import annotations

import argparse
import asyncio
import logging
import os
import random
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

import pipeactor as pa
from scripts import privileges
from scripts.fault_harness import model
from scripts.fault_harness.injector import HEARTBEAT_SECONDS, Injector, is_running
from scripts.fault_harness.workload import Workload


@dataclass
class Findings:
    hangs: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)


async def disturb(
    workload: Workload, injector: Injector, args: argparse.Namespace, findings: Findings
) -> None:
    """A hang, or a loss that is final, ends the run."""
    fault = "the start"
    try:
        async with asyncio.timeout(None) as deadline, asyncio.TaskGroup() as tasks:
            tasks.create_task(workload.run(random.Random(args.seed)))
            for fault in tqdm(injector.plan(args.faults), unit="fault", disable=None):
                deadline.reschedule(asyncio.get_running_loop().time() + args.patience)
                await injector.inject(fault)
            deadline.reschedule(asyncio.get_running_loop().time() + args.patience)
            await injector.progress()
            workload.stopping = True
        await asyncio.wait_for(workload.observe("params"), args.patience)
    except* TimeoutError:
        doing = workload.current and workload.current.get_coro()
        findings.hangs.append(f"no progress for {args.patience:g} s around {fault!r}: {doing}")
    except* pa.PipelineError as errors:
        findings.wrong += [f"{type(error).__name__}: {error}" for error in errors.exceptions]


async def run(args: argparse.Namespace, folder: Path) -> int:
    began, findings = time.monotonic(), Findings()
    options = {"snapshot_every": 10, "heartbeat_timeout": HEARTBEAT_SECONDS}
    options |= {"min_stages": 1} if args.resize else {"restarts": 4 * args.faults}
    async with model.trainer(folder, args.stages, **options) as trainer:
        workload = Workload(trainer, folder, args.stages if args.resize else None)
        injector = Injector(workload, folder, random.Random(args.seed), 2 if args.resize else 1)
        logging.getLogger("pipeactor").addHandler(injector)
        await disturb(workload, injector, args, findings)
        injector.stages()
    left = [process.pid for process in injector.processes if is_running(process)]
    left += [process.pid for process in injector.stages() if process.pid not in left]

    (calm := folder / "undisturbed").mkdir()
    async with model.trainer(calm, args.stages) as reference:
        again = Workload(reference, calm)
        findings.wrong += await again.disagreements(workload.observations, exact=not args.resize)
    findings.wrong += workload.surprises

    kinds = ", ".join(f"{kind} {count}" for kind, count in sorted(injector.injected.items()))
    print(f"faults injected: {injector.injected.total()} ({kinds})")
    print(f"restarts: {injector.restarts}")
    print(f"times it went on with fewer stages: {injector.shrinks}; resizes: {workload.resizes}")
    print(f"results compared: {len(workload.observations)}, over {trainer.step_count} steps")
    print(f"hangs: {len(findings.hangs)}")
    print(f"wrong results: {len(findings.wrong)}")
    print(f"processes left: {len(left)}")
    print(f"seconds: {time.monotonic() - began:.0f}")
    for line in [*findings.hangs, *findings.wrong[:10], *(f"process {pid}" for pid in left)]:
        print(line, file=sys.stderr)
    return 1 if findings.hangs or findings.wrong or left else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=200, help="default: %(default)s")
    add("--seed", type=int, default=0, help="decides the faults and their delays (default: 0)")
    add("--stages", type=int, default=3, choices=range(1, 6), help="default: %(default)s")
    add("--patience", type=float, default=120, help="seconds that count as a hang (default: 120)")
    add("--resize", action="store_true", help="replace no stage: shrink, and resize back later")
    args = parser.parse_args()
    if args.faults < 1 or not args.patience > 0:
        parser.error("--faults and --patience must be positive")
    if args.resize and args.stages < 3:
        parser.error("--resize needs at least 3 stages")
    os.environ["JAX_LOGGING_LEVEL"] = "CRITICAL"  # or the stages log each injected exception
    with tempfile.TemporaryDirectory(prefix="pipeactor-faults-") as folder:
        return asyncio.run(run(args, Path(folder)))


if __name__ == "__main__":
    privileges.drop()
    sys.exit(main())
