"""Text generation for several sequences at once, by examples/gpt2.py."""

import asyncio

from gpt2 import generate, make_pipeline
from gpt2_model import Checkpoint

from benchmarks.measure import Laps, Result, Settings, main


async def run(settings: Settings) -> Result:
    checkpoint = Checkpoint.find(settings.model)
    prompts = [
        checkpoint.tokenizer.encode(f"Chapter {number}. It was late when").ids
        for number in range(1, settings.sequences + 1)
    ]
    length = max(map(len, prompts)) + settings.count
    async with make_pipeline(checkpoint, length, stages=settings.stages) as pipe:
        await generate(pipe, prompts[0], 2)  # compiles
        for _ in (laps := Laps(1)):
            texts = await asyncio.gather(*(generate(pipe, p, settings.count) for p in prompts))
    tokens = [token for text in texts for token in text]
    return Result({"generation": len(tokens) / laps.seconds[0]}, tokens)


if __name__ == "__main__":
    main(lambda settings: asyncio.run(run(settings)))
