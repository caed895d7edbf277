"""The command line of a benchmark that runs by itself."""

import argparse
from collections.abc import Collection


def parse(
    module: str, description: str | None, rounds: int, sections: Collection[str] = ()
) -> argparse.Namespace:
    """`--rounds`, `--tiny` and, if it has several, the chosen `sections`."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    if sections:
        parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)} (default: all)")
    parser.add_argument("--rounds", type=int, default=rounds, help="default: %(default)s")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    args = parser.parse_args()
    if sections and (unknown := set(args.sections) - set(sections)):
        parser.error(f"there is no section {min(unknown)!r}; choose from {', '.join(sections)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args
