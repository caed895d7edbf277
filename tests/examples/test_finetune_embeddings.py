"""A pretrained encoder from a public package, against the same training in one process."""

import re

import pytest

from tests.support import ROOT, python

pytest.importorskip("eqx_zoo")

DOWNLOAD = """
from huggingface_hub import hf_hub_download

try:
    hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
except OSError as error:
    raise SystemExit(f"the hub did not give it: {error!r}")
"""
ORACLE = """
import equinox as eqx, jax, optax
from finetune_embeddings import PRETRAINED, Encoder, loss_fn, make_batch

encoder, batch, optimizer = Encoder.from_pretrained(PRETRAINED), make_batch(), optax.adamw(2e-5)

@jax.jit
def step(encoder, state):
    value, grads = eqx.filter_value_and_grad(loss_fn)(encoder, batch)
    updates, state = optimizer.update(grads, state, encoder)
    return value, eqx.apply_updates(encoder, updates), state

state = jax.jit(optimizer.init)(encoder)
for _ in range(3):
    value, encoder, state = step(encoder, state)
    print(value)
"""


def output_of(program):
    """In another process, since the hub's client keeps its connection open."""
    with python("-c", program, cwd=ROOT / "examples") as process:
        out, err = process.communicate(timeout=170)
    if "the hub did not give it" in err:
        pytest.skip(err.splitlines()[-1])
    assert process.returncode == 0, err
    return out


@pytest.mark.full
@pytest.mark.parametrize("compare", [False, True])
def test_the_encoder_is_fine_tuned(compare, run_example, tmp_path):
    output_of(DOWNLOAD)
    printed = run_example("finetune_embeddings.py", "--steps", 2, "--output", "tuned")
    losses = list(map(float, re.findall(r"loss (\S+)", printed)))
    assert len(losses) == 3
    assert losses[2] < losses[1] < losses[0]
    assert (tmp_path / "tuned" / "model.safetensors").stat().st_size > 80e6
    if compare:
        assert losses == pytest.approx(list(map(float, output_of(ORACLE).split())), abs=2e-3)
