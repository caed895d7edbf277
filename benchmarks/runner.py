"""Alternate the contenders over several rounds, and check that their answers agree."""

import json
import math
import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import groupby

from benchmarks.launch import ContenderFailed, launch, reason_to_skip
from benchmarks.measure import Result
from benchmarks.plan import Comparison


@dataclass
class Record:
    """One contender's rounds on one workload."""

    results: list[Result] = field(default_factory=list)
    skipped: str | None = None
    failed: str | None = None


@dataclass
class Outcome:
    comparison: Comparison
    records: dict[str, Record]
    disagreements: list[str]
    finished: bool = True

    @property
    def ok(self) -> bool:
        return not self.disagreements and not any(r.failed for r in self.records.values())


def run(
    comparisons: list[Comparison], rounds: int, gpus: list[str], timeout: float
) -> Iterator[Outcome]:
    """Every comparison's outcome so far, after each run and once more when it is finished."""
    # Neighbours with one workload share their runs, so nothing is measured twice.
    for _, group in groupby(comparisons, lambda c: json.dumps([c.workload, c.once, c.cpu_only])):
        yield from _run_together(list(group), rounds, gpus, timeout)


def _run_together(
    group: list[Comparison], rounds: int, gpus: list[str], timeout: float
) -> Iterator[Outcome]:
    first = group[0]
    gpus = [] if first.cpu_only else gpus
    contenders = list({c.name: c for each in group for c in each.contenders}.values())
    records = {c.name: Record(skipped=reason_to_skip(c, gpus)) for c in contenders}

    def outcomes(finished: bool) -> Iterator[Outcome]:
        for comparison in group:
            own = {c.name: records[c.name] for c in comparison.contenders}
            # GPUs multiply float32 matrices at lower precision.
            tolerance = max(comparison.tolerance, 5e-3 if gpus else 0)
            yield Outcome(comparison, own, disagreements(own, tolerance), finished)

    for number in range(1 if first.once else rounds):
        # Back and forth, so that a drift in the machine's speed favours nobody.
        order = reversed(contenders) if number % 2 else contenders
        runs = {
            each.name: launch(each, first.workload, gpus, timeout)
            for each in order
            if not (records[each.name].skipped or records[each.name].failed)
        }
        # A paused contender would keep its GPU's memory.
        for name, end in take_turns(runs, interleave=not gpus):
            if isinstance(end, Result):
                records[name].results.append(end)
                figures = ", ".join(f"{k} {v:.4g}" for k, v in end.metrics.items())
            else:
                records[name].failed, figures = str(end), "FAILED"
            print(f"{first.section}, round {number + 1}: {name}: {figures}", file=sys.stderr)
            yield from outcomes(finished=False)
    yield from outcomes(finished=True)


def take_turns(
    runs: dict[str, Generator[Result | None]], interleave: bool
) -> Iterator[tuple[str, Result | ContenderFailed]]:
    """How each run ends. Interleaved, they all meet the same slow and fast spells of a machine."""
    line = deque(runs)
    with ExitStack() as stack:
        for each in runs.values():
            stack.callback(each.close)
        while line:
            name = line.popleft()
            try:
                result = next(runs[name])
            except ContenderFailed as error:
                yield name, error
                continue
            if result is None:
                line.insert(len(line) if interleave else 0, name)
            else:
                yield name, result


def disagreements(records: dict[str, Record], tolerance: float) -> list[str]:
    answers = [(name, r.answer) for name, record in records.items() for r in record.results]
    problems = {}
    for name, answer in answers:
        reference_name, reference = answers[0]
        if len(answer) != len(reference) or not all(
            math.isfinite(a) and math.isclose(a, b, rel_tol=tolerance)
            for a, b in zip(answer, reference, strict=True)
        ):
            problems[name] = f"{name} computed {answer}, but {reference_name} computed {reference}"
    return list(problems.values())
