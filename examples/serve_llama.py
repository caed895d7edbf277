"""Serve a Llama-family chat model over OpenAI's HTTP API, from several processes.

    python examples/serve_llama.py --stages 2

Each request is a `pipe.sequence()` of a model that is written for one sequence. pipeactor batches
the calls of all that are open.

`openai_requests.py` and `openai_replies.py` hold the API's formats, and `llama_engine.py` and
`chat_text.py` lead from a request to tokens and back to text.
"""

import argparse
import asyncio
import contextlib
import signal
import socket
import time
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from llama_checkpoint import DEFAULT_MODEL, Checkpoint
from llama_engine import Engine, unavailable
from llama_generation import PAGE_SIZE, warm_up
from openai_replies import Json, Reply
from openai_requests import ApiError, ChatRequest, CompletionRequest, Options
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException

import pipeactor as pa


def make_app(engine: Engine, name: str) -> FastAPI:
    """The routes for the model called `name`."""
    errors = (ApiError, RequestValidationError, HTTPException, pa.PipelineError)
    app = FastAPI(exception_handlers=dict.fromkeys(errors, report), openapi_url=None)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pipeactor"}

    def check_model(model: str) -> None:
        if model != name:
            message = f"the model {model!r} does not exist; this server has {name!r}"
            raise ApiError(message, "model", "model_not_found", status=404)

    @app.get("/health")
    async def health() -> Json:
        return {"sequences": max(rank.sequences for rank in await engine.pipe.stats())}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Json:
        check_model(model)
        return card

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest, http: Request) -> Response:
        check_model(body.model)
        # In a thread, so that a huge prompt does not hold up the open streams.
        prompts = await asyncio.to_thread(list, map(engine.encode, body.prompt))
        for prompt in prompts:
            engine.check(prompt, body.max_tokens, "prompt")
        return await respond(http, body, prompts, body.max_tokens, chat=False)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, http: Request) -> Response:
        check_model(body.model)
        prompt = await asyncio.to_thread(engine.encode_chat, body.messages)
        count = engine.check(prompt, body.max_completion_tokens or body.max_tokens, "messages")
        return await respond(http, body, [prompt], count, chat=True)

    async def respond(
        http: Request, body: Options, prompts: list[list[int]], count: int, chat: bool
    ) -> Response:
        reply, deltas = Reply(body, prompts, chat), engine.complete(body, prompts, count, chat)
        if not body.stream:
            return await unless_disconnected(http, asyncio.create_task(reply.whole(deltas)))
        events = reply.events(deltas)

        async def close() -> None:  # Starlette stops reading when the client leaves, and no more
            await events.aclose()

        return StreamingResponse(events, 200, None, "text/event-stream", BackgroundTask(close))

    return app


async def unless_disconnected(http: Request, reply: asyncio.Task[Json]) -> Response:
    disconnect = asyncio.create_task(http.receive())  # after the body, no other message comes
    try:
        await asyncio.wait([reply, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return JSONResponse(reply.result()) if reply.done() else Response(status_code=499)
    finally:
        reply.cancel()
        disconnect.cancel()


async def report(_: Request, error: Any) -> Response:
    """Any failure, in the form that OpenAI's clients read."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:])) or None
        if first["type"] == "json_invalid":
            error = ApiError(f"the body is not JSON: {first['ctx']['error']} at character {field}")
        else:
            error = ApiError(f"{field or 'body'}: {first['msg']}", field)
    elif isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif isinstance(error, pa.PipelineError):
        error = unavailable(error)
    return JSONResponse(error.body, error.status)


class Server(uvicorn.Server):
    """Closes the pipeline first, so that an open request ends with an error and is not cut off."""

    def __init__(self, engine: Engine, name: str, **config: Any) -> None:
        super().__init__(uvicorn.Config(make_app(engine, name), **config))
        self._pipe = engine.pipe

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._pipe.aclose()
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token goes out at once
    return listener


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    add("--name", help="what requests call the model (default: as in --model)")
    add("--stages", type=int, default=2)
    add("--context", type=int, help="tokens of a prompt and its reply (default: 1024 at most)")
    add("--page-size", type=int, default=PAGE_SIZE, help="tokens of a cache that are read at once")
    add("--max-sequences", type=int, default=32, help="KV caches; further requests wait")
    add("--restarts", type=int, default=100, help="how often a lost stage is replaced")
    add("--host", default="127.0.0.1", help="there is no authentication, so choose with care")
    add("--port", type=int, default=8000, help="0 takes a free one")
    args = parser.parse_args()
    if not 0 <= args.port < 2**16:
        parser.error("--port must be from 0 to 65535")
    try:
        model = Checkpoint.find(args.model)
        context = min(1024, model.max_length) if args.context is None else args.context
        options = {"stages": args.stages, "page_size": args.page_size, "restarts": args.restarts}
        engine = Engine(model, context, max_sequences=args.max_sequences, **options)
        listener = listen(args.host, args.port)  # before the slow start, which a busy port wastes
    except ValueError as error:
        parser.error(str(error))

    name = args.name or args.model
    host = f"[{args.host}]" if ":" in args.host else args.host
    with listener:
        async with engine.pipe:
            await warm_up(engine.pipe)
            print(f"Serving {name} at http://{host}:{listener.getsockname()[1]}/v1", flush=True)
            await Server(engine, name, timeout_graceful_shutdown=5).serve([listener])


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # close the pipeline, as on Ctrl-C
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
