"""Runs seeds until enough faults have been injected, and reports what went wrong."""

import argparse
import itertools
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from scripts.simulation import scenario

_SEEDS_PER_ROUND = 40


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="the first (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="default: one per core")
    args = parser.parse_args()
    started, seeds = time.monotonic(), itertools.count(args.seed)
    faults: Counter[tuple[str, str, bool]] = Counter()
    runs = steps = failed = 0
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        while (missing := args.faults - faults.total()) > 0 and not failed:
            batch = list(itertools.islice(seeds, min(_SEEDS_PER_ROUND, 1 + missing // 12)))
            for seed, outcome in zip(batch, pool.map(scenario.run, batch), strict=True):
                faults += outcome.faults
                runs, steps = runs + 1, steps + outcome.steps
                if outcome.violations:
                    failed += 1
                    print(f"seed {seed}: {outcome.violations[0]}")
    kinds = Counter(kind for kind, _, _ in faults.elements())
    print(f"faults: {faults.total()} ({', '.join(f'{k} {n}' for k, n in sorted(kinds.items()))})")
    print(f"during a recovery: {sum(n for (*_, during), n in faults.items() if during)}")
    print(f"points struck: {len({point for _, point, _ in faults})}")
    print(f"runs: {runs}, with {steps} steps, in {time.monotonic() - started:.0f} s")
    print(f"runs that broke the promise: {failed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
