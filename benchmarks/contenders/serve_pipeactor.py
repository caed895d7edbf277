"""Concurrent clients of examples/llama_generation.py, which is written for one sequence."""

import asyncio
from collections.abc import Sequence

from llama_checkpoint import Checkpoint
from llama_generation import generate, make_pipeline

import pipeactor as pa
from benchmarks import serving
from benchmarks.machine import cpu_seconds
from benchmarks.measure import Result, Settings, main
from benchmarks.serving import Reply

MOST_WARMUPS = 32  # a pass may find only one more size for each stage to compile
QUIET_WARMUPS = 3  # in a row, since timing decides which sizes a pass asks for


async def serve(pipe: pa.Pipeline, waves: list[list[list[int]]], count: int) -> list[Reply]:
    async def client(prompts: Sequence[list[int]]) -> list[Reply]:
        replies = []
        for prompt in prompts:
            replies.append(reply := Reply())
            async for token in generate(pipe, prompt, count):
                reply.add(token)
        return replies

    by_client = await asyncio.gather(*map(client, zip(*waves, strict=True)))
    return [reply for wave in zip(*by_client, strict=True) for reply in wave]


async def wait_until_idle(pipe: pa.Pipeline) -> None:
    """The stages compile for new batch sizes in the background."""
    for _ in range(2000):
        before = sum(cpu_seconds(worker.pid) for worker in pipe.workers)
        await asyncio.sleep(0.25)
        if sum(cpu_seconds(worker.pid) for worker in pipe.workers) - before < 0.05:
            return


async def compile_seconds(pipe: pa.Pipeline) -> float:
    await wait_until_idle(pipe)
    return sum(rank.compile_s for rank in await pipe.stats())


async def warm_up(pipe: pa.Pipeline, waves: list[list[list[int]]], count: int) -> float:
    """Serve until nothing more is compiled. Gives the seconds of all compiling so far."""
    compiled = [await compile_seconds(pipe)]
    for _ in range(MOST_WARMUPS):
        await serve(pipe, waves, count)
        compiled.append(await compile_seconds(pipe))
        if compiled.count(compiled[-1]) > QUIET_WARMUPS:
            break
    return compiled[-1]


async def run(settings: Settings) -> Result:
    model, runs, late = Checkpoint.find(settings.model), {}, 0.0
    tokenizer, notes = model.load_tokenizer(), {}
    async with make_pipeline(model, serving.context(settings), **settings.pipeline) as pipe:
        for clients in settings.clients:
            waves = serving.waves(tokenizer, clients)
            compiled = await warm_up(pipe, waves, min(settings.count, 6))
            old = (await pipe.stats())[-1]
            runs[clients] = [
                await serve(pipe, waves, settings.count) for _ in serving.turns(settings)
            ]
            new = (await pipe.stats())[-1]
            batch = (new.calls - old.calls) / (new.programs - old.programs)
            notes[serving.label("mean batch", clients)] = batch
            late += await compile_seconds(pipe) - compiled
    result = serving.result(runs)
    result.metrics |= notes | {"seconds compiled while timed": late}  # shown as each run ends
    return result


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
