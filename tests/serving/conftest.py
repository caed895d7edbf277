import asyncio
import json
from pathlib import Path

import pytest

from tests.support import python

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


@pytest.fixture
def reference():
    """What `transformers` gave, as `record_reference.py` wrote it down."""
    return REFERENCE


@pytest.fixture
def download():
    """It takes another process, since the hub's client stays connected."""

    def folder_of(name):
        program = f"from pipeactor.serving.decoder import folder; print(folder._find({name!r}))"
        with python("-c", program) as process:
            out, err = process.communicate(timeout=400)
        if "the hub did not give it" in err:
            pytest.skip(f"the hub did not give {name}")
        assert process.returncode == 0, err
        return Path(out.strip())

    return folder_of


@pytest.fixture
def greedy():
    """The likeliest tokens after a prompt, straight from an engine."""
    from pipeactor.serving.engine.scheduler import Generation

    class Writer:
        def __init__(self, prompt, count, on_token):
            self.text, self.count, self.on_token = (
                Generation(list(prompt), len(prompt) - 1),
                count,
                on_token,
            )
            self.written, self.done = [], asyncio.get_running_loop().create_future()

        def take(self, logits):
            self.written.append(int(logits.argmax()))
            self.text.tokens.append(self.written[-1])
            self.on_token(len(self.written))
            if len(self.written) == self.count:
                self.done.set_result(self.written)
            return not self.done.done()

        def fail(self, error):
            self.done.set_exception(error)

    async def write(engine, prompt, count=16, on_token=lambda _: None):
        writer = Writer(prompt, count, on_token)
        engine.add(writer.text, writer)
        return await writer.done

    return write
