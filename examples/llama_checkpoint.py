"""A Llama-family checkpoint in the Hugging Face layout: its sizes, tokenizer and tensors."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer

import pipeactor as pa

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
TABLES = {"model.embed_tokens.weight", "lm_head.weight"}
# The variant that llama_training.py computes.
SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "rope_type": "default",
}


@dataclass(frozen=True)
class Checkpoint:
    """A folder that every stage can read."""

    folder: Path
    depth: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    max_length: int
    epsilon: float
    rope_theta: float
    tied: bool
    weights: Any
    """What `pa.open_safetensors` gives."""

    @classmethod
    def find(cls, model: str) -> "Checkpoint":
        """`model` is a folder, or a name on the Hugging Face hub. Raises ValueError if unusable."""
        folder = Path(model).expanduser()
        folder = folder.resolve() if folder.is_dir() else download(model)
        config = read_json(folder / "config.json")
        try:
            sizes = read_sizes(config)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot use {folder / 'config.json'}: {problem}") from error
        try:
            weights = pa.open_safetensors(folder)
        except pa.CheckpointError as error:
            raise ValueError(f"cannot use the weights: {error}") from error
        if sizes["tied"] and weights.keys() >= TABLES:  # transformers ties only equal ones
            sizes["tied"] = np.array_equal(*(weights[name] for name in TABLES))
        checkpoint = cls(folder, **sizes, weights=weights)
        stored = jax.eval_shape(lambda: dict(weights))  # a trace reads no tensor
        for name, shape in checkpoint.shapes.items():
            if name not in stored:
                raise ValueError(f"the weights in {folder} lack {name}")
            if stored[name].shape != shape:
                raise ValueError(f"{name} is {stored[name].shape}, but config.json implies {shape}")
        return checkpoint

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the model reads, by its name in the files."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        block = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.hidden, self.width),
            "mlp.up_proj": (self.hidden, self.width),
            "mlp.down_proj": (self.width, self.hidden),
        }
        shapes = {"model.embed_tokens": (self.vocabulary, self.width), "model.norm": (self.width,)}
        if not self.tied:
            shapes["lm_head"] = (self.vocabulary, self.width)
        for index in range(self.depth):
            shapes |= {f"model.layers.{index}.{part}": shape for part, shape in block.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def load_tokenizer(self) -> Any:
        path = self.folder / "tokenizer.json"
        # One that was saved after training may still be set to pad and to truncate.
        settings = read_json(path) | {"padding": None, "truncation": None}
        try:
            tokenizer = Tokenizer.from_str(json.dumps(settings))
            # From tokenizers 1.0 on, only a compiled one encodes and decodes.
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"cannot use {path}: {error}") from error


def read_sizes(config: dict[str, Any]) -> dict[str, Any]:
    # transformers 5 writes the second form, but reads the first if that is there too.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config = config | {"rope_type": rope.get("type", "default")} | rope
    for key, value in SUPPORTED.items():
        if config.get(key, value) != value:
            raise ValueError(f"{key} is {config[key]!r}, and only {value!r} is supported")
    width, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    return {
        "depth": int(config["num_hidden_layers"]),
        "width": width,
        "hidden": int(config["intermediate_size"]),
        "heads": heads,
        "kv_heads": int(config.get("num_key_value_heads") or heads),
        "head_size": int(config.get("head_dim") or width // heads),
        "vocabulary": int(config["vocab_size"]),
        "max_length": int(config["max_position_embeddings"]),
        "epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "rope_theta": float(config.get("rope_theta", 10000)),
        "tied": bool(config.get("tie_word_embeddings", False)),
    }


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"cannot use {path}: {error}") from error


def download(name: str) -> Path:
    from huggingface_hub import snapshot_download  # here, because the stages never need it

    try:
        return Path(snapshot_download(name, allow_patterns=FILES + WEIGHTS))
    except Exception as error:  # a bad name, the network or the hub
        raise ValueError(f"{name} is not a folder, and the hub did not give it: {error}") from error
