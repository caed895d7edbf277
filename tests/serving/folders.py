"""Tiny models of each family in the Hugging Face layout. A token is one byte."""

import json
import zlib

import numpy as np

from tests.examples import tiny_llama

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GEMMA = {
    "model_type": "gemma3_text",
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 12,
    "rope_local_base_freq": 50,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "hidden_activation": "gelu_pytorch_tanh",
}
VARIANTS = {
    "llama3": {"rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": 20},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "rope_scaling": YARN},
    "gemma3": GEMMA | {"tie_word_embeddings": True},
    "gemma3 with vision": GEMMA | {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "yarn added": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 700},
        "rope_scaling": YARN | {"beta_fast": 4, "mscale": 2, "mscale_all_dim": 1},
    },
    "head said to be tied": {"tie_word_embeddings": True},
}
FAMILIES = ["llama3", "mistral", "qwen2", "qwen3", "gemma3"]
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def weights_of(variant):
    config = VARIANTS[variant]
    family = config.get("model_type")
    block = {"input_layernorm.weight": (32,), "post_attention_layernorm.weight": (32,)}
    for name, shape in {
        **{"self_attn.q": (64, 32), "self_attn.k": (32, 32), "self_attn.v": (32, 32)},
        **{"self_attn.o": (32, 64), "mlp.gate": (24, 32), "mlp.up": (24, 32), "mlp.down": (32, 24)},
    }.items():
        block[f"{name}_proj.weight"] = shape
        if variant == "biases" or (family == "qwen2" and name[-2:] in (".q", ".k", ".v")):
            block[f"{name}_proj.bias"] = shape[:1]
    if family in ("qwen3", "gemma3_text"):
        block |= {f"self_attn.{part}_norm.weight": (16,) for part in "qk"}
    if family == "gemma3_text":
        block |= {f"{part}_feedforward_layernorm.weight": (32,) for part in ("pre", "post")}
    shapes = {"model.embed_tokens.weight": (258, 32), "model.norm.weight": (32,)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in block.items()}
    if variant == "head said to be tied" or not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (258, 32)

    def draw(name, shape):
        # RandomState's streams never change, so the recorded results stay right.
        random = np.random.RandomState(zlib.crc32(name.encode()))
        spread = 0.03 if family == "gemma3_text" and "embed" in name else 0.3
        return random.normal("norm" in name, spread, shape).astype(np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def write(folder, variant="llama3", weights=None, **changes):
    weights = weights_of(variant) if weights is None else weights
    if variant == "gemma3 with vision":
        weights = {f"language_model.{name}": each for name, each in weights.items()}
    tiny_llama.write(folder, weights, **{"head_dim": 16, **VARIANTS[variant], **changes})
    edit(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for part in ("pre_tokenizer", "decoder"):
        tokenizer[part]["use_regex"] = True
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if variant == "gemma3 with vision":
        text = json.loads((folder / "config.json").read_text())
        whole = {"model_type": "gemma3", "text_config": text, "vision_config": VISION}
        (folder / "config.json").write_text(json.dumps(whole))
    return folder


def edit(path, **changes):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | changes))


def prompts():
    """Their lengths lie around those of pages, of steps and of what attention reads at once."""
    random = np.random.RandomState(0)
    return [random.randint(256, size=n).tolist() for n in (150, 1, 4, 5, 16, 17, 33, 120)]
