import asyncio
import itertools
import json
import os
import signal
import time
from collections import Counter
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.support import eventually


async def test_stats_answer_while_a_stage_computes_and_name_the_bottleneck(signal_named):
    entered, release = signal_named("entered"), signal_named("release")

    def slow(params, x):
        entered.set()
        release.wait()
        return x

    layers = [pa.Layer(lambda params, x: x, jit=False), pa.Layer(slow, jit=False)]
    async with pa.Pipeline(layers, stages=2, launcher=pa.InProcess()) as pipe:
        assert "none yet" in str(await pipe.stats())
        call = asyncio.ensure_future(pipe(0))
        await eventually(entered.is_set)
        before = await pipe.stats()
        while (during := await pipe.stats())[1].busy_s < before[1].busy_s + before[0].busy_s + 0.2:
            assert during[1].idle_s == before[1].idle_s
        release.set()
        await call
    assert during[0].idle_s > before[0].idle_s
    assert during.bottleneck.rank == 1
    heading, _, second, verdict = str(during).splitlines()
    assert heading.split()[:3] == ["rank", "stage", "layers"]
    assert second.split()[:4] == ["1", "1", "1", f"{during[1].busy_s:.3f}"]
    assert verdict.startswith("bottleneck: stage 1 (rank 1)")


async def test_stats_count_bytes_and_sequences():
    counter = pa.Layer(lambda params, x, state: (x, state + 1), state=np.int32(0))
    async with pa.Pipeline([counter] * 2, stages=2, launcher=pa.InProcess()) as pipe:
        async with pipe.sequence() as sequence:
            await sequence((np.ones(1 << 20, np.uint8), np.ones(100, np.uint8)))
            during = await pipe.stats()
        after = await pipe.stats()
    assert [(rank.bytes_pulled, rank.bytes_inline) for rank in during] == [(0, 0), (1 << 20, 100)]
    assert [rank.sequences for rank in during] == [1, 1]
    assert [(rank.sequences, rank.bytes_pinned) for rank in after] == [(0, 0), (0, 0)]
    assert all(rank.compile_s > 0 for rank in after)


X = np.ones((8, 4), np.float32)


def scale(w, x):
    return x * w


def trainer(schedule="1f1b", **options):
    layers = [pa.Layer(scale, np.ones(4, np.float32)) for _ in range(4)]
    options = {"stages": 2, "microbatches": 4, "launcher": pa.InProcess(), **options}
    return pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(0.1), schedule=schedule, **options)


def read(path, phase="X"):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == phase]


def of_kind(path, *kinds):
    return [event for event in read(path) if event["cat"] in kinds]


def enclosing(point, slices):
    (found,) = [
        s for s in slices if s["pid"] == point["pid"] and s["ts"] < point["ts"] < s["ts"] + s["dur"]
    ]
    return found


@pytest.mark.parametrize(
    ("schedule", "ranks", "kinds"),
    [
        ("1f1b", (0, 1), ("forward", "backward")),
        ("gpipe", (0, 1), ("forward", "backward")),
        ("zb-v", (0, 1, 1, 0), ("forward", "input gradient", "weight gradient")),
    ],
)
async def test_a_step_has_every_action_once_and_no_receive_before_its_send(
    tmp_path, schedule, ranks, kinds
):
    path = tmp_path / "run.json"
    async with trainer(schedule) as model:
        await model.step(X, None)
        async with model.trace(path):
            await model.step(X, None)
    passes = of_kind(path, "forward", "backward", "input gradient", "weight gradient")
    actions = [(e["pid"], e["cat"], e["args"]["piece"], e["args"]["microbatch"]) for e in passes]
    assert sorted(actions) == sorted(
        (rank, kind, piece, microbatch)
        for (piece, rank), kind, microbatch in itertools.product(enumerate(ranks), kinds, range(4))
    )
    assert {event["args"]["step"] for event in passes} == {1}
    fused = Counter(
        (e["args"]["piece"], e["args"]["microbatch"]) for e in passes if "fused" in e["args"]
    )
    assert all(key[0] == len(ranks) - 1 and count == 2 for key, count in fused.items())
    assert len(fused) == 4 or schedule != "1f1b"
    for kind in ("update", "reduce"):
        assert {event["pid"] for event in of_kind(path, kind)} == {0, 1}
    assert not of_kind(path, "compile")

    crossings = sum(a != b for a, b in itertools.pairwise(ranks))
    transfers = [e for e in of_kind(path, "transfer") if e["args"]["of"] != "reduction"]
    tails, heads = ({e["id"]: e for e in read(path, phase)} for phase in "sf")
    assert len(transfers) == len(tails) == len(heads) == 2 * 4 * crossings
    assert all(transfer["dur"] > 0 for transfer in transfers)
    for id, tail in tails.items():
        assert tail["ts"] < heads[id]["ts"]
        sender, receiver = enclosing(tail, passes), enclosing(heads[id], passes)
        assert sender["cat"] == receiver["cat"]
        assert sender["args"]["microbatch"] == receiver["args"]["microbatch"]
        direction = 1 if sender["cat"] == "forward" else -1
        assert receiver["args"]["piece"] == sender["args"]["piece"] + direction

    (bubble,) = json.loads(path.read_text())["otherData"]["bubbles"]
    window = max(e["ts"] + e["dur"] for e in passes) - min(e["ts"] for e in passes)
    idle = 1 - sum(e["dur"] for e in passes) / (2 * window)
    assert bubble["measured_bubble"] == pytest.approx(idle, abs=1e-4)


@pytest.mark.parametrize("stack", [1, 2])
@pytest.mark.sample("2")
async def test_a_step_in_two_phases_has_each_phase_and_the_work_on_the_whole_batch(tmp_path, stack):
    def first(w, x):
        return x * w, jnp.var(x * w, axis=0)

    layers = [pa.Layer(first, np.ones(4, "f4")), pa.Layer(lambda w, x: (x[0] * w, x[1]), X[0])]
    options = {"stages": 2, "microbatches": 4, "stack": stack, "launcher": pa.InProcess()}
    path = tmp_path / "run.json"
    async with pa.Trainer(
        layers, lambda y, _: (y[0] @ y[0].T).std() + y[1].sum(), optax.sgd(0.1), **options
    ) as model:
        for each in (path, tmp_path / "run.svg"):
            async with model.trace(each):
                await model.value_and_grad(np.float32(np.arange(32).reshape(8, 4)), None)
    passes = of_kind(path, "forward", "backward")
    found = [(e["args"]["phase"], e["pid"], e["cat"], e["args"]["microbatch"]) for e in passes]
    kinds = "backward", "forward"
    assert sorted(found) == list(itertools.product((1, 2), (0, 1), kinds, range(4)))
    assert {event["pid"] for event in of_kind(path, "whole batch")} == {0, 1}
    tails, heads = ({e["id"]: e for e in read(path, phase)} for phase in "sf")
    assert len(tails) == 2 * 2 * 4
    for id, tail in tails.items():
        sender, receiver = (enclosing(end, passes)["args"] for end in (tail, heads[id]))
        assert all(sender[name] == receiver[name] for name in ("phase", "microbatch"))
    transfers = [e["args"] for e in of_kind(path, "transfer") if e["args"]["of"] != "reduction"]
    whole = [each["of"] for each in transfers if "microbatch" not in each]
    assert sorted(whole) == ["activations", "gradients"] and len(transfers) == len(tails) + 2
    assert len(json.loads(path.read_text())["otherData"]["bubbles"]) == 2
    assert ">whole batch<" in (tmp_path / "run.svg").read_text()


async def test_plain_layers_have_passes_of_their_own_before_the_step(tmp_path):
    layers = [pa.Layer(lambda _, x: x + 1, jit=False), pa.Layer(scale, np.ones(4, np.float32))]
    options = {"stages": 2, "microbatches": 4, "launcher": pa.InProcess()}
    path = tmp_path / "run.json"
    async with pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(0.1), **options) as model:
        async with model.trace(path):
            assert (await model.step(X, None)).loss == 2
    passes = of_kind(path, "forward", "backward")
    plain = [e for e in passes if e["args"].get("plain")]
    assert [(e["pid"], e["name"]) for e in plain] == [(0, f"forward {i}") for i in range(4)]
    assert plain == passes[:4] and len(passes) == 4 + 2 * 2 * 4
    assert len(json.loads(path.read_text())["otherData"]["bubbles"]) == 1


async def test_the_svg_shows_each_step_and_its_ideal(tmp_path):
    async with trainer(replicas=2) as model, model.trace(tmp_path / "run.svg"):
        await model.step(X, None)
        await model.step(X, None)
    root = ElementTree.parse(tmp_path / "run.svg").getroot()
    texts = [element.text for element in root.findall(".//{*}text")]
    titles = [text for text in texts if "bubble" in text]
    assert [title.split()[0] for title in titles] == ["Measured:", "Simulated"]
    spans = Counter(element.text.split(":")[0] for element in root.findall(".//{*}title"))
    assert spans["forward 3"] == spans["forward and backward, fused 3"] == 2 * (2 + 1)
    assert spans["compile"] > 0
    assert len(root.findall("{*}line")) == 2 * 2 * 8


async def test_a_span_covers_the_devices_work_and_a_failing_block_is_written(tmp_path):
    def slow(params, x):
        return jax.pure_callback(lambda x: time.sleep(0.05) or x, jax.typeof(x), x)

    path, layers = tmp_path / "run.json", [pa.Layer(slow), pa.Layer(lambda _, x: x + 1)]
    async with pa.Pipeline(layers, stages=2, launcher=pa.InProcess(), example=X) as pipe:
        with pytest.raises(KeyError):
            async with pipe.trace(path):
                await asyncio.gather(pipe(X), pipe(X))
                raise KeyError
        spans = of_kind(path, "forward")
        assert sorted((e["pid"], e["name"]) for e in spans) == [
            (rank, f"forward {call}") for rank in (0, 1) for call in (0, 1)
        ]
        assert all(event["dur"] >= 50_000 for event in spans if event["pid"] == 0)
        assert len(read(path, "f")) == 2

        await pipe(X)
        for empty in (path, tmp_path / "empty.svg"):
            async with pipe.trace(empty):
                with pytest.raises(pa.PipelineError, match="already being traced"):
                    async with pipe.trace(tmp_path / "inner.json"):
                        pass
        assert not read(path)

        with pytest.raises(ValueError, match=r"\.json or \.svg"):
            pipe.trace(tmp_path / "run.png")
        with pytest.raises(TypeError, match="path"):
            pipe.trace(3)
        with pytest.raises(FileNotFoundError):
            async with pipe.trace(tmp_path / "missing" / "run.json"):
                pytest.fail("the path is checked before the block runs")


async def test_a_trace_shows_the_span_that_a_stage_is_stuck_in(tmp_path, signal_named):
    release, path = signal_named("release"), tmp_path / "run.json"
    layer = pa.Layer(lambda params, x: release.wait(), jit=False)
    async with pa.Pipeline([layer], launcher=pa.InProcess(), timeout=0.2) as pipe:
        with pytest.raises(pa.StageTimeout):
            async with pipe.trace(path):
                await pipe(0)
        release.set()
    (span,) = read(path)
    assert span["args"]["unfinished"]


@pytest.mark.full
async def test_a_trace_survives_a_restart_and_a_final_loss(tmp_path, caplog):
    path, layers = tmp_path / "run.json", [pa.Layer(lambda _, x: x, jit=False)] * 2
    big = np.ones(1 << 20, np.uint8)
    async with pa.Pipeline(layers, stages=2, restarts=1) as pipe:
        async with pipe.trace(path):
            await pipe(big)
            os.kill(pipe.workers[1].pid, signal.SIGKILL)
            await pipe(big)
        assert {(e["pid"], e["args"]["call"]) for e in of_kind(path, "forward")} == {
            (0, 0),
            (0, 1),
            (1, 1),
        }
        assert [event["args"]["bytes"] for event in of_kind(path, "transfer")] == [1 << 20]
        assert "rank 1 was replaced" in caplog.text

        with pytest.raises(pa.StageLost):
            async with pipe.trace(path):
                await pipe(0)
                os.kill(pipe.workers[1].pid, signal.SIGKILL)
                await pipe(0)
    assert {event["pid"] for event in of_kind(path, "forward")} == {0}
    assert "rank 1 is lost" in caplog.text
