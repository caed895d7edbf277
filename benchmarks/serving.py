"""The requests of the serving benchmark, and the figures that come from their tokens' times."""

import time
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Result, Settings

TEXT = Path(__file__).parents[1] / "pipeactor" / "demo" / "story.txt"
PROMPT_LENGTHS = [12, 40, 24, 96, 16, 64, 8, 32]
FEWEST_REQUESTS = 4  # so that a lone client meets several lengths
FIGURES = {
    "throughput": "tokens/s",
    "median first token": "ms",
    "p99 first token": "ms",
    "median between tokens": "ms",
    "p99 between tokens": "ms",
}


@dataclass
class Reply:
    """The tokens for a request that is sent now, and when each arrived."""

    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=lambda: [time.perf_counter()])

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.times.append(time.perf_counter())


def waves(tokenizer: Any, clients: int) -> list[list[list[int]]]:
    """Prompts, one for each client in each wave. A client sends its next when it has its reply."""
    text = tokenizer.encode(TEXT.read_text()).ids
    count = -(-FEWEST_REQUESTS // clients) * clients
    prompts = [
        list(islice(cycle(text), 17 * index, 17 * index + length))
        for index, length in zip(range(count), cycle(PROMPT_LENGTHS))
    ]
    return [prompts[start : start + clients] for start in range(0, count, clients)]


def context(settings: Settings) -> int:
    """The capacity of a KV cache, for the contenders that fix it."""
    return max(256, max(PROMPT_LENGTHS) + settings.count)


def label(figure: str, clients: int) -> str:
    return f"{figure}, {clients} client{'s' * (clients > 1)}"


def result(runs: dict[int, list[Reply]]) -> Result:
    """From the replies at each number of clients."""
    metrics = {}
    for clients, replies in runs.items():
        times = np.array([reply.times for reply in replies])
        waits = 1000 * np.diff(times)
        first, between = waits[:, 0], waits[:, 1:]
        values = [waits.size / np.ptp(times), *np.percentile(first, [50, 99])]
        values += [*np.percentile(between, [50, 99])]
        metrics |= {label(name, clients): float(v) for name, v in zip(FIGURES, values, strict=True)}
    return Result(metrics, [t for replies in runs.values() for r in replies for t in r.tokens])
