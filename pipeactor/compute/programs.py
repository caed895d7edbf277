"""`Program`, a function that is compiled ahead of time, and the cache of a rank's traces."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from pipeactor.compute import debug_nans, memory
from pipeactor.compute.compiler import Compilation, Tuning, has_failed
from pipeactor.compute.placement import Placement
from pipeactor.core.lru import LruCache
from pipeactor.core.signature import Abstract, abstract
from pipeactor.core.trees import Flat

T = TypeVar("T")

_SIGNATURES_KEPT = 512


@dataclass
class CompileContext:
    """What a rank's programs need in order to compile: its devices, and some callbacks."""

    placement: Placement
    compiling: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    on_new_signature: Callable[[str, int], None] = lambda where, count: None
    unify: Callable[[Flat], Flat] = lambda flat: flat
    """Gives every process of the stage replica the same result of a plain layer."""


class Launch(NamedTuple):
    """A call of a program, on arrays or on their shapes."""

    program: Program
    args: Sequence[Any]
    results: Sequence[Abstract]


class DryRun:
    """Runs a step or a call on shapes alone, and records the programs that it must compile."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._compiled = 0

    def launch(self, program: Program, args: Sequence[Any]) -> list[Abstract]:
        placement = program.context.placement
        shapes = [placement.abstract(arg) for arg in args]
        with placement.tracing():
            results = [abstract(result) for result in jax.eval_shape(program.fn, *shapes)]
        self.launches.append(Launch(program, args, results))
        if placement.size > 1:  # the next stage compiles for the layouts that it is sent
            for result, sharding in zip(results, program.out_shardings, strict=True):
                result.sharding = sharding
            if None in program.out_shardings[: program.leaving]:
                self.compile()
        return results

    def compile(self) -> None:
        """Compile all the programs at once, but for those that need another's layouts."""
        launches, self._compiled = self.launches[self._compiled :], len(self.launches)
        if not launches:
            return
        context = launches[0].program.context
        with context.compiling(), context.placement.compiler.at_once():
            for program, args, results in launches:
                for result, sharding in zip(results, program.begin_compiling(args), strict=True):
                    result.sharding = sharding
        for program, args, _ in launches:
            program.compile(args)


class Program:
    """`fn(*arrays) -> arrays`, compiled for the arguments of its first call.

    Its first `leaving` results go to another chunk. With `trims`, what the compiler has freed
    goes back to the system, for a program that would not use it again.
    """

    def __init__(
        self,
        context: CompileContext,
        fn: Callable[..., Sequence[Any]],
        out_shardings: Sequence[Any],
        donate: Sequence[int] = (),
        *,
        tuning: Tuning | None = None,
        leaving: int = 0,
        trims: bool = False,
    ) -> None:
        self.context, self.fn, self.leaving, self._trims = context, fn, leaving, trims
        self.out_shardings, self.donate, self.tuning = out_shardings, donate, tuning
        self._compilation: Compilation | None = None
        self._compiled: Any = None
        self._calls_back, self._allocates = False, 0

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        """Run to completion, so that an error belongs to this call and a span covers the work."""
        return awaited(self.launch(args))

    def launch(self, args: Sequence[Any]) -> list[Any]:
        compiled = self._compiled or self.compile(args)
        placement = self.context.placement
        if self._calls_back:
            # A program that must wait for an argument's copy runs on a thread of XLA's pool. On
            # one core, a callback then waits for ever for that very thread to copy its operands.
            args = [placement.put(a) if isinstance(a, np.ndarray) else a for a in args]
            jax.block_until_ready(args)
        placement.ceiling.make_room(self._allocates)
        placement.before_launch()
        try:
            return compiled(*args)
        except Exception as error:
            debug_nans.raise_at_source(error, placement, self.fn, args)
            raise

    def begin_compiling(self, args: Sequence[Any]) -> Sequence[Any]:
        """Gives the results' layouts. It waits only if XLA is to choose among several."""
        placement, compilation = self.context.placement, self._begin(args)
        if placement.uses_mesh and None in self.out_shardings:
            return compilation.result().output_shardings
        return [sharding or placement.replicated for sharding in self.out_shardings]

    def _begin(self, args: Sequence[Any]) -> Compilation:
        if self._compilation is None or has_failed(self._compilation):
            self._compilation = self.context.placement.begin_compiling(
                self.fn,
                args,
                out_shardings=self.out_shardings,
                donate=self.donate,
                tuning=self.tuning,
            )
        return self._compilation

    def compile(self, args: Sequence[Any]) -> jax.stages.Compiled:
        if self._compiled is None:
            with self.context.compiling():
                self._compiled = self._begin(args).result()
            placement = self.context.placement
            self._allocates = memory.allocated_by(self._compiled) * placement.size
            if placement.size == 1 and placement.device.platform == "cpu":
                self._calls_back = "python_cpu_callback" in (self._compiled.as_text() or "")
            if self._trims:
                memory.trim()
        return self._compiled


def awaited(results: list[jax.Array]) -> list[jax.Array]:
    """One program's results, once it has ended."""
    for result in results:
        result.block_until_ready()
        if result.size:  # those that hold data are all ready, or have all failed, together
            break
    return results


class SignatureCache(Generic[T]):
    """What was traced for recent signatures. It is bounded, since each holds machine code.

    With `where`, too many signatures get a warning that names it.
    """

    def __init__(self, context: CompileContext, where: str | None = None) -> None:
        self._context, self._where = context, where
        self._entries: LruCache[Hashable, T] = LruCache(_SIGNATURES_KEPT)
        self._misses = 0

    def get(self, key: Hashable, trace: Callable[[], T]) -> T:
        try:
            return self._entries[key]
        except KeyError:
            pass
        with self._context.compiling(), self._context.placement.tracing():
            entry = self._entries[key] = trace()
        self._misses += 1
        if self._where is not None:
            self._context.on_new_signature(self._where, self._misses)
        return entry
