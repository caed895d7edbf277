"""The requests of the serving benchmark, and the figures that come from their tokens' times."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Result, Settings, pause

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


Runs = dict[int, list[list[Reply]]]
"""By the number of clients, the replies of each turn."""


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


def turns(settings: Settings) -> Iterator[None]:
    """The passes over the requests for one number of clients."""
    for _ in range(settings.turns):
        pause(settings)
        yield


def figures(replies: list[Reply]) -> list[float]:
    """Those of one turn, in the order of `FIGURES`."""
    times = np.array([reply.times for reply in replies])
    waits = 1000 * np.diff(times)
    first, between = (np.percentile(each, [50, 99]) for each in (waits[:, 0], waits[:, 1:]))
    return [waits.size / np.ptp(times), *first, *between]


def result(runs: Runs) -> Result:
    """Each figure is the median of its turns."""
    made = Result()
    for clients, by_turn in runs.items():
        values = np.median([figures(replies) for replies in by_turn], axis=0).tolist()
        made.metrics |= {label(name, clients): v for name, v in zip(FIGURES, values, strict=True)}
        made.answer += [token for replies in by_turn for reply in replies for token in reply.tokens]
    return made
