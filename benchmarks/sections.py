"""Every comparison that the benchmark makes."""

from dataclasses import replace

from benchmarks import real_step
from benchmarks.plan import Comparison, Contender, Metric
from benchmarks.workloads import IN_FLIGHT, STAGES, size_label
from pipeactor.launch.environment import CPU_DEFAULTS

KIB, MIB = 1 << 10, 1 << 20
TURNS = 3
ONE_CORE = "jax-one-core"
PLAIN = {"schedule": "1f1b", "restarts": 0, "snapshot_every": 100, "trace": False}


def ours(name: str, extra: bool = False, **options: object) -> Contender:
    return Contender(
        f"pipeactor-{name}", "train_pipeactor", PLAIN | options, extra=extra, serial=ONE_CORE
    )


def torch_pipeline(schedule: str, extra: bool = False) -> Contender:
    return Contender(
        f"torch-{schedule}",
        "train_torch_pipeline",
        {"schedule": schedule},
        needs="torch",
        ranks=STAGES,
        devices=STAGES,
        extra=extra,
        serial="torch-one-core",
    )


def spmd(name: str, unroll: bool) -> Contender:
    options = {"unroll": unroll, "schedule": "gpipe"}  # the order that differentiation gives it
    return Contender(name, "train_spmd", options, devices=STAGES, extra=unroll, serial=ONE_CORE)


def spectrax(schedule: str) -> Contender:
    """It runs only when asked for, since SpectraX 0.1.4 cannot be imported with JAX 0.12."""
    return Contender(
        f"spectrax-{schedule}",
        "train_spectrax",
        {"schedule": schedule},
        needs="spectrax",
        devices=STAGES,
        isolated=True,  # it imports clients for cloud storage
        extra=True,
        serial=ONE_CORE,
    )


def ray(name: str, compiled: bool, pin: bool) -> Contender:
    options = {"compiled": compiled, "pin": pin}
    return Contender(name, "chain_ray", options, "ray", isolated=True, extra=not (pin or compiled))


def one_jax(name: str, one_core: bool, whole_batch: bool) -> Contender:
    options = {"whole_batch": whole_batch}
    return Contender(name, "train_jax", options, one_core=one_core, extra=one_core and whole_batch)


def encoder(name: str, env: dict[str, str] | None = None, **options: object) -> Contender:
    usual = {"schedule": "1f1b", "mixes": True}
    return Contender(f"pipeactor-{name}", "contrastive_pipeactor", usual | options, env=env or {})


CHAIN = [
    Contender("pipeactor", "chain_pipeactor"),
    Contender("bare", "chain_bare", {"inline_bytes": 0}),
    Contender("bare-inline", "chain_bare", {"inline_bytes": 256 * KIB}),
    ray("ray-compiled-graph", compiled=True, pin=True),
    ray("ray-compiled-graph-unpinned", compiled=True, pin=False),
    ray("ray-actors", compiled=False, pin=True),
    ray("ray-actors-unpinned", compiled=False, pin=False),
]
COMPUTE = [
    Contender("pipeactor", "compute_pipeactor", serial=ONE_CORE),
    Contender("jax-one-core", "compute_jax", one_core=True),
    Contender("jax-one-core-twice", "compute_jax", ranks=STAGES, devices=STAGES),
    Contender("jax-all-cores", "compute_jax", extra=True),
]
TRAIN = [
    ours("1f1b"),
    ours("gpipe", schedule="gpipe", extra=True),
    ours("interleaved", schedule="interleaved", extra=True),
    ours("zb-h1", schedule="zb-h1"),
    ours("zb-v", schedule="zb-v"),
    one_jax("jax-one-core", one_core=True, whole_batch=False),
    # One copy on each core shows how much the first slows down when the other is busy too.
    Contender(
        "jax-one-core-twice", "train_jax", {"whole_batch": False}, ranks=STAGES, devices=STAGES
    ),
    one_jax("jax-all-cores", one_core=False, whole_batch=False),
    one_jax("jax-one-core-whole-batch", one_core=True, whole_batch=True),
    one_jax("jax-all-cores-whole-batch", one_core=False, whole_batch=True),
    spmd("jax-spmd", unroll=False),
    spmd("jax-spmd-unrolled", unroll=True),
    *map(spectrax, ("1f1b", "gpipe", "interleaved", "zb-h1", "zb-v")),
    Contender("torch-one-core", "train_torch", needs="torch", one_core=True),
    torch_pipeline("1f1b"),
    torch_pipeline("zb-v"),
    torch_pipeline("gpipe", extra=True),
    torch_pipeline("interleaved", extra=True),
    torch_pipeline("interleaved-zb", extra=True),
]
# Two chunks for each stage pay when the matrices are large, and unrolling when they are small.
TRAIN_SMALL = [
    replace(c, extra="zb-v" in c.name or (c.extra and "unrolled" not in c.name)) for c in TRAIN
]
# torch's contenders train either model. Unrolled, the SPMD pipeline would compile 68 blocks.
TRANSFORMER = [
    c if c.needs == "torch" else replace(c, module=c.module.replace("train", "transformer"))
    for c in TRAIN
    if "unrolled" not in c.name
]
STARTUP = [
    c for c in TRAIN if c.name in ("pipeactor-1f1b", "jax-all-cores", "jax-spmd", "torch-1f1b")
]
OVERHEAD = [
    ours("1f1b"),
    ours("restarts", restarts=1),
    ours("snapshots", restarts=1, snapshot_every=1),
    ours("trace", trace=True),
]
MASKED = [
    Contender(f"pipeactor-{form}-{loss}", "loss_pipeactor", {"form": form, "masked": masked})
    for form in ("layers", "model")
    for loss, masked in (("masked", True), ("mean", False))
]
CONTRASTIVE = [encoder("mean", mixes=False), encoder("contrastive")]
# glibc then gives back every array that is freed, so what is resident is what is in use.
EAGER_FREE = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "MALLOC_TOP_PAD_": "0",
    "MALLOC_TRIM_THRESHOLD_": "0",
}
CONTRASTIVE_MEMORY = [
    encoder(f"{schedule}-{count}", EAGER_FREE, schedule=schedule, microbatches=count)
    for schedule in ("1f1b", "gpipe")
    for count in (8, 32)
]
ALL_REDUCE = [
    Contender("pipeactor", "all_reduce_pipeactor"),
    Contender("bare", "all_reduce_bare", {"add": True}, ranks=STAGES, env=CPU_DEFAULTS),
    Contender("bare-pulls-only", "all_reduce_bare", {"add": False}, ranks=STAGES, env=CPU_DEFAULTS),
    Contender("torch-distributed", "all_reduce_torch", needs="torch", ranks=STAGES, devices=STAGES),
]
PULL = [
    Contender("pipeactor", "pull_pipeactor", {"memlock": None}),
    Contender("pipeactor-64-KiB", "pull_pipeactor", {"memlock": 64 * KIB}),
    Contender("pipeactor-root", "pull_pipeactor", {"memlock": None}, exempt=True),
]
MEMORY = [
    Contender("jax-all-cores", "memory_jax"),
    Contender("pipeactor", "memory_pipeactor", {"stages": 4}),
]
MEMORY_FORMS = [
    ("memory", "layers", "a list of layers"),
    ("memory-model", "unrolled", "a Model"),
    ("memory-scanned", "scanned", "a scanned Model"),
]
SAVING = [
    Contender(f"pipeactor-{name}", "save_pipeactor", {"wait": name == "waiting"})
    for name in ("waiting", "background")
]
GROWTH = [Contender("pipeactor", "growth_pipeactor", PLAIN)]
GPT2 = [
    Contender("pipeactor-1-stage", "gpt2_pipeactor", {"stages": 1}, needs="tokenizers"),
    Contender("pipeactor-2-stages", "gpt2_pipeactor", {"stages": 2}, needs="tokenizers"),
]


def comparisons(
    length: float = 1.0,
    tiny: bool = False,
    turns: int = TURNS,
) -> list[Comparison]:
    """`length` multiplies every timed loop. `tiny` shrinks the work, to check that it runs."""

    def count(usual: int) -> int:
        return 2 if tiny else max(1, round(usual * length))

    def model(width: int, rows: int, blocks: int = 8, microbatches: int = 16) -> dict[str, int]:
        if tiny:
            return {"width": 16, "rows": 2, "blocks": 4, "microbatches": 4}
        return {"width": width, "rows": rows, "blocks": blocks, "microbatches": microbatches}

    def sizes(counts: dict[int, int]) -> list[tuple[int, int]]:
        return [(size, count(n)) for size, n in counts.items() if size <= MIB or not tiny]

    small = model(64, 8) | {"count": count(40), "warmup": 1 if tiny else 10, "turns": turns}
    large = model(512, 128) | {"count": count(2), "warmup": 1, "turns": turns}
    transformer = model(256, 1) | {"count": count(2), "warmup": 1, "turns": turns}
    transformer |= {"tokens": 8, "vocabulary": 64} if tiny else {"tokens": 128, "vocabulary": 8192}
    short = {"count": count(4), "warmup": 1, "turns": turns}
    medium = model(256, 96) | short
    short_transformer = transformer | short | {"tokens": 8 if tiny else 32}
    encoding = short_transformer | model(256, 1, blocks=4, microbatches=32)
    calls = sizes({KIB: 1000, MIB: 80, 16 * MIB: 16})
    reductions = sizes({4: 300, MIB: 100, 64 * MIB: 8})
    pulls = sizes({MIB: 60, 4 * MIB: 30, 16 * MIB: 10, 64 * MIB: 4})
    steps = [Metric("step", "ms", ideal=True), Metric("fastest step", "ms", best=True, ideal=True)]
    return [
        *real_step.comparisons(count, tiny),
        Comparison(
            "chain",
            f"Two stages of x + 1: latency of one call, throughput with {IN_FLIGHT} in flight",
            {"sizes": calls},
            CHAIN,
            [
                Metric(f"{kind}, {size_label(size)}", unit)
                for kind, unit in (("latency", "ms"), ("throughput", "calls/s"))
                for size, _ in calls
            ],
        ),
        Comparison(
            "compute",
            "Compute-bound inference: the large model's forward pass",
            model(512, 128) | {"count": count(128)},
            COMPUTE,
            [
                Metric("throughput", "calls/s", ideal=True),
                Metric("fastest stretch", "calls/s", best=True, ideal=True),
            ],
        ),
        Comparison("train-small", "Small training step", small, TRAIN_SMALL, steps),
        Comparison(
            "startup",
            "Time to the first loss of the small training step",
            small,
            STARTUP,
            [Metric("from launch", "s"), Metric("after imports", "s")],
        ),
        Comparison("train-large", "Large training step", large, TRAIN, steps),
        Comparison("train-transformer", "Transformer step", transformer, TRANSFORMER, steps),
        Comparison(
            "overhead",
            "Large training step with restarts=1, with a snapshot after every step too, and traced",
            large,
            OVERHEAD,
            [Metric("step", "ms")],
            ratio="share",
        ),
        *(
            Comparison(
                f"masked-{name}",
                f"A masked mean and a plain mean: {title}",
                workload,
                MASKED,
                [
                    Metric("step", "ms"),
                    Metric("fastest step", "ms", best=True),
                    Metric("from launch", "s"),
                ],
            )
            for name, title, workload in (
                ("small", "the small step", small),
                ("medium", "a medium step", medium),
                ("transformer", "the transformer on short rows", short_transformer),
            )
        ),
        Comparison(
            "contrastive",
            "An encoder's step with a mean loss, and in two phases with a contrastive loss",
            encoding | {"tokens": 8 if tiny else 64},
            CONTRASTIVE,
            [Metric("step", "ms"), Metric("fastest step", "ms", best=True)],
            ratio="share",
        ),
        Comparison(
            "contrastive-memory",
            "What a contrastive step adds to a stage's resident memory, by number of microbatches",
            encoding | {"rows": 2, "tokens": 8 if tiny else 128, "count": 1, "turns": 1},
            CONTRASTIVE_MEMORY,
            [Metric(f"stage {stage}", "MiB") for stage in range(STAGES)],
            ratio="share",
            once=True,
            cpu_only=True,
        ),
        Comparison(
            "pull",
            "An array's way between two ranks, at memlock limits of 8 MiB and 64 KiB, and as root",
            {"sizes": pulls},
            PULL,
            [Metric(size_label(size), "MiB/s") for size, _ in pulls],
            cpu_only=True,
        ),
        Comparison(
            "all-reduce",
            "all_reduce on two ranks",
            {"sizes": reductions},
            ALL_REDUCE,
            [Metric(size_label(size), "ms") for size, _ in reductions],
        ),
        *(
            Comparison(
                section,
                f"Peak resident memory under AdamW, in one process and on four stages: {title}",
                # 1 GiB of parameters
                model(1024, 8, blocks=32, microbatches=4) | {"steps": 2, "form": form},
                MEMORY,
                [Metric("largest process", "MiB"), Metric("caller", "MiB")],
                ratio="share",
                once=True,
                cpu_only=True,
            )
            for section, form, title in MEMORY_FORMS
        ),
        Comparison(
            "saving",
            "A save of 1,152 MiB that replaces another, on the disk of TMPDIR",
            # A block of width 1024 has 32 MiB of weights, and twice as much of AdamW's state.
            model(1024, 4, blocks=12, microbatches=1) | {"count": count(3), "warmup": 1},
            SAVING,
            [Metric(name, "ms") for name in ("pause", "next step", "both done")],
            ratio="share",
        ),
        Comparison(
            "growth",
            "The time that ten times as many take",
            model(64, 8, microbatches=8) | {"leaves": 50, "count": count(20), "warmup": 2},
            GROWTH,
            [Metric(name, "times") for name in ("microbatches", "layers", "leaves")],
            once=True,
        ),
        Comparison(
            "gpt2",
            "distilgpt2 with 8 concurrent sequences",
            {"model": "distilbert/distilgpt2", "sequences": 8, "count": count(16)},
            GPT2,
            [Metric("generation", "tokens/s")],
        ),
    ]
