"""The decoder, with JAX's own attention, against what `transformers` gave for the same folders."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeactor import serving
from tests.serving import folders


def logprobs(model):
    def attend(q, k, v, scale, window):
        sizes = None if window is None else (window - 1, 0)
        k, v = k.astype(q.dtype), v.astype(q.dtype)
        return jax.nn.dot_product_attention(
            q, k, v, scale=scale, is_causal=True, local_window_size=sizes
        )

    tokens = jnp.array(folders.prompts()[0])
    logits = jax.jit(lambda: model.fn(model.init(None), tokens, jnp.arange(len(tokens)), attend))()
    return np.asarray(jax.nn.log_softmax(logits))[np.arange(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize("variant", folders.VARIANTS)
def test_it_scores_as_transformers_does(variant, tmp_path, reference):
    model = serving.load(folders.write(tmp_path / "tiny", variant))
    np.testing.assert_allclose(logprobs(model), reference["tiny"][variant]["logprobs"], atol=3e-4)


@pytest.mark.parametrize(
    ("stored", "options", "held"),
    [
        ("bfloat16", {}, "bfloat16"),
        ("bfloat16", {"dtype": "float32"}, "float32"),
        ("float32", {"dtype": "float16"}, "float16"),
        ("bfloat16", {"quantize": "int8"}, "int8"),
    ],
)
def test_weights_keep_their_dtype_unless_another_is_named(
    stored, options, held, tmp_path, reference
):
    weights = {name: each.astype(stored) for name, each in folders.weights_of("qwen2").items()}
    model = serving.load(folders.write(tmp_path / "tiny", "qwen2", weights), **options)
    leaves = jax.tree.leaves(jax.eval_shape(model.init, None))
    assert {leaf.dtype.name for leaf in leaves if leaf.ndim == 2} == {held}
    errors = logprobs(model) - reference["tiny"]["qwen2"]["logprobs"]
    assert 0 < np.abs(errors).mean() < 0.1


def test_a_folder_as_an_editor_on_windows_saves_it(tmp_path):
    folder = folders.write(tmp_path / "my model é")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\n{{ m.content }}\n{% endfor %}"
    )
    folders.edit(folder / "generation_config.json", eos_token_id=[7, 257], top_k=5, do_sample=True)
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    model = serving.load(folder)
    assert (model.ends, model.sampling) == ({7, 257}, {"top_k": 5})
    messages = [{"role": "user", "content": "hi"}]
    assert model.tokenizer.apply_chat_template(messages, tokenize=False) == "hi\n"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", None, "config.json: there is no such file"),
        ("config.json", b"{", "config.json: .*not a valid JSON"),
        ("config.json", "{}".encode("utf-16"), "config.json: 'utf-8' codec"),
        ("config.json", b"{}", "it lacks 'model_type'"),
        ("config.json", {"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        (
            "config.json",
            {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "rope_type is 'dynamic'",
        ),
        ("config.json", {"rope_theta": float("nan")}, "rope_theta is nan"),
        ("config.json", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config is"),
        ("config.json", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30"),
        ("config.json", {"num_hidden_layers": 3}, "lack model.layers.2."),
        ("config.json", {"tie_word_embeddings": False}, "lack lm_head.weight"),
        (
            "config.json",
            {"intermediate_size": 8},
            r"gate_proj.weight is \(24, 32\), but .* \(8, 32\)",
        ),
        ("generation_config.json", {"num_beams": 4}, "num_beams is 4"),
        ("generation_config.json", {"top_p": 7, "do_sample": True}, "top_p"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", b"cut short", "cannot use .*model.safetensors"),
        ("tokenizer.json", b"{", "cannot use the tokenizer"),
        ("tokenizer.json", None, "cannot use the tokenizer"),
        ("chat_template.jinja", b"{% if %}", "cannot use the chat template"),
    ],
)
def test_a_bad_folder_is_refused_by_its_cause(file, damage, message, tmp_path):
    path = folders.write(tmp_path / "tiny") / file
    if isinstance(damage, dict):
        folders.edit(path, **damage)
    else:
        path.unlink() if damage is None else path.write_bytes(damage)
    with pytest.raises(ValueError, match=message):
        serving.load(path.parent)


def test_code_in_a_folder_is_never_run(tmp_path):
    folder = folders.write(tmp_path / "tiny", auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')")
    assert serving.load(folder).max_length == 8000
    assert not (tmp_path / "ran").exists()
