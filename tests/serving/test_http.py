"""The real `openai` client against a server of a user's own model, which follows a script."""

import asyncio
import contextlib
import json
import re
import socket
import threading
from itertools import pairwise
from typing import Literal

import jax
import numpy as np
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from pipeactor import serving
from pipeactor.serving.http import app
from tests.examples.tiny_llama import END
from tests.serving import folders
from tests.support import Losable, eventually

# The client says so of every call to /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SCRIPT = "Né 5€,😀STOP!"  # no byte occurs twice
SCRIPT_TOKENS, CONTEXT = len(SCRIPT.encode()) + 1, 30_000
HI = [{"role": "user", "content": "hi"}]
ENDLESS = {"model": "tiny", "prompt": "x", "max_tokens": CONTEXT - 1}


def scripted_logits():
    """After ">" come SCRIPT and the end, after "x" come "yxyx...", and after "~" comes NaN."""
    logits = np.random.default_rng(0).normal(size=(258, 258)).astype("f4")
    for token, successor in [*pairwise([*b">" + SCRIPT.encode(), END]), b"xy", b"yx"]:
        logits[token, successor] = 40
    logits[ord("~")] = np.nan
    return logits


def scripted(params, tokens, positions, attend):
    nothing = params["small"][tokens, None]
    return (
        params["logits"][tokens] + attend(nothing, nothing, nothing, window=1).sum(-1)
    ) @ params["head"]


@pytest.fixture
def model(tmp_path):
    params = {
        "logits": scripted_logits(),
        "small": np.zeros((258, 2), "f4"),
        "head": np.eye(258, dtype="f4"),
    }
    tokenizer = serving.load(folders.write(tmp_path / "tiny")).tokenizer
    return serving.LanguageModel(scripted, params, tokenizer=tokenizer, max_length=CONTEXT)


def connect(url, key="none"):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)  # never through a proxy
    return openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)


@pytest.fixture
def served(model, caplog):
    @contextlib.asynccontextmanager
    async def serve(**options):
        options = {"name": "tiny", "port": 0, "stages": 2, "launcher": Losable(), **options}
        async with serving.Server(model, **options) as server:
            async with connect(server.url, options.get("api_key", "none")) as client:
                yield server, client

    yield serve
    errors = [each for each in caplog.get_records("call") if each.levelname == "ERROR"]
    assert [each.getMessage() for each in errors if each.name != "pipeactor"] == []


async def raw(url, path, body=None, **headers):
    """The status and the text of the response."""
    async with openai.DefaultAsyncHttpxClient(trust_env=False) as http:
        headers = {"content-type": "application/json"} | {
            k.replace("_", "-"): v for k, v in headers.items()
        }
        method = "GET" if body is None else "POST"
        response = await http.request(
            method, url.removesuffix("/v1") + path, content=body, headers=headers
        )
    return response.status_code, response.text


def usage(reply):
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    return reply.usage.prompt_tokens, reply.usage.completion_tokens


async def chat(client, messages=HI, **options):
    """The pieces of the text, why it ended, and the usage, which are the same without a stream."""
    options |= {"model": "tiny", "messages": messages}
    create = client.chat.completions.create
    stream = await create(**options, stream=True, stream_options={"include_usage": True})
    first, *chunks, last = [chunk async for chunk in stream]
    whole = await create(**options)
    for each in (first, *chunks, last, whole):
        type(each).model_validate(each.to_dict())  # the client itself checks nothing
    pieces = [text for chunk in chunks if (text := chunk.choices[0].delta.content)]
    *going, reason = [chunk.choices[0].finish_reason for chunk in chunks]
    assert first.choices[0].delta.role == "assistant" and not any(going)
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason, usage(whole)) == (
        "".join(pieces),
        reason,
        usage(last),
    )
    return pieces, reason, usage(last)


async def complete(client, prompt, **options):
    reply = await client.completions.create(model="tiny", prompt=prompt, **options)
    assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
    return [(choice.text, choice.finish_reason) for choice in reply.choices], usage(reply)


async def test_the_client_gets_what_the_openai_api_gives(served):
    async with served(max_sequences=2) as (_, client):
        assert [model.id async for model in client.models.list()] == ["tiny"]
        assert (await client.models.retrieve("tiny")).id == "tiny"
        prompt = 1 + len("user=hi;>")
        assert await chat(client, temperature=0) == (list(SCRIPT), "stop", (prompt, SCRIPT_TOKENS))
        parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
        half = (["N", "\N{REPLACEMENT CHARACTER}"], "length", (prompt, 2))
        assert await chat(client, parts, max_completion_tokens=2, stop=None, user="me") == half
        neutral = {
            "service_tier": "auto",
            "modalities": ["text"],
            "tool_choice": "none",
            "stop": "",
        }
        extra = {"top_k": 40, "min_p": 0, "repetition_penalty": 1}
        assert (await chat(client, **neutral, extra_body=extra))[0] == list(SCRIPT)

        # No part of a stop string is sent, and what only began like one is.
        before = SCRIPT.partition("STOP")[0]
        assert await chat(client, stop="STOP") == (
            list(before),
            "stop",
            (prompt, SCRIPT_TOKENS - 2),
        )
        assert (await chat(client, stop=["STOW", "!?"]))[0] == [*before, "STOP", "!"]

        assert await complete(client, "x") == ([("yx" * 8, "length")], (1, 16))
        assert await complete(client, "x", max_tokens=0) == ([("", "length")], (1, 0))
        assert await complete(client, list(b"a" * 40 + b"ST"), echo=True) == (
            [("a" * 40 + "STOP!", "stop")],
            (42, 4),
        )
        expected = [("OP!", "stop")] * 2 + [("yxyxy", "length")] * 2
        assert await complete(client, ["ST", "x"], n=2, max_tokens=5) == (expected, (3, 18))
        assert (await complete(client, "x", max_tokens=3, logit_bias={"97": 100}))[0] == [
            ("aaa", "length")
        ]
        options = {"max_tokens": 6, "logit_bias": {ord("~"): -100}}
        drawn = [(await complete(client, "a", seed=seed, **options))[0] for seed in (1, 1, 2)]
        (first, second), _ = await complete(client, "a", seed=1, n=2, **options)
        assert drawn[0] == drawn[1] == [first] and len({first, second, drawn[2][0]}) == 3
        with pytest.raises(openai.InternalServerError, match="logits at position 1 are not finite"):
            await complete(client, "a~")


async def test_log_probabilities_are_the_models(served):
    expected, prompt = (
        np.asarray(jax.nn.log_softmax(scripted_logits())),
        b"A sentence of more than 32 tokens: x",
    )
    async with served() as (_, client):
        for _ in range(2):  # the second time, the prompt is in the cache
            options = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
            [choice] = (
                await client.completions.create(model="tiny", prompt=list(prompt), **options)
            ).choices
            found, text = choice.logprobs, prompt + b"y"
            assert choice.text == "".join(found.tokens) == text.decode()
            assert found.text_offset == list(range(len(text)))
            assert found.token_logprobs[0] is found.top_logprobs[0] is None
            np.testing.assert_allclose(
                found.token_logprobs[1:], expected[list(prompt), list(text[1:])], atol=1e-4
            )
            best = [max(top.values()) for top in found.top_logprobs[1:]]
            np.testing.assert_allclose(best, expected[list(prompt)].max(1), atol=1e-4)
        reply = await client.chat.completions.create(
            model="tiny", messages=HI, logprobs=True, top_logprobs=3, max_tokens=3
        )
        type(reply).model_validate(reply.to_dict())
        scores = reply.choices[0].logprobs.content
        assert bytes(byte for each in scores for byte in each.bytes).decode() == "Né"
        np.testing.assert_allclose(
            [each.logprob for each in scores[0].top_logprobs],
            np.sort(expected[ord(">")])[:-4:-1],
            atol=1e-4,
        )


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]
    days: int = pydantic.Field(ge=1, le=9)
    by_train: bool


async def test_json_schemas_and_tool_calls(served):
    options = {"model": "tiny", "seed": 0, "logit_bias": {ord("~"): -100}}
    tools = [
        openai.pydantic_function_tool(Trip),
        {"type": "function", "function": {"name": "rest"}},
    ]
    async with served() as (_, client):
        reply = await client.chat.completions.parse(
            messages=HI, response_format=Trip, n=3, **options
        )
        assert [type(choice.message.parsed) for choice in reply.choices] == [Trip] * 3

        named = {"type": "function", "function": {"name": "Trip"}}
        options |= {"tools": tools, "tool_choice": named}
        [choice] = (await client.chat.completions.create(messages=HI, **options)).choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        async with client.chat.completions.stream(messages=HI, **options) as stream:
            [streamed] = (await stream.get_final_completion()).choices[0].message.tool_calls
        assert streamed.function.parsed_arguments == Trip.model_validate_json(
            call.function.arguments
        )

        answer = {"role": "tool", "tool_call_id": call.id, "content": "booked"}
        options |= {"tool_choice": "auto"}
        reply = await client.chat.completions.create(
            messages=[*HI, choice.message, answer], **options
        )
        assert reply.choices[0].message.content == SCRIPT
        assert reply.usage.prompt_tokens_details.cached_tokens > 100


async def test_a_bad_request_is_refused_with_its_cause(served):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    unique = {
        "type": "json_schema",
        "json_schema": {"schema": {"type": "array", "uniqueItems": True}},
    }
    remote = {"type": "json_schema", "json_schema": {"schema": {"$ref": "file:///schema.json"}}}
    async with served(max_body="100KiB") as (server, client):
        for body, field, cause in [
            ({"messages": []}, "messages", "at least 1 item"),
            ({"messages": [{"role": "user"}]}, "messages.0", "content is required"),
            ({"messages": [{"role": "cook", "content": ""}]}, "messages.0.role", "'user'"),
            (
                {"messages": [{"role": "user", "content": [image]}]},
                "messages.0.content.0.type",
                "text",
            ),
            (
                {"messages": [*HI, {"role": "system", "content": ""}]},
                "messages",
                "system comes first",
            ),
            ({"messages": HI, "max_tokens": CONTEXT - 9}, "messages", "context length is 30000"),
            ({"messages": HI, "temperature": "hot"}, "temperature", "number"),
            ({"messages": HI, "max_token": 1}, "max_token", "not permitted"),
            ({"messages": HI, "modalities": ["audio"]}, "modalities", "not supported"),
            ({"messages": HI, "tool_choice": "required"}, "tool_choice", "not in tools"),
            ({"messages": HI, "response_format": unique}, "response_format", "uniqueItems"),
            ({"messages": HI, "response_format": remote}, "response_format", "cannot be used"),
            ({"prompt": "a" * CONTEXT, "stream": True}, "prompt", "context length is 30000"),
            ({"prompt": ""}, "prompt", "no tokens"),
            ({"prompt": [1, 258]}, "prompt", "outside 0 to 257"),
            ({"prompt": "a", "logit_bias": {"-1": 1}}, "logit_bias", "outside 0 to 257"),
            ({"prompt": ["a"] * 99, "n": 99}, "n", "9801 choices"),
        ]:
            path = "/completions" if "prompt" in body else "/chat/completions"
            with pytest.raises(openai.BadRequestError, match=cause) as caught:
                await client.post(path, body={"model": "tiny"} | body, cast_to=object)
            assert caught.value.param == field
        with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
            await client.chat.completions.create(model="other", messages=HI)

        async def in_chunks():
            for _ in range(200):
                yield b" " * 1024

        good = b'{"model": "tiny", "prompt": "x"}'
        for body, headers, status, cause in [
            (good[:-1], {}, 400, "not JSON"),
            (b"[]", {}, 400, "must be a JSON object"),
            (b"[" * 50_000, {}, 400, "recursion limit"),
            (good.replace(b"x", rb"\ud800"), {}, 400, "not JSON"),
            (good.replace(b"}", b', "top_p": NaN}'), {}, 400, "not JSON"),
            (good, {"content_type": "text/plain"}, 400, "sent as application/json"),
            (good, {"host": "rebound.invalid"}, 403, "loopback"),
            (good + b" " * 16_000_000, {}, 413, "limit of 102400 bytes"),
            (in_chunks(), {}, 413, "limit of 102400 bytes"),
        ]:
            found, text = await raw(server.url, "/v1/completions", body, **headers)
            assert found == status and re.search(cause, json.loads(text)["error"]["message"]), text


async def test_the_key_the_queue_and_a_client_that_leaves(served):
    async with served(api_key="sesame", max_sequences=2, max_waiting=1) as (server, client):
        scheduler = server.engine.scheduler
        for headers in ({}, {"authorization": "Bearer sesam"}, {"authorization": b"Bearer \xe9"}):
            for path in ("/v1/models", "/metrics", "/other"):
                assert (await raw(server.url, path, **headers))[0] == 401
        stream = await client.completions.create(**ENDLESS, stream=True)
        assert (await anext(stream)).choices[0].text == "y"
        whole = asyncio.create_task(client.completions.create(**ENDLESS))
        await eventually(lambda: len(scheduler.running) == 2)
        waiting = await client.completions.create(**ENDLESS, stream=True)
        with pytest.raises(openai.RateLimitError):
            await client.completions.create(**ENDLESS)
        assert await raw(server.url, "/health") == (200, '{"status":"ready","sequences":2}')
        _, text = await raw(server.url, "/metrics", authorization="Bearer sesame")
        families = text_string_to_metric_families(text)
        found = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
        assert (found["pipeactor_sequences_running",], found["pipeactor_sequences_waiting",]) == (
            2,
            1,
        )
        assert (
            found["pipeactor_responses_total", "429"] == 1
            and found["pipeactor_cache_pages_used",] >= 2
        )

        texts = [*scheduler.running, *scheduler.waiting]
        await stream.close()
        assert (await anext(waiting)).choices[0].text == "y"
        await waiting.close()
        whole.cancel()
        await eventually(lambda: not scheduler.pool.in_use)
        assert all(len(text.tokens) < CONTEXT for text in texts)
        assert len((await complete(client, "x", n=3))[0]) == 3


async def test_a_client_that_stops_reading_gives_its_place_back(served, monkeypatch, caplog):
    monkeypatch.setattr(app, "_PATIENCE_SECONDS", 0.5)
    options = {"model": "tiny", "prompt": "x" * 29_000, "echo": True, "logprobs": 20}
    async with served(max_sequences=1, max_waiting=0) as (server, client):
        async with await client.completions.create(**options, stream=True):
            await eventually(lambda: "without completing" in caplog.text)
            assert not server.engine.scheduler.running
            assert (await complete(client, "x", max_tokens=1))[0] == [("y", "length")]
    caplog.clear()


async def test_health_answers_while_the_model_loads_and_while_a_stage_is_replaced(model):
    loaded, launcher = threading.Event(), Losable()
    options = {"name": "tiny", "port": 0, "stages": 2, "launcher": launcher, "restarts": 1}
    server = serving.Server(lambda: loaded.wait(60) and model, **options)
    async with contextlib.AsyncExitStack() as stack:
        starting = asyncio.create_task(stack.enter_async_context(server))
        await eventually(lambda: hasattr(server, "url"))
        client = await stack.enter_async_context(connect(server.url))
        assert await raw(server.url, "/health") == (503, '{"status":"starting"}')
        with pytest.raises(openai.InternalServerError, match="still loading"):
            await complete(client, "x")
        loaded.set()
        await starting

        stream = await client.completions.create(**ENDLESS | {"max_tokens": 600}, stream=True)
        text = (await anext(stream)).choices[0].text
        await launcher.lose()
        assert await raw(server.url, "/health") == (503, '{"status":"recovering"}')
        assert text + "".join([chunk.choices[0].text async for chunk in stream]) == "yx" * 300
        assert (await raw(server.url, "/health"))[0] == 200

        stream = await client.completions.create(**ENDLESS, stream=True)
        await launcher.lose()
        with pytest.raises(openai.APIError, match="lost"):
            [chunk async for chunk in stream]
        assert await raw(server.url, "/health") == (503, '{"status":"failed"}')
        with pytest.raises(openai.InternalServerError, match=r"503.* lost"):
            await complete(client, "x")


async def test_it_needs_a_key_beyond_loopback_and_names_a_busy_port(model):
    for host in ("0.0.0.0", "::", ""):
        with pytest.raises(ValueError, match="an API key is required"):
            serving.Server(model, name="tiny", host=host)
    with pytest.raises(ValueError, match="must not be empty"):
        serving.Server(model, name="tiny", api_key="")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        with pytest.raises(ValueError, match=f"cannot listen on .*, port {busy.getsockname()[1]}"):
            await serving.Server(model, name="tiny", port=busy.getsockname()[1]).__aenter__()
