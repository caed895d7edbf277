"""Compiles lowered programs in background threads, and compiles equal programs only once."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
import re
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from pipeactor.core import settings
from pipeactor.core.lru import LruCache

Compilation = Future[jax.stages.Compiled]

_MOST_THREADS = 8  # each compilation takes memory
_PROGRAMS_KEPT = 32
_LARGEST_CONSTANT = 1 << 12
# Two callbacks can have the same text, and so can two constants that are too large to print.
_NOT_IN_THE_TEXT = re.compile(r"custom_call|stablehlo\.(send|recv)|dense_resource")
_MAIN = re.compile(r"func\.func public @main\(.*")


class Tuning(enum.Enum):
    """What a program is compiled for, beyond XLA's defaults."""

    FRUGAL = enum.auto()
    """Its operations are ordered so as to need little scratch memory."""
    REPRODUCIBLE = enum.auto()
    """It gives the same bits in every process that has the same kind of device."""
    INFERENCE = enum.auto()
    """It may have a single row, and so spend its time on reading the weights."""


def xla_options(tuning: Tuning | None, platform: str) -> dict[str, Any]:
    match tuning, platform:
        case Tuning.FRUGAL, "cpu":
            # By default XLA starts all independent operations before it finishes any.
            return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
        case Tuning.REPRODUCIBLE, "gpu":
            # A GPU picks its kernels by timing them, and some add in no fixed order.
            return {"xla_gpu_autotune_level": 0, "xla_gpu_exclude_nondeterministic_ops": True}
        case Tuning.INFERENCE, "cpu":
            # With the widest loads, more bytes are on their way from memory at once. On one core,
            # handing work to a pool's thread only takes time.
            alone = {"xla_cpu_multi_thread_eigen": False} if usable_cores() == 1 else {}
            return {"xla_cpu_prefer_vector_width": 512, **alone}
    return {}


class Compiler:
    """A rank's compilations. Only its compute thread calls it.

    Args:
        threads: How many may run at a time, within `at_once`.
    """

    def __init__(self, threads: int) -> None:
        self._threads = min(threads, _MOST_THREADS)
        self._pool: ThreadPoolExecutor | None = None
        self._begun: list[Compilation] = []
        self._recent: LruCache[Hashable, Compilation] = LruCache(_PROGRAMS_KEPT)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """A block in which `begin` does not wait. Its end does, and raises the first error."""
        self._begun = []
        if self._threads > 1:
            self._pool = ThreadPoolExecutor(self._threads, "pipeactor-compile")
        try:
            yield
            for compilation in self._begun:
                compilation.result()
        finally:
            pool, self._pool, self._begun = self._pool, None, []
            if pool is not None:
                pool.shutdown(cancel_futures=True)

    def begin(self, traced: jax.stages.Traced, wishes: Mapping[str, Any]) -> Compilation:
        """`wishes` are XLA options that are dropped if this XLA lacks them."""
        lowered = traced.lower()
        identity = _identity(traced, lowered, wishes)
        compilation = self._recent.pop(identity, None)
        if compilation is None or has_failed(compilation):
            if self._pool is None:
                compilation = Future()
                compilation.set_result(_compile(lowered, wishes, {}))
            else:
                compilation = self._pool.submit(_compile, lowered, wishes, settings.current())
                self._begun.append(compilation)
        if identity is not None:
            self._recent[identity] = compilation
        return compilation


def has_failed(compilation: Compilation) -> bool:
    """Then it is worth another try: memory may have been short, or another program at fault."""
    return compilation.done() and (compilation.cancelled() or compilation.exception() is not None)


def usable_cores() -> int:
    """The cores of this process, as XLA counts them."""
    if (given := os.environ.get("NPROC", "")).isdecimal():
        return int(given)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _compile(
    lowered: jax.stages.Lowered, wishes: Mapping[str, Any], current: dict[str, Any]
) -> jax.stages.Compiled:
    with settings.applied_to_thread(current):
        if wishes:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # any other comes again below
                return lowered.compile(dict(wishes))
        return lowered.compile()


def _identity(
    traced: jax.stages.Traced, lowered: jax.stages.Lowered, wishes: Mapping[str, Any]
) -> Hashable:
    """Equal for programs that can stand in for each other, or None if that cannot be told."""
    module: Any = lowered.compiler_ir()
    text = module.operation.get_asm(large_elements_limit=_LARGEST_CONSTANT)
    inputs, outputs = jax.tree.leaves(lowered.args_info), traced.jaxpr.out_avals
    # JAX may pass what the program closes over as further arguments.
    main = _MAIN.search(text)
    if not main or main[0].count("%arg") != len(inputs) or _NOT_IN_THE_TEXT.search(text):
        return None
    # The text has neither weak types nor the types of keys, nor a donation that found no use.
    types = (*traced.jaxpr.in_avals, *outputs)
    donated = tuple(each.donated for each in inputs)
    return hashlib.sha256(text.encode()).digest(), types, donated, tuple(wishes.items())
