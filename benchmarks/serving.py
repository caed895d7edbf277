"""Compare `pipeactor serve` with llama.cpp over HTTP, on the same cores, with SmolLM2 on 2 stages.

Run it as `python -m benchmarks.serving`, with llama.cpp's `llama-server` and `llama-quantize` on
the PATH, and the packages `gguf` and `openai` installed. Both servers stay up and take turns.
No prompt is used twice, except that a chat's second turn begins with its first.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import huggingface_hub
import openai
import psutil
import tokenizers

from benchmarks import command_line, gguf_file
from benchmarks.machine import peak_mib, processor
from scripts import privileges

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n".join(topics[name] for name in sorted(topics))
"""What Python's `help()` shows, by the Python Software Foundation and its contributors."""
PROMPT_LENGTHS = [12, 40, 24, 96, 16, 64, 8, 32]
CLIENTS, CONTEXT, REPLY, CHAT = 16, 1024, 64, 700
NO_END = {"2": -100}  # so that every reply has its full length
OURS = {
    "float32": ["--dtype", "float32"],
    "int8": ["--quantize", "int8"],
    "bfloat16": ["--dtype", "bfloat16"],
}
THEIRS = {"float32": "F32", "int8": "Q8_0", "bfloat16": "BF16"}


class Running(NamedTuple):
    client: openai.AsyncOpenAI
    pid: int
    start_seconds: float


@functools.cache
def folder() -> Path:
    return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safe*"]))


@functools.cache
def tokenizer() -> Any:
    return tokenizers.Tokenizer.from_file(str(folder() / "tokenizer.json"))


def fresh_text() -> Iterator[int]:
    return iter(tokenizer().encode(" ".join(TEXT.split())).ids)


@contextlib.asynccontextmanager
async def running(*command: object) -> AsyncIterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    # A server may close a connection just as it is being used again.
    options = {"api_key": "none", "http_client": direct, "default_headers": {"Connection": "close"}}
    arguments, started = [*map(str, command), "--port", str(port)], time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(arguments, stdout=log, stderr=log) as server,
    ):
        try:
            async with openai.AsyncOpenAI(
                max_retries=0, base_url=f"http://127.0.0.1:{port}/v1", **options
            ) as api:
                while server.poll() is None and time.perf_counter() < started + 600:
                    with contextlib.suppress(openai.APIError):
                        await api.get(f"http://127.0.0.1:{port}/health", cast_to=object)
                        break
                    await asyncio.sleep(0.1)
                else:
                    log.seek(0)
                    sys.exit(f"{arguments[0]} did not start:\n{log.read()[-2000:]}")
                yield Running(api, server.pid, time.perf_counter() - started)
        finally:
            server.terminate()


def ours(kind: str) -> contextlib.AbstractAsyncContextManager[Running]:
    command = sys.executable, "-m", "pipeactor", "serve", folder(), "--name", MODEL
    return running(*command, "--stages", 2, *OURS[kind])


def theirs(kind: str, scratch: Path) -> contextlib.AbstractAsyncContextManager[Running]:
    if not (wide := scratch / "F32.gguf").exists():
        gguf_file.write(folder(), wide)
    if not (path := scratch / f"{THEIRS[kind]}.gguf").exists():
        subprocess.run(
            ["llama-quantize", wide, path, THEIRS[kind]], check=True, capture_output=True
        )
    sizes = "--parallel", CLIENTS, "--ctx-size", CLIENTS * CONTEXT
    return running(
        "llama-server", "--model", path, "--threads", len(os.sched_getaffinity(0)), *sizes
    )


async def complete(client: Any, prompt: list[int]) -> str:
    options = {"max_tokens": REPLY, "temperature": 0, "logit_bias": NO_END}
    stream = await client.completions.create(model=MODEL, prompt=prompt, stream=True, **options)
    choices = [chunk.choices[0] async for chunk in stream]
    assert choices[-1].finish_reason == "length"
    return "".join(choice.text for choice in choices)


async def throughput(client: Any, waves: list[list[list[int]]]) -> tuple[float, list[str]]:
    """Tokens a second, with the time for the prompts. A wave's requests are sent together."""
    texts, started = [], time.perf_counter()
    for wave in waves:
        texts += await asyncio.gather(*(complete(client, prompt) for prompt in wave))
    return REPLY * len(texts) / (time.perf_counter() - started), texts


async def next_turn(client: Any, passage: str) -> tuple[float, list[str]]:
    """The milliseconds to the first token of the second reply."""
    create = functools.partial(client.chat.completions.create, model=MODEL, temperature=0)
    messages = [{"role": "user", "content": f"{passage}\nSummarize that."}]
    reply = (await create(messages=messages, max_tokens=32, logit_bias=NO_END)).choices[0].message
    messages += [{"role": "assistant", "content": reply.content}]
    messages += [{"role": "user", "content": "Thank you. Which part of it matters most, and why?"}]
    started, times = time.perf_counter(), []
    async for chunk in await create(messages=messages, max_tokens=4, stream=True):
        times += [time.perf_counter()] * bool(chunk.choices[0].delta.content)
    return 1000 * (times[0] - started), [reply.content]


def memory_mib(server: Running) -> float:
    family = [server.pid, *(each.pid for each in psutil.Process(server.pid).children(True))]
    return sum(map(peak_mib, family))


def row(name: str, figures: list[list[float]], more_is_better: bool = True) -> None:
    own, other = map(statistics.median, zip(*figures, strict=True))
    leads = [a / b if more_is_better else b / a for a, b in figures]
    spread = f" ({min(leads):.2f} to {max(leads):.2f})" * (len(leads) > 1)
    print(
        f"| {name} | {own:.4g} | {other:.4g} | {statistics.median(leads):.2f}{spread} |", flush=True
    )


async def compare(kind: str, rounds: int, scratch: Path) -> None:
    text, lengths, agreed = fresh_text(), itertools.cycle(PROMPT_LENGTHS), []

    def prompts(count: int) -> list[list[int]]:
        return [list(itertools.islice(text, next(lengths))) for _ in range(count)]

    async def in_turn(measure: Any, work: Any) -> list[float]:
        figures, texts = zip(*[await measure(each.client, work) for each in servers], strict=True)
        agreed.extend(a == b for a, b in zip(*texts, strict=True))
        return list(figures)

    async def alone() -> list[float]:
        """They take turns after each request, since a machine's speed drifts."""
        rates = [await in_turn(throughput, [[each]]) for each in prompts(len(PROMPT_LENGTHS))]
        return list(map(statistics.harmonic_mean, zip(*rates, strict=True)))

    async with theirs(kind, scratch) as other, ours(kind) as own:
        servers = own, other
        print(f"| {kind} | pipeactor | llama.cpp, {THEIRS[kind]} | lead |")
        row("start, s", [[each.start_seconds for each in servers]], False)
        many = [await in_turn(throughput, [prompts(CLIENTS)]) for _ in range(rounds)]
        row(f"{CLIENTS} clients, first round, tokens/s", many[:1])
        row(f"{CLIENTS} clients, all rounds", many)
        row("peak memory of all processes, MiB", [list(map(memory_mib, servers))], False)
        row("1 client, tokens/s", [await alone() for _ in range(rounds)])
        chats = (tokenizer().decode(list(itertools.islice(text, CHAT - 70))) for _ in range(rounds))
        row("a chat's next turn, ms", [await in_turn(next_turn, each) for each in chats], False)
    print(f"{sum(agreed)} of {len(agreed)} replies were the same\n")
    if kind == "float32" and sum(agreed) < 0.75 * len(agreed):  # llama.cpp's cache is float16
        sys.exit("the servers do not run the same model")


async def perplexity(kind: str, windows: int) -> float:
    tokens = list(fresh_text())
    starts = range(0, len(tokens), len(tokens) // windows)[:windows]
    async with ours(kind) as server:
        options = {"model": MODEL, "max_tokens": 0, "echo": True, "logprobs": 0}
        reply = await server.client.completions.create(
            prompt=[tokens[i : i + 512] for i in starts], **options
        )
    scores = [each for choice in reply.choices for each in choice.logprobs.token_logprobs[1:]]
    return math.exp(-statistics.fmean(scores))


async def main() -> None:
    args = command_line.parse("benchmarks.serving", __doc__, 3, [*OURS, "perplexity"])
    print(processor())
    with tempfile.TemporaryDirectory() as scratch:
        for section in args.sections or [*OURS, "perplexity"]:
            if section in OURS:
                await compare(section, 1 if args.tiny else args.rounds, Path(scratch))
                continue
            wide, narrow = [
                await perplexity(k, 1 if args.tiny else 16) for k in ("float32", "int8")
            ]
            print(
                f"perplexity: {wide:.3f} in float32, {narrow:.3f} in int8: {narrow / wide - 1:+.2%}"
            )


if __name__ == "__main__":
    privileges.drop()
    warnings.filterwarnings("ignore", "deprecated")  # the client says so of /v1/completions
    asyncio.run(main())
