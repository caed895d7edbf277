"""Greedy tokens equal those of `transformers`, whatever happens to the cache."""

import asyncio
import contextlib
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import pipeactor as pa
from pipeactor import serving
from pipeactor.serving.engine.engine import Engine
from pipeactor.serving.text.chat import Prompter
from tests.serving import folders
from tests.support import Losable


@contextlib.asynccontextmanager
async def started(model, **options):
    async with contextlib.aclosing(Engine(model, **{"stages": 2, **options})) as engine:
        await engine.start()
        yield engine


async def check_every_way(engine, greedy, prompts, expected, lose):
    scheduler, count = engine.scheduler, len(expected[0])
    longest = max(range(len(prompts)), key=lambda i: len(prompts[i]))
    assert [await greedy(engine, prompt, count) for prompt in prompts] == expected
    await greedy(engine, prompts[longest], 1)
    before = scheduler.reused_tokens
    assert (
        await greedy(engine, prompts[longest] + expected[longest][:3], count - 3)
        == expected[longest][3:]
    )
    assert scheduler.reused_tokens - before > len(prompts[longest]) - 17

    def together(on_token=lambda _: None):
        return asyncio.gather(*(greedy(engine, p, count, on_token) for p in prompts * 2))

    assert await together() == expected * 2
    # They all begin, and then outgrow the cache.
    short = min(range(len(prompts)), key=lambda i: len(prompts[i]))
    length = engine.context - len(prompts[short])
    before = scheduler.preemptions
    rival = greedy(engine, [9], length)
    late = [
        await greedy(engine, prompts[short], length),
        (await asyncio.gather(rival, greedy(engine, prompts[short], length)))[1],
    ]
    assert late[0] == late[1] and late[1][:count] == expected[short]
    assert scheduler.preemptions > before

    losses = [lose]
    assert await together(lambda n: n == 5 and losses and losses.pop()()) == expected * 2
    assert engine.recoveries == 1 and scheduler.pool.in_use == 0
    assert [rank.sequences for rank in await engine.pipe.stats()] == [1, 1]


def killer(engine):
    return lambda: os.kill(engine.pipe.workers[1].pid, signal.SIGKILL)


@pytest.mark.parametrize("family", folders.FAMILIES)
@pytest.mark.sample("gemma3")
async def test_a_tiny_model_of_each_family(family, tmp_path, reference, greedy):
    model = serving.load(folders.write(tmp_path / "tiny", family))
    expected = reference["tiny"][family]["greedy"]
    async with started(model, cache_memory=44 * 2048, page_size=4) as engine:
        assert engine.context == 176
        await check_every_way(engine, greedy, folders.prompts(), expected, killer(engine))


@pytest.mark.full
@pytest.mark.timeout(900)
async def test_smollm2(download, reference, greedy):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, cases = serving.load(download(name), dtype="float32"), reference["published"][name]
    prompts = [Prompter(model.tokenizer, 999).of_chat(case["messages"], [], {}) for case in cases]
    assert prompts == [case["tokens"] for case in cases]
    async with started(model, cache_memory="9MiB") as engine:
        expected = [case["greedy"] for case in cases]
        await check_every_way(engine, greedy, prompts, expected, killer(engine))


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("weights", ["published", "random"])
async def test_qwen3_at_its_published_size(weights, download, greedy, tmp_path):
    pytest.importorskip("torch")
    from tests.serving import record_reference

    if weights == "published":
        folder = download("Qwen/Qwen3-0.6B")
    else:
        folder = record_reference.random_qwen3(tmp_path, download(record_reference.MODEL))
    cases = record_reference.of_published(folder, record_reference.TOPICS[:1])
    prompts, expected = ([case[key] for case in cases] for key in ("tokens", "greedy"))
    assert len({token for reply in expected for token in reply}) > 10
    async with started(serving.load(folder, dtype="float32"), cache_memory="44MiB") as engine:
        await check_every_way(engine, greedy, prompts, expected, killer(engine))


def averaging(params, tokens, positions, attend):
    """The logits are the mean of the embeddings so far."""
    x = params[0][tokens]
    for w in params[1:]:
        x = attend(0 * x[:, None], x[:, None], (x @ w)[:, None])[:, 0]
    return x


@pytest.fixture
def own_model(tmp_path):
    tokenizer = serving.load(folders.write(tmp_path / "tiny")).tokenizer

    def make(fn=averaging, layers=2, size=8, **options):
        params = [np.eye(size, dtype="f4") for _ in range(1 + layers)]
        params[0][7, 0] = np.nan
        return serving.LanguageModel(
            fn, params, tokenizer=tokenizer, **{"max_length": 64} | options
        )

    return make


async def test_a_nan_fails_only_its_own_text_and_a_final_loss_fails_all(own_model, greedy):
    launcher = Losable()
    async with started(own_model(), launcher=launcher, restarts=0, cache_memory=4096) as engine:
        texts = greedy(engine, [1, 7] * 7, 2), greedy(engine, [2], 2)
        failed, other = await asyncio.gather(*texts, return_exceptions=True)
        assert isinstance(failed, FloatingPointError) and other == [2, 2]
        assert await greedy(engine, [3], 31) == [3] * 31  # in the pages that held the NaN
        running = asyncio.ensure_future(greedy(engine, [3], 31))
        await launcher.lose()
        for text in (running, greedy(engine, [3], 2)):
            with pytest.raises(pa.StageLost):
                await text
        assert not engine.is_ready


def refuses_six(params, tokens, positions, attend):
    def check(tokens):
        assert 6 not in np.asarray(tokens), "six"
        return tokens

    return averaging(params, jax.pure_callback(check, tokens, tokens), positions, attend)


async def test_a_step_that_raises_fails_its_texts_and_the_next_ones_run(own_model, greedy):
    async with started(own_model(refuses_six), launcher=pa.InProcess()) as engine:
        with pytest.raises(pa.StageError, match="six"):
            await greedy(engine, [6], 2)
        assert await greedy(engine, [2], 2) == [2, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's accounts")
async def test_a_page_takes_memory_only_once_it_is_used(own_model, greedy):
    model = own_model(size=512, max_length=2**16)
    async with started(model, cache_memory="4GiB") as engine:
        assert engine.scheduler.pool.size == 2**32 // (16 * 8192)
        assert await greedy(engine, [3] * 300, 2) == [3, 3]
        assert all(psutil.Process(w.pid).memory_info().rss < 2**30 for w in engine.pipe.workers)


async def test_the_planner_cuts_by_each_stages_memory(own_model):
    model = own_model(layers=12, size=2048)
    engine = Engine(model, memory=["2GiB", "300MiB"], launcher=pa.InProcess())
    large, small = engine.pipe.plan.stages
    assert large.param_bytes > 2 * small.param_bytes and large.state_bytes >= 2 * small.state_bytes
    with pytest.raises(ValueError, match="the 80% of the memory that was given"):
        Engine(model, memory=["100MiB", "100MiB"], launcher=pa.InProcess())


def in_a_scan(params, tokens, positions, attend):
    return jax.lax.scan(lambda x, _: (attend(x, x, x), None), params[0][tokens, None], length=2)[0][
        :, 0
    ]


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda p, t, *_: p[0][t], {}, "never calls attend"),
        (lambda p, t, _, attend: attend(*[p[0][t]] * 3), {}, r"it got \(3, 8\)"),
        (lambda *a: jnp.sum(averaging(*a), 0), {}, "must give logits of"),
        (in_a_scan, {}, "inside scan"),
        (averaging, {"context": 65}, "context must be from 2 to 64 tokens, not 65"),
        (averaging, {"context": 64, "cache_memory": "4KiB"}, "too small .* takes 8.0 KiB"),
        (averaging, {"page_size": 0}, "page_size must be at least 1"),
        (averaging, {"replicas": 2}, "one replica"),
    ],
)
def test_what_cannot_be_served_is_refused_at_once(own_model, fn, options, message):
    with pytest.raises(ValueError, match=message):
        Engine(own_model(fn), stages=1, launcher=pa.InProcess(), **options)
