"""distilgpt2 against figures recorded from `transformers`; the scripts on a tiny random GPT-2."""

import asyncio
import importlib
import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

from tests.support import download_model_of

REFERENCE = json.loads(Path(__file__).with_name("gpt2_reference.json").read_text())
WORDS = ["?", "a", "pipeline", "stage", "the", "and", "is", ".", ",", "that"]
CONFIG = {"n_layer": 2, "n_embd": 8, "n_head": 2, "n_positions": 30}


@pytest.fixture
def gpt2(examples_folder):
    return importlib.import_module("gpt2")


@pytest.fixture(scope="module")
def downloaded():
    return download_model_of("gpt2_model")


@pytest.fixture
def distilgpt2(gpt2, downloaded):
    return gpt2.Checkpoint.find(downloaded)


@pytest.mark.full
@pytest.mark.parametrize("stages", [3, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2))])
async def test_distilgpt2_gives_the_logits_and_tokens_of_transformers(gpt2, distilgpt2, stages):
    async def check(case):
        assert distilgpt2.tokenizer.encode(case["prompt"]).ids == case["tokens"]
        async with pipe.sequence() as sequence:
            logits = await gpt2.read_prompt(sequence, case["tokens"])
        np.testing.assert_allclose(
            logits[:: REFERENCE["stride"]], case["logits"], rtol=0, atol=1e-3
        )
        assert await gpt2.generate(pipe, case["tokens"], len(case["greedy"])) == case["greedy"]

    async with gpt2.make_pipeline(distilgpt2, 48, stages=stages) as pipe:
        assert len(pipe.workers) == stages
        await asyncio.gather(*map(check, REFERENCE["cases"]))


def tiny_weights():
    rng, width = np.random.default_rng(3), CONFIG["n_embd"]
    weights = {
        "wte.weight": rng.normal(size=(len(WORDS), width)),
        "wpe.weight": rng.normal(size=(CONFIG["n_positions"], width)),
    }
    affine = {"ln_f": (width,)}
    for index in range(CONFIG["n_layer"]):
        affine |= {
            f"h.{index}.ln_1": (width,),
            f"h.{index}.ln_2": (width,),
            f"h.{index}.attn.c_attn": (width, 3 * width),
            f"h.{index}.attn.c_proj": (width, width),
            f"h.{index}.mlp.c_fc": (width, 4 * width),
            f"h.{index}.mlp.c_proj": (4 * width, width),
        }
    for name, shape in affine.items():
        weights[f"{name}.weight"] = rng.normal(size=shape, scale=0.5)
        weights[f"{name}.bias"] = rng.normal(size=shape[-1], scale=0.05)
    return {name: value.astype(np.float32) for name, value in weights.items()}


def plain_logits(weights, tokens):
    """GPT-2 on one sequence, with no cache and no pipeline."""

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / (x.var(-1, keepdims=True) + 1e-5) ** 0.5
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for h in (f"h.{index}" for index in range(CONFIG["n_layer"])):
        qkv = dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x))
        q, k, v = qkv.reshape(len(x), 3, CONFIG["n_head"], -1).transpose(1, 2, 0, 3)
        scores = q @ k.mT / q.shape[-1] ** 0.5 - 1e9 * (1 - np.tri(len(x), dtype=np.float32))
        attended = (jax.nn.softmax(scores) @ v).transpose(1, 0, 2).reshape(x.shape)
        x = x + dense(f"{h}.attn.c_proj", attended)
        x = x + dense(f"{h}.mlp.c_proj", jax.nn.gelu(dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))))
    return norm("ln_f", x) @ weights["wte.weight"].T


@pytest.fixture
def tiny(tmp_path):
    folder = tmp_path / "tiny model"
    folder.mkdir()
    save_file(tiny_weights(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.full
def test_the_script_continues_prompts_up_to_the_last_position(run_example, tiny):
    prompts = ["a stage", "the pipeline is a stage , " * 4]
    printed = run_example("gpt2.py", *prompts, "--model", tiny.name, "--tokens", 6)

    weights, forward = tiny_weights(), jax.jit(plain_logits)
    for prompt, line in zip(prompts, printed.splitlines(), strict=True):
        tokens = [WORDS.index(word) for word in prompt.split()]
        for _ in range(6):
            logits = forward(weights, np.resize(tokens, CONFIG["n_positions"]))
            tokens.append(int(logits[len(tokens) - 1].argmax()))
        assert line.strip("'").split() == [WORDS[token] for token in tokens]


@pytest.mark.full
def test_fine_tuning_follows_one_process_with_one_embedding(run_example, gpt2, tiny):
    printed = run_example(
        "finetune_gpt2.py", "--model", tiny, "--steps", 3, "--learning-rate", 0.01
    )

    tokenizer = gpt2.Checkpoint.find(str(tiny)).tokenizer
    rows = [tokenizer.encode(s).ids for s in importlib.import_module("finetune_gpt2").SENTENCES]
    padded = np.array([np.resize(row, 20) for row in rows])
    real = np.array([np.arange(1, 20) < len(row) for row in rows])

    @jax.jit
    @jax.value_and_grad
    def loss_and_grads(weights):
        logits = jax.vmap(plain_logits, (None, 0))(weights, padded[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, padded[:, 1:])[real].mean()

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
    weights, expected = tiny_weights(), []
    state, update = optimizer.init(weights), jax.jit(optimizer.update)
    for _ in range(4):
        loss, grads = loss_and_grads(weights)
        expected.append(loss)
        updates, state = update(grads, state, weights)
        weights = optax.apply_updates(weights, updates)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    np.testing.assert_allclose(losses, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("arguments", "damage", "message"),
    [
        (["a " * 25, "--tokens", "6"], {}, "make 31 tokens, but the model takes at most 30"),
        (["a", ""], {}, "a prompt is empty"),
        (["--tokens", "0"], {}, "--tokens must be at least 1"),
        (["--model", "/no/such/folder"], {}, "/no/such/folder is not a folder"),
        ([], {"model.safetensors": None}, "it lacks model.safetensors"),
        ([], {"model.safetensors": "cut short"}, "model.safetensors"),
        ([], {"tokenizer.json": "{"}, "tokenizer.json"),
        ([], {"config.json": "{}"}, "it lacks 'n_layer'"),
        ([], {"config.json": '{"model_type": "bert"}'}, "model_type is 'bert'"),
        ([], {"config.json": json.dumps(CONFIG | {"n_layer": 3})}, "has no tensor 'h.2."),
    ],
)
async def test_bad_input_is_refused(gpt2, tiny, arguments, damage, message, monkeypatch, capsys):
    for name, text in damage.items():
        (tiny / name).unlink()
        if text is not None:
            (tiny / name).write_text(text)
    monkeypatch.setattr(sys, "argv", ["gpt2.py", "--model", str(tiny), *arguments])
    with pytest.raises(SystemExit):
        await gpt2.main()
    assert message in capsys.readouterr().err
