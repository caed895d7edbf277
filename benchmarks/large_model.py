"""Load a large model from safetensors, take a LoRA step and export it, and give each peak.

Run it as `python -m benchmarks.large_model`. It makes a Llama of 1.5 billion random parameters in
bfloat16, which with its export takes 6 GB of the temporary folder. A peak is the most that a
process has had resident, less that of one which has only had `x + 1` computed. If `transformers`
is installed with torch, it opens the export, and its loss must be the trainer's.
"""

import functools
import importlib.util
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors import safe_open
from safetensors.numpy import save_file

import pipeactor as pa
from benchmarks import command_line
from benchmarks.machine import peak_mib, reset_peak
from benchmarks.planner import MIB, idle_mib, in_a_new_process
from benchmarks.planner_models import Shape, masked_cross_entropy, norm, rotated, text
from scripts import privileges

LARGE = Shape(blocks=28, width=1536, hidden=8960, heads=12, kv_heads=2, vocabulary=151936)
TINY = Shape(blocks=8, width=64, hidden=128, heads=4, kv_heads=2, vocabulary=256)
STAGES, RANK, ROWS, TOKENS = 4, 8, 4, 64
MOST = 0.45
"""The share of the weights that a process may take."""

TABLE, NORM, INDEX = (
    "model.embed_tokens.weight",
    "model.norm.weight",
    "model.safetensors.index.json",
)
ADAPTED = ["self_attn.q_proj", "self_attn.v_proj"]


def block_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    width, hidden, kv = shape.width, shape.hidden, shape.width // shape.heads * shape.kv_heads
    return {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }


def name_of(block: int, part: str) -> str:
    return f"model.layers.{block}.{part}.weight"


def generate(shape: Shape, folder: Path) -> int:
    """Writes the model with the `safetensors` library, a block to a shard. Gives its bytes."""
    random = np.random.default_rng(0)

    def draw(size: tuple[int, ...]) -> np.ndarray:
        noise = random.random(size, np.float32) - 0.5
        return (1 + noise if len(size) == 1 else noise * 3 / size[1] ** 0.5).astype(jnp.bfloat16)

    shards = [{TABLE: (shape.vocabulary, shape.width), NORM: (shape.width,)}]
    for block in range(shape.blocks):
        shards.append({name_of(block, part): size for part, size in block_shapes(shape).items()})
    places = {}
    for number, sizes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({n: draw(size) for n, size in sizes.items()}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(sizes, file)
    total = sum(2 * math.prod(size) for sizes in shards for size in sizes.values())
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": places})
    )
    return total


def config_of(shape: Shape) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": shape.blocks,
        "hidden_size": shape.width,
        "intermediate_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e5,
        "tie_word_embeddings": True,
    }


def init(shape: Shape, weights: Any, key: jax.Array) -> Any:
    def stacked(part: str) -> jax.Array:
        return jnp.stack([weights[name_of(block, part)].T for block in range(shape.blocks)])

    sizes, lora = block_shapes(shape), {}
    for part, own_key in zip(ADAPTED, jax.random.split(key, len(ADAPTED)), strict=True):
        outputs, inputs = sizes[part]
        a = jax.random.normal(own_key, (shape.blocks, inputs, RANK)) / inputs**0.5
        lora[part] = {"a": a, "b": jnp.zeros((shape.blocks, RANK, outputs))}
    base = {
        "table": weights[TABLE],
        "norm": weights[NORM],
        "blocks": {p: stacked(p) for p in sizes},
    }
    return {"base": base, "lora": lora}


def predict(shape: Shape, params: Any, ids: jax.Array) -> jax.Array:
    """In bfloat16, but for the adapters, the norms, the rotation and the softmax."""

    def normed(x: jax.Array, weight: jax.Array) -> jax.Array:
        return norm(x.astype(jnp.float32)).astype(x.dtype) * weight

    def block(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
        w, lora = own

        def linear(part: str, x: jax.Array) -> jax.Array:
            change = x @ lora[part]["a"] @ lora[part]["b"] if part in lora else 0
            return (x @ w[part] + change).astype(x.dtype)

        h, heads = normed(x, w["input_layernorm"]), (*ids.shape, -1, shape.width // shape.heads)
        q, k, v = (linear(f"self_attn.{each}_proj", h).reshape(heads) for each in "qkv")
        q, k = rotated(q).astype(x.dtype), rotated(k).astype(x.dtype)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear("self_attn.o_proj", attended.reshape(x.shape))
        h = normed(x, w["post_attention_layernorm"])
        h = jax.nn.silu(linear("mlp.gate_proj", h)) * linear("mlp.up_proj", h)
        return x + linear("mlp.down_proj", h), None

    base = params["base"]
    x, _ = jax.lax.scan(block, base["table"][ids], (base["blocks"], params["lora"]))
    return (normed(x, base["norm"]) @ base["table"].T).astype(jnp.float32)


def merged(params: Any) -> dict[str, jax.Array]:
    base, blocks = params["base"], dict(params["base"]["blocks"])
    for part, adapter in params["lora"].items():
        blocks[part] = (blocks[part] + adapter["a"] @ adapter["b"]).astype(jnp.bfloat16)
    tensors = {name_of(i, part): w.T for part, rows in blocks.items() for i, w in enumerate(rows)}
    return {TABLE: base["table"], NORM: base["norm"]} | tensors


def tensor_of(folder: Path, name: str) -> np.ndarray:
    file = json.loads((folder / INDEX).read_text())["weight_map"][name]
    with safe_open(folder / file, "numpy") as tensors:
        return tensors.get_tensor(name)


def check_tensors(shape: Shape, source: Path, export: Path, lora: Any) -> None:
    """Against NumPy. A merged entry may be rounded the other way, and the rest have their bits."""
    names = [json.loads((each / INDEX).read_text())["weight_map"] for each in (source, export)]
    assert names[0].keys() == names[1].keys()
    adapted = {name_of(i, part): (part, i) for part in ADAPTED for i in range(shape.blocks)}
    for name in names[0]:
        before, after = tensor_of(source, name), tensor_of(export, name)
        assert (after.dtype, after.shape) == (before.dtype, before.shape), name
        assert (after.tobytes() == before.tobytes()) == (name not in adapted), name
        if name in adapted:
            part, i = adapted[name]
            change = lora[f"{part}.a"][i] @ lora[f"{part}.b"][i]
            expected = before.astype(np.float32) + change.T
            np.testing.assert_allclose(
                after.astype(np.float32), expected, 2**-8, 1e-7, err_msg=name
            )


def loss_in_transformers(export: Path, ids: np.ndarray, targets: Any) -> float:
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(report.values()), report
    for name, tensor in model.named_parameters():
        assert tensor.view(torch.int16).numpy().tobytes() == tensor_of(export, name).tobytes(), name
    with torch.no_grad():
        logits = model(torch.from_numpy(ids.copy())).logits.float().numpy()
    return float(masked_cross_entropy(logits, targets))


def run(shape: Shape, folder: Path) -> float:
    """Gives the largest peak, as a share of the weights."""
    source, export = folder / "source", folder / "export"
    for each in (source, export):
        each.mkdir()
        (each / "config.json").write_text(json.dumps(config_of(shape)))
    total = in_a_new_process(generate, shape, source)
    print(f"{total / 2e9:.2f} billion parameters, {total / MIB:.0f} MiB, on {STAGES} stages")
    idle = [*[idle_mib()] * STAGES, peak_mib(os.getpid())]
    print("| phase | s | " + " | ".join([*(f"stage {s}" for s in range(STAGES)), "caller"]) + " |")
    times, shares = [time.perf_counter()], []

    def report(what: str) -> None:
        times.append(time.perf_counter())
        pids = [*(worker.pid for worker in trainer.workers), os.getpid()]
        peaks = [(peak_mib(pid) - mib) * MIB for pid, mib in zip(pids, idle, strict=True)]
        cells = " | ".join(f"{peak / MIB:.0f} MiB ({peak / total:.0%})" for peak in peaks)
        print(f"| {what} | {times[-1] - times[-2]:.1f} | {cells} |", flush=True)
        shares.append(max(peaks) / total)
        for pid in pids:
            reset_peak(pid)

    ids, targets = text(ROWS, TOKENS, shape.vocabulary)
    model = pa.Model(
        functools.partial(predict, shape),
        init=functools.partial(init, shape, pa.open_safetensors(source)),
        trainable={"base": False, "lora": True},
    )
    options: dict[str, Any] = {"stages": STAGES, "example": ids, "example_targets": targets}
    with pa.blocking.Trainer(model, masked_cross_entropy, optax.adam(1e-3), **options) as trainer:
        report("loading and compiling")
        before = trainer.step(ids, targets).loss
        report("a step")
        trainer.save_safetensors(export, merged, max_shard_size=total // 3)
        report("the export")
        print(trainer.plan)
        after = trainer.evaluate(ids, targets)
        names = [(part, kind) for part in ADAPTED for kind in "ab"]
        trainer.save_safetensors(
            folder / "lora.safetensors", lambda p: {f"{m}.{k}": p["lora"][m][k] for m, k in names}
        )
    lora = jax.device_get(dict(pa.open_safetensors(folder / "lora.safetensors")))
    check_tensors(shape, source, export, lora)
    print(f"the tensors are right, and the step took the loss from {before:.3f} to {after:.3f}")
    if all(map(importlib.util.find_spec, ["torch", "transformers"])):
        theirs = in_a_new_process(loss_in_transformers, export, ids, targets)
        print(f"transformers opens the export, and gets the loss {theirs:.3f}")
        assert abs(theirs - after) < 0.1 * (before - after)
    return max(shares)


def main() -> None:
    args = command_line.parse("benchmarks.large_model", __doc__, 1)
    with tempfile.TemporaryDirectory(prefix="pipeactor-large-") as folder:
        share = run(TINY if args.tiny else LARGE, Path(folder))
    if share > MOST and not args.tiny:
        sys.exit(f"a process peaked at {share:.0%} of the weights, which is over {MOST:.0%}")


if __name__ == "__main__":
    privileges.drop()
    main()
