"""The real `openai` client against the server, with a tiny model that follows a script."""

import asyncio
import importlib
import json
import re
import time
import urllib.error
import urllib.request

import openai
import psutil
import pytest

from tests.examples import tiny_llama
from tests.examples.tiny_llama import SCRIPT
from tests.support import Losable, eventually, finished, is_running, python

# The client says so of every call to /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CONTEXT = 8000
HI = [{"role": "user", "content": "hi"}]
SCRIPT_TOKENS = len(SCRIPT.encode()) + 1
ENDLESS = {"model": "tiny", "prompt": "x", "max_tokens": CONTEXT - 1}


@pytest.fixture
def tiny(tmp_path):
    return tiny_llama.write(tmp_path / "tiny", tiny_llama.scripted_weights())


def connect(url):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)  # never through a proxy
    return openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)


@pytest.fixture
def script(examples_folder):
    return importlib.import_module("serve_llama")


@pytest.fixture
def launcher():
    return Losable()


@pytest.fixture
def engine(script, tiny, launcher):
    model = script.Checkpoint.find(str(tiny))
    # Batches would only add compiling here; test_llama.py checks them.
    return script.Engine(model, CONTEXT, max_sequences=2, max_batch=1, stages=2, launcher=launcher)


@pytest.fixture
async def client(script, engine, caplog):
    server = script.Server(engine, "tiny", log_config=None)
    with script.listen("127.0.0.1", 0) as listener:
        async with engine.pipe, connect(f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as api:
            serving = asyncio.create_task(server.serve([listener]))
            yield api
            server.should_exit = True
            await serving
    errors = [each for each in caplog.get_records("call") if each.levelname == "ERROR"]
    assert [each.getMessage() for each in errors if each.name != "pipeactor"] == []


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
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason, usage(whole)) == (
        "".join(pieces),
        reason,
        usage(last),
    )
    return pieces, reason, usage(last)


async def test_the_client_gets_what_the_openai_api_gives(client):
    assert [model.id async for model in client.models.list()] == ["tiny"]
    assert (await client.models.retrieve("tiny")).id == "tiny"
    prompt = 1 + len("user=hi;>")
    assert await chat(client, temperature=0) == (list(SCRIPT), "stop", (prompt, SCRIPT_TOKENS))
    assert await chat(client, max_tokens=1) == (["N"], "length", (prompt, 1))
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    half = (["N", "\N{REPLACEMENT CHARACTER}"], "length", (prompt, 2))
    assert await chat(client, parts, max_completion_tokens=2, stop=None, user="me") == half

    # No part of a stop string is sent, and what only began like one is.
    before = SCRIPT.partition("STOP")[0]
    assert await chat(client, stop="STOP") == (list(before), "stop", (prompt, SCRIPT_TOKENS - 2))
    assert (await chat(client, stop=["!", "€,"]))[:2] == (list("Né 5"), "stop")
    assert (await chat(client, stop=["STOW", "!?"]))[0] == [*before, "STOP", "!"]

    async def complete(prompt, **options):
        reply = await client.completions.create(model="tiny", prompt=prompt, **options)
        type(reply).model_validate(reply.to_dict())
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        return [(choice.text, choice.finish_reason) for choice in reply.choices], usage(reply)

    assert await complete("x") == ([("yx" * 8, "length")], (1, 16))
    assert await complete("x", max_tokens=0) == ([("", "length")], (1, 0))
    assert await complete(list(b"a" * 40 + b"ST")) == ([("OP!", "stop")], (42, 4))
    # These are more choices than there are caches.
    expected = [("OP!", "stop")] * 2 + [("yxyxy", "length")] * 2
    assert await complete(["ST", "x"], n=2, max_tokens=5) == (expected, (3, 18))
    drawn = [(await complete("a", seed=seed))[0] for seed in (1, 1, 2, None, None)]
    assert drawn[0] == drawn[1] != drawn[2] and drawn[3] != drawn[4]
    (first, second), _ = await complete("a", seed=1, n=2)
    assert drawn[0] == [first] != [second]
    stream = await client.completions.create(model="tiny", prompt="S", stream=True)
    assert [chunk.choices[0].text async for chunk in stream] == [*"TOP!", ""]


def test_the_prompt_comes_from_the_models_own_template(engine):
    message = importlib.import_module("openai_requests").Message
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [message(role="developer", content="é"), message(role="user", content=parts)]
    assert engine.encode_chat(messages) == [tiny_llama.BEGIN, *"system=é;user=a\nb;>".encode()]


def post(url, body, kind="application/json"):
    request = urllib.request.Request(url, body, {"Content-Type": kind})
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    with caught.value as response:
        return response.code, json.load(response)["error"]["message"]


async def test_a_bad_request_is_refused_with_its_cause(client):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    for body, field, cause in [
        ({"messages": []}, "messages", "at least 1 item"),
        ({"messages": [{"role": "user"}]}, "messages.0.content", "required"),
        ({"messages": [{"role": "cook", "content": ""}]}, "messages.0.role", "'user'"),
        ({"messages": [{"role": "user", "content": [image]}]}, "messages.0.content.0.type", "text"),
        ({"messages": [*HI, {"role": "system", "content": ""}]}, "messages", "system comes first"),
        ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, "messages", "has 8008"),
        ({"messages": HI, "max_tokens": 0}, "max_tokens", "greater than or equal to 1"),
        ({"messages": HI, "max_tokens": CONTEXT - 9}, "messages", "context length is 8000"),
        ({"messages": HI, "temperature": "hot"}, "temperature", "number"),
        ({"messages": HI, "top_p": 2}, "top_p", "less than or equal to 1"),
        ({"messages": HI, "stop": ""}, "stop.0", "at least 1 character"),
        ({"messages": HI, "presence_penalty": 1}, "presence_penalty", "not supported"),
        ({"messages": HI, "max_token": 1}, "max_token", "not permitted"),
        ({"prompt": "a" * CONTEXT, "stream": True}, "prompt", "context length is 8000"),
        ({"prompt": ""}, "prompt", "no tokens"),
        ({"prompt": [1, 258]}, "prompt", "outside 0 to 257"),
        ({"prompt": "a", "max_tokens": -1}, "max_tokens", "greater than or equal to 0"),
        ({"prompt": "a", "logprobs": 0}, "logprobs", "not supported"),
    ]:
        path = "/completions" if "prompt" in body else "/chat/completions"
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            await client.post(path, body={"model": "tiny"} | body, cast_to=object)
        assert caught.value.param == field and field in caught.value.body["message"]
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        await client.chat.completions.create(model="other", messages=HI)

    for arguments, cause in [
        ([b'{"model": "tiny",'], "not JSON: .* at character 1[67]"),
        ([b"[]"], "must be a JSON object"),
        ([b""], "body: Field required"),
        ([b'{"model": "tiny", "prompt": "a"}', "text/plain"], "sent as application/json"),
        ([rb'{"model": "tiny", "prompt": "\ud800"}'], "prompt.*surrogates"),
        ([rb'{"model": "tiny", "prompt": "a", "\ud800": 1}'], "unicode|not permitted"),
        ([b'{"model": "tiny", "prompt": "a", "top_p": NaN}'], "top_p"),
    ]:
        status, message = await asyncio.to_thread(post, f"{client.base_url}completions", *arguments)
        assert status == 400 and re.search(cause, message), message


def test_a_busy_port_is_named(script):
    with script.listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(ValueError, match=f"cannot listen on .*, port {port}"):
            script.listen("127.0.0.1", port)


async def open_sequences(client, count):
    deadline, url = time.monotonic() + 60, str(client.base_url.join("/health"))
    while (found := await client.get(url, cast_to=object)) != {"sequences": count}:
        assert time.monotonic() < deadline, found


async def test_a_client_that_leaves_frees_its_state(client, launcher, monkeypatch):
    generation = importlib.import_module("llama_generation")
    sent, span = [], generation.span
    monkeypatch.setattr(generation, "span", lambda *args: sent.append(args) or span(*args))
    stream = await client.completions.create(**ENDLESS, stream=True)
    assert (await anext(stream)).choices[0].text == "y"
    whole = asyncio.create_task(client.completions.create(**ENDLESS))
    await open_sequences(client, 2)
    waiting = await client.completions.create(**ENDLESS, stream=True)  # for one of the two caches
    await open_sequences(client, 2)
    await stream.close()
    assert (await anext(waiting)).choices[0].text == "y"
    await waiting.close()
    await open_sequences(client, 1)
    whole.cancel()
    await open_sequences(client, 0)
    assert len(sent) < ENDLESS["max_tokens"]  # none of them ran to its end

    await launcher.lose()  # and this pipeline has no restarts
    for request in (open_sequences(client, 0), client.completions.create(**ENDLESS)):
        with pytest.raises(openai.InternalServerError, match=r"503.* lost"):
            await request


@pytest.mark.full
@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.full)])
async def test_the_command_outlives_a_killed_stage_and_ends_on_sigterm(
    examples_folder, tiny, count
):
    arguments = ["--model", "tiny", "--port", 0, "--context", CONTEXT, "--stages", count]
    cached = {  # so that the stage's replacement compiles nothing
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(tiny.parent / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [examples_folder / "serve_llama.py", *arguments]
    with python(*command, env=cached, cwd=tiny.parent) as server:
        line = await asyncio.to_thread(server.stdout.readline)
        assert line.startswith("Serving tiny at http://127.0.0.1:"), line or server.stderr.read()
        async with connect(line.split()[-1]) as client:
            streams = [await client.completions.create(**ENDLESS, stream=True) for _ in range(2)]
            whole = asyncio.create_task(client.completions.create(**ENDLESS))
            await open_sequences(client, 3)
            psutil.Process(server.pid).children()[-1].kill()
            for stream in streams:
                with pytest.raises(openai.APIError, match=r"stage \d.* lost.*SIGKILL"):
                    async for _ in stream:
                        pass
            with pytest.raises(openai.InternalServerError, match=r"503.* lost"):
                await whole
            assert (await chat(client))[:2] == (list(SCRIPT), "stop")
            await open_sequences(client, 0)

            stages = psutil.Process(server.pid).children()
            stream = await client.completions.create(**ENDLESS, stream=True)
            server.terminate()
            with pytest.raises(openai.APIError, match="closed"):
                async for _ in stream:
                    pass
        status, _, err = await finished(server)
    assert status == 0 and "Traceback" not in err, err
    await eventually(lambda: not any(is_running(stage.pid) for stage in stages))
