"""Measure how long training pauses for a save of 1 GiB, with and without `wait=False`.

Run it as `python -m benchmarks.saving`, on an idle machine. TMPDIR chooses the disk.
"""

import sys

from benchmarks import command_line, report, runner
from benchmarks.plan import Comparison, Contender, Metric
from scripts import privileges


def comparison(tiny: bool) -> Comparison:
    # A block of width 1024 has 32 MiB of weights, and twice as much of AdamW's state.
    size = {"blocks": 2, "width": 16} if tiny else {"blocks": 12, "width": 1024}
    workload = size | {"rows": 4, "microbatches": 1, "count": 3, "warmup": 1}
    contenders = [
        Contender(f"pipeactor-{name}", "save_pipeactor", {"wait": name == "waiting"})
        for name in ("waiting", "background")
    ]
    metrics = [Metric(name, "ms") for name in ("pause", "next step", "both done")]
    title = "A save of " + ("a tiny model" if tiny else "1,152 MiB")
    return Comparison("saving", title, workload, contenders, metrics, "share")


def main() -> None:
    args = command_line.parse("benchmarks.saving", __doc__, 1)
    *_, outcome = runner.run([comparison(args.tiny)], args.rounds, [], 600)
    print("\n" + report.render(report.summarise(outcome)))
    sys.exit(not outcome.ok)


if __name__ == "__main__":
    privileges.drop()
    main()
