"""The headline comparison: a training step of SmolLM2-135M's shape, as people really run it."""

from collections.abc import Callable
from itertools import product

from benchmarks.plan import Comparison, Contender, Metric
from benchmarks.workloads import STAGES
from pipeactor.launch.environment import CPU_DEFAULTS, ONE_HEAP

SMOLLM2 = dict(blocks=30, width=576, hidden=1536, heads=9, kv_heads=3, vocabulary=49152)  # noqa: C408
TINY = dict(blocks=30, width=16, hidden=32, heads=2, kv_heads=1, vocabulary=64)  # noqa: C408
BATCHES = {"short": (8, 128), "long": (16, 512)}
VARIANTS = {
    "float32": {"dtype": "float32", "remat": False},
    "remat": {"dtype": "float32", "remat": True},
    "bfloat16": {"dtype": "bfloat16", "remat": False},
}
TUNED = CPU_DEFAULTS | ONE_HEAP
METRICS = [
    Metric("step", "ms"),
    Metric("fastest step", "ms", best=True),
    Metric("largest process", "MiB"),
    Metric("from launch", "s"),
]


def contenders(rows: int, accumulate: int) -> list[Contender]:
    """The peers have the same tuning of glibc's allocator as pipeactor's stages, but for one."""
    ranks = {"ranks": STAGES, "devices": STAGES, "env": TUNED}
    parts = {"microbatches": accumulate, "rows": rows // accumulate}
    return [
        Contender("pipeactor", "llama_pipeactor", {"trainer": {}}),
        Contender("jax", "llama_jax", env=TUNED),
        Contender("jax-untuned", "llama_jax"),
        Contender("jax-fsdp", "llama_sharded", {"form": "fsdp"}, **ranks),
        Contender("jax-spmd", "llama_sharded", {"form": "pipeline"}, **ranks),
        Contender("torch", "train_torch", parts, "torch", env=TUNED),
        Contender("torch-1f1b", "train_torch_pipeline", {"schedule": "1f1b"}, "torch", **ranks),
        Contender(
            "torch-zb-v", "train_torch_pipeline", {"schedule": "zb-v"}, "torch", extra=True, **ranks
        ),
    ]


def comparisons(count: Callable[[int], int], tiny: bool) -> list[Comparison]:
    found = []
    for (batch, (rows, tokens)), (name, variant) in product(BATCHES.items(), VARIANTS.items()):
        # Without remat, the long batch's activations would take 20 GiB in one piece.
        accumulate = 4 if batch == "long" and not variant["remat"] else 1
        workload = (TINY if tiny else SMOLLM2) | variant | {"accumulate": accumulate}
        workload |= {"microbatches": rows, "rows": 1, "tokens": 8 if tiny else tokens}
        # One turn each, since they would not all fit in memory at once.
        workload |= {"count": count(3), "warmup": 2 if batch == "short" else 1, "turns": 1}
        title = f"The real step on {rows} x {tokens} tokens: {name}"
        tolerance = 1e-4 if variant["dtype"] == "float32" else 5e-3
        parts = workload, contenders(rows, accumulate), METRICS
        found.append(Comparison(f"real-{batch}-{name}", title, *parts, tolerance=tolerance))
    return found
