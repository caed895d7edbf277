import asyncio
import re
import signal

import pytest

from pipeactor.checkpoint.format import manifest
from tests.support import finished, python


def read_until(stream, text):
    seen = ""
    while text not in seen:
        character = stream.read(1)
        assert character, seen
        seen += character


@pytest.mark.full
async def test_it_saves_on_ctrl_c_and_on_sigterm_and_resumes(tmp_path):
    flags = ["--checkpoint", "my run", "--stages", 1, "--microbatches", 1, "--steps", 100_000]
    step = 0
    for number in (signal.SIGINT, signal.SIGTERM):
        with python("-m", "pipeactor", "demo", *flags, cwd=tmp_path) as demo:
            await asyncio.to_thread(read_until, demo.stderr, "loss")
            demo.send_signal(number)
            code, out, err = await finished(demo)
        assert code == 128 + number, err
        assert "Traceback" not in err
        assert re.findall(r"Resumed from my run at step (\d+)", out) == (
            [str(step)] if step else []
        )
        saved = manifest.read(tmp_path / "my run").step
        assert saved > step
        assert f"Saved step {saved} in my run." in out
        step = saved
