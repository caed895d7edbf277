"""The command line of `python -m pipeactor.stage`."""

from __future__ import annotations

import argparse
import asyncio
import faulthandler
import gc
import io
import json
import logging
import os
import select
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

from pipeactor.launch.output import Echo
from pipeactor.stage.server import RankServer
from pipeactor.transport.sockets import addresses, descriptors, token
from pipeactor.transport.sockets.auth import SocketAuth

DEFAULT_COORDINATOR = "127.0.0.1:7700"
_RANK_VARIABLES = ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "RANK")
_SILENT_WAIT_SECONDS = 2.0


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m pipeactor.stage",
        description="Serve one rank for a program that uses pipeactor.External.",
    )
    parser.add_argument("--rank", type=int, help=f"default: {', '.join(_RANK_VARIABLES)}")
    parser.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        default=os.environ.get("PIPEACTOR_COORDINATOR") or DEFAULT_COORDINATOR,
        help=f"where the program listens; default: PIPEACTOR_COORDINATOR, {DEFAULT_COORDINATOR}",
    )
    parser.add_argument(
        "--host",
        metavar="ADDRESS",
        help="the address to listen on; default: the one that routes to the coordinator",
    )
    # Given by a launcher that is this process's parent, and captures its output.
    parser.add_argument("--parent", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--tied", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.rank is None:
        name = next(filter(os.environ.get, _RANK_VARIABLES), None)
        if name is None:
            parser.error(f"give --rank, or set one of {', '.join(_RANK_VARIABLES)}")
        if not os.environ[name].strip().isdecimal():
            parser.error(f"{name}={os.environ[name]} is not a rank; give --rank")
        args.rank = int(os.environ[name])
    if not 0 <= args.rank < 2**31:
        parser.error(f"--rank {args.rank} is out of range: ranks are numbered from 0")
    return args


def find_auth(args: argparse.Namespace) -> tuple[SocketAuth, str]:
    """How to listen, and the coordinator's ZeroMQ address."""
    if args.coordinator.startswith("ipc://"):
        folder = os.path.dirname(args.coordinator.removeprefix("ipc://"))
        return SocketAuth(token.find(None), folder=folder), args.coordinator
    name, port = addresses.split_address(args.coordinator)
    coordinator = addresses.resolve(name)
    chosen = bool(args.host) and not addresses.is_loopback_alias(args.host)
    host = addresses.resolve(args.host) if chosen else addresses.route_to(coordinator)
    hidden = addresses.is_loopback(host) and not addresses.is_this_host(coordinator)
    if addresses.is_wildcard(host) or hidden:
        raise ValueError(f"--host {args.host} is no address that other ranks could connect to")
    auth = SocketAuth(token.find(None), host=host, movable=not chosen)
    return auth, f"tcp://{addresses.join_address(coordinator, port)}"


async def serve(args: argparse.Namespace) -> NoReturn:
    echo = Echo(args.rank) if args.parent is None else None
    try:
        server = RankServer(args.rank, *find_auth(args), echo=echo)
    except (ValueError, OSError) as error:
        leave(str(error))

    def mention_the_wait() -> None:
        if not server.watchdog.connected:
            print(f"pipeactor.stage: waiting for a program at {args.coordinator}", file=sys.stderr)

    if args.parent is not None:
        server.watchdog.watch_parent(args.parent, tied=args.tied)
    else:
        asyncio.get_running_loop().call_later(_SILENT_WAIT_SECONDS, mention_the_wait)
    reason = await server.serve()
    if server.next_rank is not None:
        start_afresh(server.next_rank)
    leave(reason)


def start_afresh(rank: int) -> NoReturn:
    """Only a new program frees the devices and can join another JAX world. It keeps the pid."""
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--rank", str(rank)])


def leave(reason: str) -> NoReturn:
    """Exit at once: user code may still run, and a thread that awaits a pull cannot be joined."""
    try:
        if reason:
            print(f"pipeactor.stage: {reason}", file=sys.stderr)
        logging.shutdown()
        sys.stdout.flush()
    finally:
        os._exit(1 if reason else 0)


def take_own_gpus() -> None:
    """JAX itself reads this variable only in `jax.distributed`, which a lone shard never starts."""
    if ids := os.environ.get("JAX_LOCAL_DEVICE_IDS", "").strip():
        if not all(each.strip().isdecimal() for each in ids.split(",")):
            leave(f"JAX_LOCAL_DEVICE_IDS={ids} is not a list of numbers, like 0 or 2,3")
        for name in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
            jax.config.update(name, ids)


class NoTerminal(io.TextIOBase):
    """Stands in for an empty `sys.stdin`, on which a debugger would quit without saying why."""

    def read(self, size: int | None = -1, /) -> NoReturn:
        raise RuntimeError(
            "a stage in a process of its own has no terminal, which breakpoint() and input() "
            "need; to debug a layer, use launcher=pa.InProcess()"
        )

    readline = read

    def fileno(self) -> int:
        return 0


def main(argv: Sequence[str] | None = None) -> None:
    gc.freeze()  # what imports made stays, and need not be searched for garbage again and again
    gc.enable()
    args = parse(argv)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable(all_threads=False)
    if not os.isatty(0):
        sys.stdin = NoTerminal()
    descriptors.raise_limit()
    take_own_gpus()
    asyncio.run(serve(args))


def main_when_told(seconds: float) -> None:
    """For a launcher, which may start the process before it knows the arguments and the token."""
    if not select.select([sys.stdin], [], [], seconds)[0] or not (line := sys.stdin.readline()):
        leave("")
    argv, os.environ[token.VARIABLE] = json.loads(line)
    main(argv)
