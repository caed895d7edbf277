"""The chain's measurements for peers that submit a call and collect its result later."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.measure import Laps, Result, Settings
from benchmarks.workloads import IN_FLIGHT, fingerprint, payload, size_label


def measure_chain(
    settings: Settings, submit: Callable[[np.ndarray], Any], collect: Callable[[Any], np.ndarray]
) -> Result:
    # No result is kept beyond its statement: Ray's may be views of a buffer that it must reuse.
    result = Result()
    for size, count in settings.sizes:
        x = payload(size)
        for _ in (latency := Laps(count, warmup=IN_FLIGHT)):
            collect(submit(x))
        for _ in (stream := Laps(1, warmup=1)):
            pending: deque[Any] = deque()
            for _ in range(2 * count):
                if len(pending) == IN_FLIGHT:
                    collect(pending.popleft())
                pending.append(submit(x))
            while pending:
                collect(pending.popleft())
        result.metrics[f"latency, {size_label(size)}"] = latency.median_ms
        result.metrics[f"throughput, {size_label(size)}"] = 2 * count / stream.seconds[0]
        result.answer += fingerprint(collect(submit(x)))
    return result
