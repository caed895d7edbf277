"""Trains each architecture, prints the table, and fails if one is not as the docs promise."""

from __future__ import annotations

import argparse
import fnmatch
import sys
import traceback

from benchmarks.scoreboard import comparison, from_keras_hub, from_nnx, from_transformers
from benchmarks.scoreboard.subject import Architecture

_LIBRARIES = {
    "transformers": from_transformers.ARCHITECTURES,
    "keras-hub": from_keras_hub.ARCHITECTURES,
    "tunix": from_nnx.TUNIX,
    "mamba2-jax": from_nnx.MAMBA2_JAX,
}
ROWS = {f"{library}/{each.name}": each for library, own in _LIBRARIES.items() for each in own}
_COLUMNS = ("model", "kind", "step", "microbatches", "busiest stage", "error", "result")


def _cells(architecture: Architecture) -> tuple[str, ...]:
    """Those after the name and the kind. The last is "ok", or says what is wrong."""
    try:
        subject = architecture.build()
        expected = comparison.in_one_process(subject)
    except Exception:
        traceback.print_exc()
        return "", "", "", "", "fails in one process"
    try:
        score = comparison.score(subject, expected)
    except Exception:
        traceback.print_exc()
        return "", "", "", "", "fails"
    figures = str(score.microbatches), f"{score.busiest:.0%}", f"{score.error:.0e}"
    return score.step, *figures, score.fault(architecture.step) or "ok"


def _print(cells: tuple[str, ...]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/scoreboard", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="such as 'keras-hub/*' or '*/T5'")
    patterns = parser.parse_args().names
    for pattern in patterns:
        if not fnmatch.filter(ROWS, pattern):
            parser.error(f"no model matches {pattern!r}; there are {', '.join(ROWS)}")
    chosen = [name for name in ROWS if any(fnmatch.fnmatch(name, each) for each in patterns)]
    _print(_COLUMNS)
    print("|---" * len(_COLUMNS) + "|")
    passed = 0
    for name in chosen:
        _print((name, ROWS[name].kind, *(cells := _cells(ROWS[name]))))
        passed += cells[-1] == "ok"
    print(f"\n{passed} passed, {len(chosen) - passed} failed")
    return int(passed < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
