"""The `pipeactor` command.

Each subcommand is a module of this package, named after it and listed in `COMMANDS`, with
`HELP: str`, `add_arguments(parser) -> None` and `run(args) -> int`. Until `run`, they import
only the standard library, so that `--help` and `doctor` work when a dependency does not.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from pipeactor.cli import demo, doctor, schedule, serve
from pipeactor.errors import PipelineError
from pipeactor.version import __version__

COMMANDS = (serve, demo, schedule, doctor)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status."""
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:  # argparse has printed the help, the version or a usage error.
        return int(stop.code or 0)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Without this the flush at exit would fail again.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError, PipelineError) as error:
        print(f"pipeactor {args.command}: error: {_one_line(error)}", file=sys.stderr)
        return 1
    except ImportError as error:
        advice = "`pipeactor doctor` says what to install"
        print(f"pipeactor {args.command}: error: {_one_line(error)}; {advice}", file=sys.stderr)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pipeactor", description="Pipeline-parallel training and inference for JAX."
    )
    parser.add_argument("--version", action="version", version=f"pipeactor {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=command.HELP, description=command.HELP)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _one_line(error: Exception) -> str:
    """Keep the first and last lines: a remote traceback or stderr ends with its cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if len(lines) > 1 and not lines[0].endswith(lines[-1]):
        return f"{lines[0]} ... {lines[-1]}"
    return lines[0] if lines else type(error).__name__
