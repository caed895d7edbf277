"""`pipeactor schedule`: draw one schedule, or compare them all."""

import argparse
import shutil
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from pipeactor import schedules
from pipeactor.observe import timeline
from pipeactor.schedules import Costs, Kind, Schedule, Simulation

HELP = "draw a schedule with its bubble and peak activations, or compare them all"

_LETTERS = {Kind.FORWARD: "F", Kind.BACKWARD: "B", Kind.INPUT_GRAD: "I", Kind.WEIGHT_GRAD: "W"}
_IDLE = "."
_PLAIN_WIDTH = 110


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", choices=schedules.NAMES, help="default: compare them all")
    add("-p", "--stages", type=int, default=4, help="default: %(default)s")
    add("-m", "--microbatches", type=int, default=8, help="default: %(default)s")
    add("--chunks", type=int, help="pieces per stage under interleaved (default: 2)")
    add(
        "--costs",
        type=float,
        nargs=3,
        default=Costs(),
        metavar=("F", "I", "W"),
        help="a stage's time for the forward, input gradient and weight gradient of one "
        "microbatch (default: 1 1 1)",
    )
    add("--transfer", type=float, default=0.0, help="the time of one hop (default: 0)")
    add("--svg", type=Path, metavar="FILE", help="draw into this file, not in the terminal")


def run(args: argparse.Namespace) -> int:
    costs = Costs(*args.costs)
    if not any(costs):
        raise ValueError("costs must not all be 0")
    results = []
    for name in [args.name] if args.name else schedules.NAMES:
        chunks = args.chunks if args.name or name == "interleaved" else None
        schedule = schedules.build(name, args.stages, args.microbatches, chunks)
        results.append((schedule, schedules.simulate(schedule, costs, transfer=args.transfer)))

    if args.svg:
        panels = [timeline.simulated_panel(_summary(*result), *result) for result in results]
        args.svg.write_text(timeline.draw(panels), encoding="utf-8")
    elif args.name:
        print(*_drawing(*results[0]), "", sep="\n")
    print(*_table(results), sep="\n")
    return 0


def _summary(schedule: Schedule, simulation: Simulation) -> str:
    return (
        f"{schedule.name}: makespan {simulation.makespan:g}, bubble {_bubble(simulation)}, "
        f"peak activations {max(simulation.peak_activations):g}"
    )


def _bubble(simulation: Simulation) -> str:
    """Leave out the rounding error of summed times, so that no bubble reads as 0."""
    negligible = simulation.bubble < 1e-9 * simulation.makespan
    return "0" if negligible else f"{simulation.bubble:g}"


def _table(results: list[tuple[Schedule, Simulation]]) -> Iterator[str]:
    yield f"{'schedule':12} {'makespan':>9} {'bubble':>8} {'idle':>6}  peak activations by stage"
    for schedule, simulation in results:
        peaks = " ".join(f"{round(peak, 2):g}" for peak in simulation.peak_activations)
        yield (
            f"{schedule.name:12} {simulation.makespan:9g} {_bubble(simulation):>8} "
            f"{simulation.idle_fraction:6.1%}  {peaks}"
        )


def _drawing(schedule: Schedule, simulation: Simulation) -> Iterator[str]:
    """One line per stage, wrapped into blocks that fit the terminal."""
    lines = _lines(schedule, simulation)
    margin = len(f"stage {schedule.stages - 1}")
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PLAIN_WIDTH
    room = max(columns - margin - 2, 20)
    start, length = 0, len(lines[0])
    while start < length:
        stop = _break(lines, start, start + room) if start + room < length else length
        for stage, line in enumerate(lines):
            yield f"{f'stage {stage}':{margin}}  {line[start:stop]}".rstrip()
        yield ""
        start = stop
    kinds = {action.kind for row in schedule.actions for action in row}
    legend = [f"{letter} {kind.value}" for kind, letter in _LETTERS.items() if kind in kinds]
    yield ", ".join([*legend, f"{_IDLE} idle"])
    pieces = "; a, b, ... are a stage's pieces" if schedule.pieces > schedule.stages else ""
    yield f"Numbers are microbatches{pieces}."


def _break(lines: list[str], start: int, limit: int) -> int:
    """Wrap between actions if that is possible nearby, and else at least between labels."""
    for column in range(limit, (start + limit) // 2, -1):
        if all(line[column - 1] in (" ", _IDLE) for line in lines):
            return column
    for column in range(limit, start, -1):
        if not any(line[column - 1 : column + 1].isalnum() for line in lines):
            return column
    return limit


def _lines(schedule: Schedule, simulation: Simulation) -> list[str]:
    """Actions that take no time are left out."""
    drawn = []
    for stage, row in enumerate(simulation.spans):
        for action, *times in row:
            # Rounding merges moments that differ only by the order of a sum.
            start, end = (round(time / simulation.makespan, 10) for time in times)
            if start < end:
                drawn.append((stage, _label(schedule, action), start, end))
    cell = 1 + max(len(label) for _, label, _, _ in drawn)
    columns = _columns([(start, end) for _, _, start, end in drawn], cell)
    lines = [""] * schedule.stages
    for stage, label, start, end in drawn:
        bar = label.ljust(columns[end] - columns[start] - 1, "-")
        lines[stage] = lines[stage].ljust(columns[start], _IDLE) + bar + " "
    return [line.ljust(max(columns.values()), _IDLE) for line in lines]


def _columns(spans: list[tuple[float, float]], cell: int) -> dict[float, int]:
    """Give each moment a column: to scale, but stretched so that every span has `cell` columns."""
    moments = sorted({moment for span in spans for moment in span})
    shortest = min(end - start for start, end in spans)
    # Without the second bound, one tiny cost would make the drawing endless.
    scale = cell / max(shortest, max(b - a for a, b in pairwise(moments)) / 4)
    latest_start = {end: start for start, end in sorted(spans)}
    columns = {moments[0]: 0}
    for before, moment in pairwise(moments):
        columns[moment] = columns[before] + max(round((moment - before) * scale), 1)
        if moment in latest_start:
            columns[moment] = max(columns[moment], columns[latest_start[moment]] + cell)
    return columns


def _label(schedule: Schedule, action: schedules.Action) -> str:
    label = f"{_LETTERS[action.kind]}{action.microbatch}"
    if schedule.pieces == schedule.stages:
        return label
    return label + chr(ord("a") + action.piece // schedule.stages % 26)
