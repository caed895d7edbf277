"""Benchmark pipeactor beside its peers.

Every contender runs in fresh processes on the same cores, one at a time. In training
they take several turns in each round. Tables give the median of the rounds, but those of the
"fastest" give the best. A lead above 1 means that pipeactor is that many times better than the
row's contender. A pipeline's share of ideal is its speed-up over its own framework on one core, as
a share of the most that its schedule allows.
The exit status is 1 if a contender fails, or computes another result than the rest.
"""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import baseline, report, runner
from benchmarks.launch import over_link
from benchmarks.machine import find_gpus
from benchmarks.plan import Comparison, Contender
from benchmarks.sections import TURNS, comparisons
from scripts import privileges

_LINK = "BENCHMARK_LINK"
"""Set once the program has started itself again behind the link."""


def make_parser() -> argparse.ArgumentParser:
    listing = [
        f"  {each.section}: " + ", ".join(c.name + "+" * c.extra for c in each.contenders)
        for each in comparisons()
    ]
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="\n".join(
            ["sections and contenders (+ only with --all or --contenders):", *listing]
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", help="default: all; `train` is the three that begin so")
    add("--contenders", metavar="NAMES", help="comma-separated, such as 'pipeactor*,jax-spmd'")
    add("--all", action="store_true", help="also run the contenders' other settings")
    add(
        "--baseline",
        metavar="REVISION",
        help="also run each pipeactor* on this git revision, as baseline*; "
        "to run only some of those, name them in --contenders",
    )
    add("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    add("--turns", type=int, default=TURNS, help=f"timed loops in a run (default: {TURNS})")
    add("--length", type=float, default=1.0, help="make each timed loop this many times longer")
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="also write every figure to this file, as it comes",
    )
    add("--link", type=int, metavar="MBIT", help="limit loopback to that many Mbit/s in all")
    add("--cpu", action="store_true", help="leave the GPUs unused")
    add("--tiny", action="store_true", help="tiny workloads, to check that everything runs")
    add("--timeout", type=float, default=600.0, help="seconds for one turn (default: 600)")
    return parser


def select(args: argparse.Namespace, exported: Path) -> list[Comparison]:
    def is_section(comparison: Comparison, name: str) -> bool:
        return fnmatchcase(comparison.section, "train-*" if name == "train" else name)

    def wanted(contender: Contender) -> bool:
        if patterns:
            return any(fnmatchcase(contender.name, pattern) for pattern in patterns)
        return args.all or not contender.extra

    chosen = comparisons(args.length, args.tiny, args.turns)
    for name in args.sections:
        if not any(is_section(each, name) for each in chosen):
            known = ", ".join(each.section for each in chosen)
            raise ValueError(f"there is no section {name!r}; choose from train, {known}")
    if args.sections:
        chosen = [each for each in chosen if any(is_section(each, n) for n in args.sections)]
    patterns = args.contenders.split(",") if args.contenders else []
    if args.baseline is not None:
        chosen = [baseline.with_baseline(each, exported) for each in chosen]
        if patterns and not any(pattern.startswith("baseline") for pattern in patterns):
            ours = (c for each in chosen for c in each.contenders if c.ours)
            patterns += {baseline.twin_name(c.name) for c in ours if wanted(c)}
    for pattern in patterns:
        if not any(fnmatchcase(c.name, pattern) for each in chosen for c in each.contenders):
            raise ValueError(f"no contender in these sections matches {pattern!r}; see --help")
    chosen = [replace(each, contenders=list(filter(wanted, each.contenders))) for each in chosen]
    return [each for each in chosen if each.contenders]


def main(exported: Path) -> int:
    parser = make_parser()
    args = parser.parse_intermixed_args()
    if sys.platform != "linux":
        parser.error("the benchmark pins processes to cores, which needs Linux")
    for name in ("rounds", "turns", "length", "timeout"):
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name} must be a positive number")
    if args.link is not None and os.environ.get(_LINK) != str(args.link):
        command = [*over_link(args.link), *sys.orig_argv]
        exported.rmdir()
        privileges.privileged(os.execvpe, command[0], command, os.environ | {_LINK: str(args.link)})
    gpus = [] if args.cpu else find_gpus()
    machine = report.describe_machine(gpus)
    if args.link is not None:
        machine["Mbit/s"] = args.link
    if args.baseline is not None:
        machine["baseline"] = args.baseline
    summaries: dict[str, report.Json] = {}

    def write_json() -> None:
        if args.json:
            everything = {"machine": machine, "sections": list(summaries.values())}
            args.json.write_text(json.dumps(everything, indent=1))

    try:
        chosen = select(args, exported)
        if args.baseline is not None:
            baseline.export(args.baseline, exported)
        write_json()  # a bad path should not wait for the first result
    except (ValueError, OSError) as error:
        parser.error(str(error))

    # Unwind on SIGTERM too, which ends the contender that is running.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)
    ok = True
    try:
        for outcome in runner.run(chosen, args.rounds, gpus, args.timeout):
            summary = summaries[outcome.comparison.title] = report.summarise(outcome)
            write_json()
            ok &= outcome.ok
            if outcome.finished:
                print("\n" + report.render(summary), flush=True)
    finally:
        for summary in summaries.values():
            if not summary["finished"]:
                print("\n" + report.render(summary), flush=True)
    return 0 if ok else 1


if __name__ == "__main__":
    privileges.drop()
    try:
        with tempfile.TemporaryDirectory(prefix="baseline") as folder:
            sys.exit(main(Path(folder)))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
