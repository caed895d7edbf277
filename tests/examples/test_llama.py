"""SmolLM2 against tokens recorded from `transformers`; a tiny random Llama against plain JAX."""

import asyncio
import importlib
import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import pipeactor as pa
from pipeactor.inference.sequence import Sequence
from pipeactor.ir import stored
from tests.examples import tiny_llama
from tests.support import download_model_of

REFERENCE = json.loads(Path(__file__).with_name("llama_reference.json").read_text())
CONTEXT = 500  # the caches are then large enough to be updated in place, as a real model's are


@pytest.fixture
def llama(examples_folder):
    return importlib.import_module("llama_generation")


@pytest.fixture
def tiny(tmp_path):
    return tiny_llama.write(tmp_path / "tiny model", tiny_llama.random_weights())


async def collect(tokens):
    return [token async for token in tokens]


async def until_batched(pipe, check, mean):
    """Repeat the check until it has run in batches, whose programs compile in the background."""
    for _ in range(30):
        compiled = None
        while compiled != (compiled := [rank.compile_s for rank in await pipe.stats()]):
            await asyncio.sleep(0.05)  # another round would only slow the compiler down
        before = await pipe.stats()
        await check()
        ranks = zip(before, await pipe.stats(), strict=True)
        if all(new.calls - old.calls > mean * (new.programs - old.programs) for old, new in ranks):
            return
    pytest.fail("the calls were never batched")


@pytest.fixture
def downloaded():
    return download_model_of("llama_checkpoint")


@pytest.mark.full
@pytest.mark.timeout(900)
async def test_smollm2_gives_the_tokens_of_transformers(llama, downloaded):
    model, cases = llama.Checkpoint.find(downloaded), REFERENCE["cases"]
    engine = importlib.import_module("llama_engine").Engine(model, 160, stages=2)
    message = importlib.import_module("openai_requests").Message

    async def check(case):
        prompt = engine.encode_chat([message(**each) for each in case["messages"]])
        assert prompt == case["tokens"]
        count = REFERENCE["new_tokens"]
        tokens = llama.generate(engine.pipe, prompt, count, end_tokens=model.end_tokens)
        assert await collect(tokens) == case["greedy"]

    async with engine.pipe:
        for case in cases[:4]:
            await check(case)
        await until_batched(engine.pipe, lambda: asyncio.gather(*map(check, cases)), mean=3)


def plain_logits(weights, tokens):
    """Llama on one sequence, with no cache and no pipeline."""

    def norm(name, x):
        return x / ((x**2).mean(-1, keepdims=True) + 1e-5) ** 0.5 * weights[f"{name}.weight"]

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T

    def heads(name, x, turned=True):
        x = dense(name, x).reshape(1, len(x), -1, 4)
        angles = np.arange(len(tokens))[:, None, None] / 500 ** np.array([0, 0.5])
        pairs = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * angles)
        return jnp.concatenate([pairs.real, pairs.imag], -1) if turned else x

    x = weights["model.embed_tokens.weight"][tokens]
    for block in ("model.layers.0", "model.layers.1"):
        h = norm(f"{block}.input_layernorm", x)
        q, k, v = (heads(f"{block}.self_attn.{part}_proj", h, part != "v") for part in "qkv")
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(f"{block}.self_attn.o_proj", attended.reshape(len(x), -1))
        h = norm(f"{block}.post_attention_layernorm", x)
        h = jax.nn.silu(dense(f"{block}.mlp.gate_proj", h)) * dense(f"{block}.mlp.up_proj", h)
        x = x + dense(f"{block}.mlp.down_proj", h)
    return dense("lm_head", norm("model.norm", x))


def plain_greedy(weights, prompt, count):
    tokens, padded = list(prompt), max(70, len(prompt) + count)
    for _ in range(count):
        logits = jax.jit(plain_logits)(weights, np.resize(tokens, padded))
        tokens.append(int(np.asarray(logits)[len(tokens) - 1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.full
async def test_a_sequence_gets_the_same_tokens_alone_and_among_31_others(llama, tiny):
    rng, weights = np.random.default_rng(1), tiny_llama.random_weights()
    lengths = [1, 32, 33, 64, 16, 17, 62, *rng.integers(1, 65, 25)]  # around pieces and pages
    prompts = [rng.integers(256, size=length).tolist() for length in lengths]
    expected = [plain_greedy(weights, prompt, 6) for prompt in prompts]

    def write(prompt, temperature=0.0, seed=0):
        return collect(llama.generate(pipe, prompt, 6, llama.Sampling.of(temperature, 0.9, seed)))

    async def check_together():
        together = await asyncio.gather(*map(write, prompts[1:]), write(prompts[0], 1.5, 1))
        assert together == [*expected[1:], drawn[0]]

    model = llama.Checkpoint.find(str(tiny))
    async with llama.make_pipeline(
        model, CONTEXT, stages=2, max_batch=2, launcher=pa.InProcess()
    ) as pipe:
        assert [await write(prompt) for prompt in prompts[:4]] == expected[:4]
        drawn = [await write(prompts[0], 1.5, seed) for seed in (1, 2**32 + 1, -1)]
        assert len({tuple(tokens) for tokens in [*drawn, expected[0]]}) == 4
        # A model this small may gain nothing from a batch, but every size gets its trials.
        for _ in range(3):
            await until_batched(pipe, check_together, mean=1)


@pytest.mark.parametrize("page_size", [64, 2**40])
@pytest.mark.full
async def test_each_tensor_is_read_once_and_only_by_its_stage(llama, tiny, monkeypatch, page_size):
    """The checkpoint is as large ones are stored: bfloat16, in several files, and tied."""
    weights = {k: v.astype(jnp.bfloat16) for k, v in tiny_llama.random_weights().items()}
    del weights["lm_head.weight"]
    (tiny / "model.safetensors").unlink()
    for index in range(2):
        part = dict(list(weights.items())[index::2])
        save_file(part, tiny / f"model-0000{index + 1}-of-00002.safetensors")
    config = tiny_llama.CONFIG | {"tie_word_embeddings": True}
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    (tiny / "config.json").write_text(json.dumps(config), "utf-8-sig")
    names, read = [], stored._values
    monkeypatch.setattr(stored, "_values", lambda t, box: names.append(t.name) or read(t, box))

    model = llama.Checkpoint.find(str(tiny))
    pipe = llama.make_pipeline(model, CONTEXT, page_size, stages=2, launcher=pa.InProcess())
    assert not names
    prompt = list(range(CONTEXT - 4))  # the padding of its last piece reaches past the context
    async with pipe:
        tokens = await collect(llama.generate(pipe, prompt, 4))
    assert sorted(names) == sorted([*weights, "model.embed_tokens.weight"])
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    assert tokens == plain_greedy({k: np.float32(v) for k, v in weights.items()}, prompt, 4)


async def test_a_prompt_has_one_piece_for_each_stage_under_way(llama, tiny, monkeypatch):
    call, inside, counts = Sequence.__call__, set(), []

    async def counted(sequence, span):
        inside.add(int(span.start))
        counts.append(len(inside))
        try:
            return await call(sequence, span)
        finally:
            inside.remove(int(span.start))

    model = llama.Checkpoint.find(str(tiny))
    async with llama.make_pipeline(model, CONTEXT, stages=2, launcher=pa.InProcess()) as pipe:
        monkeypatch.setattr(Sequence, "__call__", counted)
        await collect(llama.generate(pipe, [1] * 6 * llama.PIECE, 1))
    assert (len(counts), max(counts)) == (6, 2)


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.sample("1")
def test_attention_reads_no_page_after_the_last_in_use(examples_folder, count):
    rng, start = np.random.default_rng(0), 80
    queries = rng.normal(size=(4, count, 8)).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, 128, 8)).astype(np.float32)
    past = np.moveaxis(np.stack([keys, values]).reshape(2, 2, 4, 32, 8), 2, 0)
    past[3] = np.nan  # a mask would not hide these
    attended = importlib.import_module("llama_model").attend(queries, jnp.array(past), start)
    mask = np.arange(128) <= start + np.arange(count)[:, None]
    by_token = (each.swapaxes(0, 1) for each in (queries, keys, values))
    expected = jax.nn.dot_product_attention(*by_token, mask=mask[None])
    np.testing.assert_allclose(attended.swapaxes(0, 1), expected, atol=1e-5)


def test_tokens_are_drawn_from_the_nucleus_in_proportion(examples_folder):
    model = importlib.import_module("llama_model")
    shares = np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32)
    draw = jax.jit(jax.vmap(model.sample, (None, None, 0)))
    for temperature, top_p, expected in [
        (1, 1, shares),
        (2, 1, shares**0.5),
        (1, 0.8, shares * [0, 1, 0, 1, 1]),
        (0.5, 0.8, shares**2 * [0, 1, 0, 1, 0]),  # the nucleus is found after the temperature
        *((*each, np.eye(5)[1]) for each in [(1, 0), (0, 1), (1e-30, 1)]),
    ]:
        tokens = draw(np.log(shares), model.Sampling.of(temperature, top_p), np.arange(5000))
        found = np.bincount(tokens, minlength=5) / 5000
        np.testing.assert_allclose(found, expected / expected.sum(), atol=0.02)
        assert not found[expected == 0].any()


def test_what_training_leaves_in_a_folder_changes_nothing(llama, tiny):
    settings = json.loads((tiny / "tokenizer.json").read_text())
    settings["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    (tiny / "tokenizer.json").write_text(json.dumps(settings))
    (tiny / "generation_config.json").write_text('{"eos_token_id": [7, 257]}')
    save_file(tiny_llama.scripted_weights(), tiny / "model_old.safetensors")
    model = llama.Checkpoint.find(str(tiny))
    assert model.load_tokenizer().encode("hello").ids == list(b"hello")
    assert model.end_tokens == {7, 257}
    name = "lm_head.weight"
    np.testing.assert_array_equal(model.weights[name], tiny_llama.random_weights()[name])


def config(**changes):
    return {"config.json": json.dumps(tiny_llama.CONFIG | changes)}


@pytest.mark.parametrize(
    ("arguments", "damage", "message"),
    [
        (["--context", "8001"], {}, "the context must be from 2 to 8000 tokens, not 8001"),
        (["--page-size", "48"], {}, "the page size must be a positive multiple of 32, not 48"),
        (["--page-size", "0"], {}, "the page size must be a positive multiple of 32, not 0"),
        (["--max-sequences", "0"], {}, "max_sequences must be .*1"),
        (["--port", "70000"], {}, "--port must be from 0 to 65535"),
        (["--model", "/no/such/folder"], {}, "/no/such/folder is not a folder"),
        ([], {"model.safetensors": None}, "has no model.safetensors"),
        ([], {"model.safetensors": "cut short"}, "cannot use .*model.safetensors"),
        ([], {"tokenizer.json": "{"}, "cannot use .*tokenizer.json"),
        ([], {"chat_template.jinja": "{% if %}"}, "cannot use the chat template"),
        ([], {"config.json": None}, "cannot use .*config.json"),
        ([], {"config.json": "{}"}, "it lacks 'hidden_size'"),
        ([], config(model_type="gpt2"), "model_type is 'gpt2'"),
        ([], config(rope_scaling={"type": "linear"}), "rope_type is 'linear'"),
        ([], config(num_hidden_layers=3), "lack model.layers.2."),
        ([], config(intermediate_size=8), r"gate_proj.weight is \(24, 32\), but .* \(8, 32\)"),
    ],
)
async def test_bad_input_is_refused(llama, tiny, arguments, damage, message, monkeypatch, capsys):
    for name, text in damage.items():
        (tiny / name).unlink(missing_ok=True)
        if text is not None:
            (tiny / name).write_text(text)
    monkeypatch.setattr(sys, "argv", ["serve_llama.py", "--model", str(tiny), *arguments])
    with pytest.raises(SystemExit):
        await importlib.import_module("serve_llama").main()
    assert re.search(message, capsys.readouterr().err)
