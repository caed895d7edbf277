"""`pipeactor demo`: train a small transformer through a pipeline."""

import argparse
import asyncio
from pathlib import Path

from pipeactor import schedules
from pipeactor.core import checks

HELP = "train a small byte-level transformer across several processes, and print a sample"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--stages", type=int, default=2, help="default: %(default)s")
    add("--schedule", choices=schedules.NAMES, default="1f1b", help="default: %(default)s")
    add("--microbatches", type=int, default=8, help="default: %(default)s")
    add("--steps", type=int, default=300, help="in all, resumed ones too (default: %(default)s)")
    add("--text", type=Path, metavar="FILE", help="train on this file, not the built-in story")
    add("--encoding", help="the file's encoding, such as cp1251 (default: UTF-8)")
    add(
        "--checkpoint",
        type=Path,
        metavar="FOLDER",
        help="resume from this folder, and save there at the end, on Ctrl-C and on SIGTERM",
    )


def run(args: argparse.Namespace) -> int:
    # Imported here, so that the other commands and --help do not wait for Optax.
    from pipeactor.demo.run import run_demo
    from pipeactor.demo.text import built_in_text, read_text

    counts = {
        name: checks.integer(f"--{name}", getattr(args, name))
        for name in ("stages", "microbatches", "steps")
    }
    if args.encoding and not args.text:
        raise ValueError("--encoding describes the file of --text, which was not given")
    text = read_text(args.text, args.encoding) if args.text else built_in_text()
    folder = args.checkpoint and args.checkpoint.expanduser()
    return asyncio.run(run_demo(text, schedule=args.schedule, folder=folder, **counts))
