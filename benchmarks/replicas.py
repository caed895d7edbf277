"""Measure what replicas gain, and what `shard_optimizer` saves and costs.

Run it as `python -m benchmarks.replicas`, on an idle machine with two cores or more.
"""

import sys

from benchmarks import command_line, report, runner
from benchmarks.plan import Comparison, Contender, Metric
from scripts import privileges


def replicas(name: str, count: int, *, sharded: bool = False) -> Contender:
    options = {"replicas": count, "shard_optimizer": sharded}
    return Contender(f"pipeactor-{name}", "train_replicas", options)


def comparisons(tiny: bool) -> list[Comparison]:
    width, rows = (16, 2) if tiny else (512, 128)
    # A rank's heap grows for about three steps, which are slower by their page faults.
    large = {"blocks": 8, "width": width, "rows": rows, "microbatches": 16, "count": 4, "warmup": 3}
    large |= {"turns": 1}
    times = [Metric("step", "ms"), Metric("fastest step", "ms", best=True)]
    one_core = Contender("jax-one-core", "train_jax", {"whole_batch": False}, one_core=True)
    two = [replicas("replicas", 2), one_core]
    four = [replicas("whole", 4), replicas("sharded", 4, sharded=True)]
    adamw, size = large | {"adamw": True}, [Metric("largest state", "MiB")]
    return [
        Comparison("speed", "2 replicas of 1 stage, SGD", large | {"adamw": False}, two, times),
        Comparison("cost", "A step of 4 replicas, AdamW", adamw, four, times, "share"),
        Comparison(
            "state",
            "The state of 4 replicas, AdamW",
            adamw | {"count": 0},
            four,
            size,
            "share",
            True,
        ),
    ]


def main() -> None:
    names = [comparison.section for comparison in comparisons(False)]
    args = command_line.parse("benchmarks.replicas", __doc__, 3, names)
    chosen = [each for each in comparisons(args.tiny) if each.section in (args.sections or names)]
    outcomes = [each for each in runner.run(chosen, args.rounds, [], 600) if each.finished]
    for outcome in outcomes:
        print("\n" + report.render(report.summarise(outcome)))
    sys.exit(not all(outcome.ok for outcome in outcomes))


if __name__ == "__main__":
    privileges.drop()
    main()
