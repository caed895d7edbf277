"""The async API as plain calls. Each one runs its async twin on the pipeline's own event loop."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from pipeactor.api import pipeline, spawning, trainer, user_warnings
from pipeactor.api.loop_thread import LoopThread
from pipeactor.errors import PipelineClosed

P = ParamSpec("P")
T = TypeVar("T")


def _constructor(twin: Any) -> Callable[..., None]:
    @functools.wraps(twin.__init__)
    def init(self: Pipeline, /, *args: Any, **kwargs: Any) -> None:
        self._async, self._starting = twin(*args, **kwargs), threading.Lock()

    return init


def _method(twin: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(twin)
    def method(self: Pipeline, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return self._started().call(functools.partial(twin, self._async, *args, **kwargs))
        finally:
            del self  # a notebook keeps its last traceback, which must not keep the stages

    return method


class Pipeline:
    """A `pipeactor.Pipeline` without `await`. Any number of threads may call it at once.

    >>> with Pipeline(layers, stages=2) as pipe:
    ...     y = pipe(x)

    Ctrl-C cancels the call under way, and the pipeline goes on working. One that you do not close
    is closed when it is garbage-collected, or when the program exits.
    """

    _async: Any
    _starting: threading.Lock
    _loop_thread: LoopThread | None = None

    __init__ = _constructor(pipeline.Pipeline)
    __call__ = _method(pipeline.Pipeline.__call__)
    params = _method(pipeline.Pipeline.params)
    set_params = _method(pipeline.Pipeline.set_params)
    restore = _method(pipeline.Pipeline.restore)
    save_safetensors = _method(pipeline.Pipeline.save_safetensors)
    stats = _method(pipeline.Pipeline.stats)

    def start(self) -> Self:
        """Start the ranks, with this thread's JAX settings. If that fails, no process is left."""
        loop_thread, is_first = self._open()
        try:
            loop_thread.call(self._async.start)
        except BaseException:
            if is_first:
                loop_thread.close()
            raise
        return self

    def close(self) -> None:
        """End the ranks. Calls in flight raise `PipelineClosed`. Closing twice is harmless."""
        self._open()[0].close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object = None, *_: object) -> None:
        with user_warnings.behind(kind):
            self.close()

    @property
    def is_ready(self) -> bool:
        """Whether calls run now. They do not during a recovery, nor after a final loss."""
        return self._async.is_ready

    @property
    def workers(self) -> list[Any]:
        """By rank: `.rank`, `.stage`, `.replica`, `.shard`, `.pid`, `.host` and what it holds."""
        return self._async.workers

    @property
    def plan(self) -> Any:
        """The plan that is running, as `explain` gives it."""
        return self._async.plan

    def map(self, xs: Iterable[Any], *, key: Any = None) -> Generator[Any, None, None]:
        """The outputs for `xs`, in order. It reads at most `max_in_flight` items ahead."""
        return self._iterate(functools.partial(self._async.map, key=key), xs)

    @contextlib.contextmanager
    def sequence(self) -> Iterator[Callable[..., Any]]:
        """A `with` block whose calls, `seq(x, key=None)`, update a private copy of the state."""
        with self._entered(self._async.sequence) as seq:
            yield lambda x, *, key=None: self._started().call(lambda: seq(x, key=key))

    def trace(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """A `with` block whose timeline is written to `path`: Chrome's JSON, or ".svg"."""
        return self._entered(lambda: self._async.trace(path))

    def _open(self) -> tuple[LoopThread, bool]:
        """The thread, and whether this call made it."""
        with self._starting:
            if self._loop_thread is not None:
                return self._loop_thread, False
            self._loop_thread = LoopThread(self._async.aclose)
            weakref.finalize(self, self._loop_thread.stop)
            return self._loop_thread, True

    def _started(self) -> LoopThread:
        if self._loop_thread is None:
            raise PipelineClosed("the pipeline has not started: use `with` or `start()`")
        return self._loop_thread

    def _iterate(self, method: Callable[[Any], Any], items: Any) -> Generator[Any, None, None]:
        def generate(owner: Pipeline) -> Generator[Any, None, None]:
            try:
                yield from results
            finally:
                del owner  # until here, the iterator keeps its pipeline open

        results = self._started().iterate(method, items)
        return generate(self)

    @contextlib.contextmanager
    def _entered(self, make: Callable[[], Any]) -> Iterator[Any]:
        loop_thread, stack = self._started(), contextlib.AsyncExitStack()
        failure: tuple[Any, Any, Any] = None, None, None
        try:
            yield loop_thread.call(lambda: stack.enter_async_context(make()))
        except BaseException as error:
            # Raised in a task, an interruption would end the loop.
            passed = error if isinstance(error, Exception) else RuntimeError("interrupted")
            failure = type(passed), passed, passed.__traceback__
            raise
        finally:
            with contextlib.suppress(PipelineClosed):
                loop_thread.call(lambda: stack.__aexit__(*failure))


class Trainer(Pipeline):
    """A `pipeactor.Trainer` without `await`.

    >>> with Trainer(model, loss, optax.adamw(1e-3), stages=2, example=x) as trainer:
    ...     print(trainer.step(x, targets).loss)

    A step that Ctrl-C interrupts applies entirely or not at all, and `step_count` says which.
    """

    __init__ = _constructor(trainer.Trainer)
    step = _method(trainer.Trainer.step)
    value_and_grad = _method(trainer.Trainer.value_and_grad)
    evaluate = _method(trainer.Trainer.evaluate)
    optimizer_state = _method(trainer.Trainer.optimizer_state)
    set_optimizer_state = _method(trainer.Trainer.set_optimizer_state)
    save = _method(trainer.Trainer.save)
    saved = _method(trainer.Trainer.saved)
    resize = _method(trainer.Trainer.resize)

    @property
    def step_count(self) -> int:
        """The number of updates applied so far."""
        return self._async.step_count

    def steps(self, batches: Iterable[Any]) -> Generator[trainer.StepResult, None, None]:
        """The result of `step(*batch)` for each batch, while the next step is already running."""
        return self._iterate(self._async.steps, batches)


def _function(twin: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(twin, assigned=("__name__", "__qualname__"))
    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.closing(LoopThread()) as loop_thread:
            return loop_thread.call(lambda: twin(*args, **kwargs))

    return function


spawn = _function(spawning.spawn)
spawn.__doc__ = "`pipeactor.spawn` without `await`. `main` is still a coroutine function."
