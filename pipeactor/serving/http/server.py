"""`Server`, which listens, loads a model and serves it, and `serve`, which runs one."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

import uvicorn

from pipeactor.compute import memory
from pipeactor.core import checks, sizes
from pipeactor.serving.engine.engine import Engine
from pipeactor.serving.http.app import App, is_loopback
from pipeactor.serving.http.jobs import JobMaker
from pipeactor.serving.http.service import Service
from pipeactor.serving.language_model import LanguageModel
from pipeactor.transport.sockets.addresses import join_address

T = TypeVar("T")


class Server:
    """A language model behind OpenAI's HTTP API, on a pipeline of its own.

    >>> async with Server(model, name="mine", stages=2) as server:
    ...     client = openai.AsyncOpenAI(base_url=server.url, api_key="none")

    Args:
        model: The model, or a function that loads it. `/health` answers meanwhile.
        name: What requests must give as `model`.
        host, port: Where it listens. Port 0 takes a free one.
        api_key: What clients must send. Any other host than loopback needs one.
        max_waiting: How many choices may wait for their turn. A further request gets 429.
        max_body: The size of the largest request. A larger one gets 413.
        options: `context`, `page_size`, `max_sequences`, `cache_memory`, and those of `Pipeline`.
    """

    engine: Engine
    url: str
    """The base URL for clients, from the moment at which it listens."""

    def __init__(
        self,
        model: LanguageModel | Callable[[], LanguageModel],
        *,
        name: str,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        max_waiting: int = 256,
        max_body: int | str = "2MiB",
        **options: Any,
    ) -> None:
        if not isinstance(model, LanguageModel):
            checks.function("model, unless it is a LanguageModel,", model)
        if api_key is not None and (not api_key or api_key != api_key.strip()):
            raise ValueError("the API key must not be empty, nor begin or end with a space")
        if api_key is None and not is_loopback(host):
            raise ValueError(f"other machines could reach {host!r}, so an API key is required")
        self._model, self._options = model, options
        self._address = host, checks.integer("port", port, 0, 2**16)
        self._max_waiting = checks.integer("max_waiting", max_waiting, 0)
        self._app = App(name, api_key, sizes.as_bytes("max_body", max_body))
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        try:
            self._listen()  # before the slow start, which a busy port would waste
            model = self._model
            model = model if isinstance(model, LanguageModel) else await _in_background(model)
            self.engine = engine = await _in_background(lambda: Engine(model, **self._options))
            # It is closed first, so that an open request ends with an error and is not cut off.
            self._cleanup.push_async_callback(engine.aclose)
            await engine.start()
            jobs = await asyncio.to_thread(JobMaker, model, engine.vocabulary, engine.context)
        except BaseException:
            await self._cleanup.aclose()
            raise
        memory.trim()
        self._app.service = Service(engine, jobs, self._app.metrics, self._max_waiting)
        self._app.metrics.engine = engine
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    def _listen(self) -> None:
        host, port = self._address
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = self._cleanup.enter_context(
                socket.create_server((host, port), family=family)
            )
        except OSError as error:
            raise ValueError(f"cannot listen on {host}, port {port}: {error}") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token goes out at once
        self.url = f"http://{join_address(host, listener.getsockname()[1])}/v1"
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "timeout_graceful_shutdown": 5}
        # Longer than clients keep one, so that none sends a request just as it is closed.
        options["timeout_keep_alive"] = 75
        web = _WebServer(uvicorn.Config(self._app, log_config=None, access_log=False, **options))
        serving = asyncio.create_task(web.serve([listener]))

        async def stop() -> None:
            web.should_exit = True
            await serving

        self._cleanup.push_async_callback(stop)


class _WebServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the program's


async def _in_background(fn: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but Ctrl-C does not wait for a download to end."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(fn())
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, name="pipeactor-load", daemon=True).start()
    return await asyncio.wrap_future(result)


def serve(model: LanguageModel | Callable[[], LanguageModel], *, name: str, **options: Any) -> None:
    """Run a `Server` until Ctrl-C or SIGTERM. It prints its address once it is ready."""

    async def run() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        loop.add_signal_handler(signal.SIGTERM, task.cancel)
        async with Server(model, name=name, **options) as server:
            print(f"Serving {name} at {server.url}", flush=True)
            await loop.create_future()

    with contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError):
        asyncio.run(run())
