"""The example's reader of a Llama's folder, and the plain model that its training is held to."""

import importlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.examples import tiny_llama


@pytest.fixture
def find(examples_folder):
    return importlib.import_module("llama_checkpoint").Checkpoint.find


@pytest.fixture
def tiny(tmp_path):
    return tiny_llama.write(tmp_path / "tiny model", tiny_llama.random_weights())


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


def test_what_training_leaves_in_a_folder_changes_nothing(find, tiny):
    settings = json.loads((tiny / "tokenizer.json").read_text())
    settings["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    (tiny / "tokenizer.json").write_text(json.dumps(settings))
    name, weights = "lm_head.weight", tiny_llama.random_weights()
    save_file({name: -weights[name]}, tiny / "model_old.safetensors")
    model = find(str(tiny))
    assert model.load_tokenizer().encode("hello").ids == list(b"hello")
    np.testing.assert_array_equal(model.weights[name], weights[name])


@pytest.mark.parametrize("is_equal", [False, True])
def test_a_head_in_the_files_is_tied_only_if_it_is_the_embedding(find, tmp_path, is_equal):
    weights = tiny_llama.random_weights()
    if is_equal:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    folder = tiny_llama.write(tmp_path / "tied", weights, tie_word_embeddings=True)
    assert find(str(folder)).tied == is_equal


def config(**changes):
    return {"config.json": json.dumps(tiny_llama.CONFIG | changes)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"model.safetensors": None}, "has no model.safetensors"),
        ({"model.safetensors": "cut short"}, "cannot use .*model.safetensors"),
        ({"tokenizer.json": "{"}, "cannot use .*tokenizer.json"),
        ({"config.json": None}, "cannot use .*config.json"),
        ({"config.json": "{}"}, "it lacks 'hidden_size'"),
        (config(model_type="gpt2"), "model_type is 'gpt2'"),
        (config(rope_parameters={"rope_theta": 9}, rope_scaling={"type": "yarn"}), "is 'yarn'"),
        (config(num_hidden_layers=3), "lack model.layers.2."),
        (config(intermediate_size=8), r"gate_proj.weight is \(24, 32\), but .* \(8, 32\)"),
    ],
)
def test_a_bad_folder_is_refused(find, tiny, damage, message):
    for name, text in damage.items():
        (tiny / name).unlink(missing_ok=True)
        if text is not None:
            (tiny / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        find(str(tiny)).load_tokenizer()
