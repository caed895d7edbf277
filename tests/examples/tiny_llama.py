"""Tiny Llama checkpoints. A token is one byte, so a character may span several."""

import json

import numpy as np
from safetensors.numpy import save_file

BEGIN, END = 256, 257
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "vocab_size": 258,
    "max_position_embeddings": 8000,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500,
    "eos_token_id": END,
}
TEMPLATE = """\
{{ bos_token }}{% for m in messages %}
    {% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}\
{% endif %}
{{ m.role }}={{ m.content }};{% endfor %}{% if add_generation_prompt %}>{% endif %}"""


def random_weights():
    rng = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (258, 32), "model.norm": (32,), "lm_head": (258, 32)}
    for name in ("model.layers.0", "model.layers.1"):
        shapes |= {
            f"{name}.input_layernorm": (32,),
            f"{name}.self_attn.q_proj": (16, 32),
            f"{name}.self_attn.k_proj": (8, 32),
            f"{name}.self_attn.v_proj": (8, 32),
            f"{name}.self_attn.o_proj": (32, 16),
            f"{name}.post_attention_layernorm": (32,),
            f"{name}.mlp.gate_proj": (24, 32),
            f"{name}.mlp.up_proj": (24, 32),
            f"{name}.mlp.down_proj": (32, 24),
        }
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write(folder, weights, **config):
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    # A byte that prints stands for itself, and the others take the letters from 256 on.
    plain = [byte for byte in range(33, 256) if chr(byte).isprintable()]
    others = [byte for byte in range(256) if byte not in plain]
    letters = map(chr, [*plain, *range(256, 256 + len(others))])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": content, "special": True, **flags}
            for id, content in [(BEGIN, "<s>"), (END, "</s>")]
        ],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {
            "type": "BPE",
            "vocab": dict(zip(letters, plain + others, strict=True)),
            "merges": [],
        },
    }
    files = {
        "config.json": CONFIG | config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
