"""The routes, behind the key and the limit on a body."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import time
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from pipeactor.serving.http.metrics import Metrics
from pipeactor.serving.http.requests import ApiError, ChatRequest, CompletionRequest, Options
from pipeactor.serving.http.service import Service
from pipeactor.transport.sockets import addresses

_PATIENCE_SECONDS = 60


class App:
    """An ASGI application. It answers 503 until it is given its `service`."""

    def __init__(self, name: str, api_key: str | None, max_body: int) -> None:
        self._name, self._api_key, self._max_body = name, api_key, max_body
        self._card = {"id": name, "object": "model", "created": int(time.time())}
        self._card["owned_by"] = "pipeactor"
        self.service: Service | None = None
        self.metrics = Metrics()
        chat, completions = (
            functools.partial(self._post, k) for k in (ChatRequest, CompletionRequest)
        )
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{model:path}", self._model),
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/chat/completions", chat, methods=["POST"]),
        ]
        handlers: dict[Any, Any] = dict.fromkeys([ApiError, HTTPException], _report)
        self._routes = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"].startswith("/v1"):
                self.metrics.responses.labels(message["status"]).inc()
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await send(message)
            except TimeoutError:  # it has stopped reading, and would keep its places in the queue
                raise ClientDisconnect from None

        refusal = None if scope["path"] == "/health" else self._refusal(Request(scope))
        with contextlib.suppress(ClientDisconnect):
            await (_response(refusal) if refusal else self._routes)(scope, receive, counted)

    def _refusal(self, request: Request) -> ApiError | None:
        if self._api_key is None:
            # A web page can point its own name at this machine, and then send requests there.
            if is_loopback(request.url.hostname or ""):
                return None
            return ApiError("without an API key, only a loopback host name is served", status=403)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        if scheme.lower() == "bearer" and is_right:
            return None
        return ApiError("the API key is missing or wrong", code="invalid_api_key", status=401)

    async def _health(self, _: Request) -> Response:
        if self.service is None:
            return JSONResponse({"status": "starting"}, 503)
        if not (engine := self.service.engine).is_ready:
            return JSONResponse({"status": "failed" if engine.error else "recovering"}, 503)
        return JSONResponse({"status": "ready", "sequences": len(engine.scheduler.running)})

    async def _metrics(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def _model(self, request: Request) -> Response:
        self._check_name(request.path_params["model"])
        return JSONResponse(self._card)

    def _check_name(self, name: str) -> None:
        if name != self._name:
            message = f"the model {name!r} does not exist; this server has {self._name!r}"
            raise ApiError(message, "model", "model_not_found", status=404)

    async def _post(self, kind: type[Options], http: Request) -> Response:
        request = await asyncio.to_thread(kind.parse, await self._body(http))
        self._check_name(request.model)
        if self.service is None:
            raise ApiError("the model is still loading", code="not_ready", status=503)
        return _Answer(self.service, request)

    async def _body(self, http: Request) -> bytes:
        # A web page can send other types to another site without asking it first.
        if (
            http.headers.get("content-type", "").partition(";")[0].strip().lower()
            != "application/json"
        ):
            raise ApiError("the body must be sent as application/json")
        body, declared = bytearray(), int(http.headers.get("content-length", 0))
        try:
            async with (
                asyncio.timeout(_PATIENCE_SECONDS),
                contextlib.aclosing(http.stream()) as chunks,
            ):
                while max(declared, len(body)) <= self._max_body:
                    if (chunk := await anext(chunks, None)) is None:
                        return bytes(body)
                    body += chunk
        except TimeoutError:
            raise ApiError(
                f"the body did not come within {_PATIENCE_SECONDS} s", status=408
            ) from None
        message = f"the body is larger than the limit of {self._max_body} bytes"
        raise ApiError(message, code="request_too_large", status=413)


class _Answer(Response):
    """Writes a reply for as long as its client stays."""

    def __init__(self, service: Service, request: Options) -> None:
        self._service, self._request = service, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # After the body, the only message that can come is that the client has left.
        work = self._write(scope, receive, send), receive()
        tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(each) for each in work]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not tasks[0].cancelled():
            tasks[0].result()

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._service.answering(self._request) as (reply, deltas):
            if self._request.stream:
                events = StreamingResponse(reply.events(deltas), media_type="text/event-stream")
                await events.stream_response(send)
            else:
                whole = Response(await reply.whole(deltas), media_type="application/json")
                await whole(scope, receive, send)


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return addresses.is_loopback(host)
    return host == "localhost"


async def _report(_: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    return _response(error)


def _response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return JSONResponse(error.body, error.status, headers.get(error.status))
