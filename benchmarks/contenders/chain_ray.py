"""The chain on Ray: plain actor calls, or a Compiled Graph over the same actors."""

import os
import socket

import numpy as np
import ray
from ray.dag import InputNode

from benchmarks.chain import measure_chain
from benchmarks.machine import core_share, gpu_share, pin
from benchmarks.measure import Result, Settings, main
from benchmarks.workloads import IN_FLIGHT, STAGES

_kept: list[object] = []


@ray.remote
class Stage:
    def __init__(self, cores: list[int], env: dict[str, str]) -> None:
        pin(cores)
        os.environ.update(env)
        import jax  # only now, because XLA sizes its thread pools by the cores that it may use

        self.increment = jax.jit(lambda x: x + 1)

    def call(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.increment(x))


def run(settings: Settings) -> Result:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Ray probes outside addresses, so it runs only with loopback alone")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init(
        address="local",
        num_cpus=STAGES,
        include_dashboard=False,
        object_store_memory=2 << 30,
        _node_ip_address="127.0.0.1",
        _temp_dir=settings.scratch,
    )
    first, second = (
        Stage.remote(
            core_share(rank, STAGES) if settings.pin else core_share(0, 1), gpu_share(rank)
        )
        for rank in range(STAGES)
    )
    if not settings.compiled:
        return measure_chain(settings, lambda x: second.call.remote(first.call.remote(x)), ray.get)
    with InputNode() as x:
        graph = second.call.bind(first.call.bind(x))
    compiled = graph.experimental_compile(
        _buffer_size_bytes=max(size for size, _ in settings.sizes) + (1 << 16),
        _max_inflight_executions=IN_FLIGHT,
        _submit_timeout=120,
    )
    _kept.append(compiled)  # collecting it would start its teardown
    return measure_chain(settings, compiled.execute, lambda ref: ref.get(timeout=120))


if __name__ == "__main__":
    main(run)
    # A Compiled Graph's teardown can stall. Ray's processes end with this PID namespace.
    os._exit(0)
