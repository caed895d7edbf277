"""The tutorial, cell by cell, under a real Jupyter kernel."""

import os
import re
import sys

import numpy as np
import psutil
import pytest

from tests.support import ROOT, eventually, is_running

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("flax.nnx")

CELLS = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.S | re.M)


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, *, interrupt_at=None, error=None):
        """What the cell printed. `interrupt_at` is a text on which the stop button is pressed."""
        printed = ""

        def show(message):
            nonlocal printed, interrupt_at
            if message["msg_type"] == "stream" and message["content"]["name"] == "stdout":
                printed += message["content"]["text"]
                if interrupt_at is not None and interrupt_at in printed:
                    interrupt_at = None
                    self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(
            code, output_hook=show, timeout=150, stop_on_error=False
        )["content"]
        assert reply.get("ename") == error, "\n".join(reply.get("traceback", []))
        return printed

    def numbers(self, code):
        return [float(word) for word in self.run(code).split()]

    def processes(self):
        kernel = psutil.Process(self.manager.provisioner.pid)
        return {child.pid for child in kernel.children(recursive=True) if is_running(child.pid)}


@pytest.fixture
def notebook(tmp_path, tmp_path_factory):
    sockets = tmp_path_factory.mktemp("k")  # a socket's path must be short
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(sockets / "s"))
    manager.kernel_spec.argv[0] = sys.executable
    env = {**os.environ, "PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path / "ipython")}
    manager.start_kernel(cwd=tmp_path, env=env)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        yield Notebook(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.full
async def test_the_tutorial_runs_as_a_notebook(notebook):
    classes, alone, cut, start, train, save, resume, use = CELLS
    notebook.run(classes)
    notebook.run(classes)  # the classes are now others of the same names
    expected = notebook.numbers(alone)
    expected += notebook.numbers(
        "for s in range(10, 20): print(train_step(net, optimizer, *batch(s)))"
    )
    expected += notebook.numbers(use)
    assert "stage" in notebook.run(cut)

    notebook.run(start)
    first = notebook.processes()
    assert len(first) == 2
    endless = "for _ in range(10**6): print(trainer.step(*batch(0)).step, flush=True)"
    notebook.run(endless, interrupt_at="3\n", error="KeyboardInterrupt")
    count, following = notebook.numbers("print(trainer.step_count, trainer.step(*batch(0)).step)")
    assert following == count + 1 > 3
    assert notebook.processes() == first

    notebook.run(start)  # again, without closing the first trainer
    await eventually(lambda: not any(map(is_running, first)))
    losses = notebook.numbers(train)
    notebook.run(save)
    assert not notebook.processes()
    losses += notebook.numbers(resume) + notebook.numbers(use)
    assert not notebook.processes()
    np.testing.assert_allclose(losses, expected, rtol=2e-3, atol=2e-4)
    assert losses[-1] < losses[0] / 5
