"""Loads a model from a Hugging Face folder. `transformers` reads all but the weights."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import transformers

from pipeactor.checkpoint.safetensors.reader import open_safetensors
from pipeactor.errors import CheckpointError
from pipeactor.serving.decoder.architecture import FAMILIES, Architecture
from pipeactor.serving.decoder.model import forward
from pipeactor.serving.decoder.weights import DTYPES, StoredWeights
from pipeactor.serving.engine.sampling import DEFAULTS
from pipeactor.serving.language_model import LanguageModel
from pipeactor.serving.text.chat import check_template

_TEXTS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
_BINARY = ["tokenizer.model", "model*.safetensors", "model.safetensors.index.json"]
_NEUTRAL: dict[str, Any] = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "sequence_bias": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
    "watermarking_config": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}
"""Settings of generation that would change the text, and the values with which they do not."""


def load(
    model: str | os.PathLike[str], *, dtype: str | None = None, quantize: str | None = None
) -> LanguageModel:
    """A Llama, Mistral, Qwen2, Qwen3 or Gemma 3. No weight is read before the stages start.

    Args:
        model: A folder, which every stage must find at the same path, or a name on the hub.
        dtype: How the weights are held. By default as in the files.
        quantize: "int8", to hold the matrices so.
    """
    if dtype not in (None, *DTYPES):
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize must be 'int8' or None, not {quantize!r}")
    folder = _find(model)
    with _as_plain_utf8(folder) as texts:
        with _reading(folder / "config.json"):
            config = _read_config(texts)
            architecture = Architecture.of(config)
        with _reading(f"the tokenizer in {folder}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(texts, trust_remote_code=False)
            if not tokenizer.vocab_size > len(tokenizer.all_special_ids):
                raise ValueError("it has no vocabulary; tokenizer.json may be missing")
        with _reading(f"the chat template in {folder}"):
            check_template(tokenizer)
        with _reading(folder / "generation_config.json"):
            ends, sampling = _read_generation(texts, config)
    try:
        init = StoredWeights(architecture, open_safetensors(folder), dtype, quantize is not None)
        jax.eval_shape(init, None)
    except (CheckpointError, ValueError) as error:
        raise ValueError(f"cannot use the weights in {folder}: {error}") from error
    with _reading(folder / "generation_config.json"):
        return LanguageModel(
            functools.partial(forward, architecture),
            init=init,
            tokenizer=tokenizer,
            max_length=architecture.max_length,
            end_tokens=ends,
            sampling=sampling,
        )


def _find(model: str | os.PathLike[str]) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    try:
        return Path(huggingface_hub.snapshot_download(str(model), allow_patterns=_TEXTS + _BINARY))
    except Exception as error:  # a bad name, the network or the hub
        raise ValueError(
            f"{model} is not a folder, and the hub did not give it: {error}"
        ) from error


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `transformers` and `tokenizers` raise all kinds
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot use {what}: {problem}") from error


@contextlib.contextmanager
def _as_plain_utf8(folder: Path) -> Iterator[Path]:
    """A copy of its texts. `transformers` refuses a byte order mark, or puts it into prompts."""
    with tempfile.TemporaryDirectory(prefix="pipeactor-model-") as copy:
        for path in (path for pattern in _TEXTS for path in folder.glob(pattern)):
            (target := copy / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            with _reading(path):
                target.write_text(path.read_text("utf-8-sig"), "utf-8")
        for path in folder.glob(_BINARY[0]):
            Path(copy, path.name).symlink_to(path)
        yield Path(copy)


def _read_config(texts: Path) -> Any:
    if not (texts / "config.json").exists():
        raise ValueError("there is no such file")
    family = transformers.PreTrainedConfig.get_config_dict(texts)[0]["model_type"]
    if family not in FAMILIES:
        raise ValueError(f"model_type is {family!r}, which is not one of {', '.join(FAMILIES)}")
    return transformers.AutoConfig.from_pretrained(texts, trust_remote_code=False)


def _read_generation(texts: Path, config: Any) -> tuple[list[int] | None, dict[str, float]]:
    """The end tokens, and the defaults for sampling."""
    if (texts / "generation_config.json").exists():
        generation = transformers.GenerationConfig.from_pretrained(texts)
    else:
        generation = transformers.GenerationConfig.from_model_config(config)
    for name, neutral in _NEUTRAL.items():
        if (value := getattr(generation, name, None)) not in (None, neutral):
            raise ValueError(f"{name} is {value!r}, which is not implemented")
    sampling = {
        name: value for name in DEFAULTS if (value := getattr(generation, name)) is not None
    }
    if generation.do_sample is False:
        sampling["temperature"] = 0
    ends = generation.eos_token_id
    ends = config.get_text_config().eos_token_id if ends is None else ends
    return [ends] if isinstance(ends, int) else ends, sampling
