"""Models from torchax and KerasHub. Only `scripts/scoreboard --tests` has those libraries."""

import importlib.util
import re

import jax
import optax
import psutil
import pytest

import pipeactor as pa
from tests.oracle import batch, squared_error
from tests.support import ROOT, assert_close, finished, python, script

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torchax"), reason="it needs torchax"),
    pytest.mark.filterwarnings("ignore:::(torch|torchax)"),
]


async def test_the_function_of_extract_jax_with_a_loss_of_torchs():
    import torch
    import torchax

    linear = torch.nn.Linear
    net = torch.nn.Sequential(linear(4, 16), torch.nn.GELU(), torch.nn.LayerNorm(16), linear(16, 4))
    weights, forward = torchax.extract_jax(net)
    env = torchax.default_env()

    def loss(y, targets):
        with env:
            return env.t2j_iso(torch.nn.functional.mse_loss(*env.j2t_iso((y, targets))))

    x, targets = batch(8)
    model = pa.Model(forward, weights)
    async with pa.Trainer(model, loss, optax.sgd(0.1), stages=2, example=(x,)) as trainer:
        for rows in (8, 6):  # the second is traced on another thread
            own = (x[:rows],), targets[:rows]
            expected = jax.value_and_grad(lambda w, x, y: squared_error(forward(w, x), y))
            found = await trainer.value_and_grad(*own)
            assert_close(found, jax.jit(expected)(weights, *own), atol=1e-6)
        assert_close(await trainer((x,)), net(torch.from_numpy(x)).detach().numpy(), atol=1e-5)
        for worker in trainer.workers:
            assert not any("libtorch" in m.path for m in psutil.Process(worker.pid).memory_maps())


@pytest.mark.parametrize("library", ["torchax", "keras_hub"])
async def test_the_program_in_the_docs_runs(library, tmp_path):
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/models.md").read_text(), re.S | re.M)
    (code,) = (block for block in blocks if f"import {library}\n" in block)
    with python(script(tmp_path, code), cwd=tmp_path) as process:
        status, _, err = await finished(process)
    assert status == 0, err
