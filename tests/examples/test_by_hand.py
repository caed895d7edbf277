import contextlib
import subprocess
import sys

from tests.support import reserved_port


def test_stages_started_first_serve_the_program_and_exit(run_example, monkeypatch, tmp_path):
    monkeypatch.setenv("PIPEACTOR_TOKEN", "a secret for this test")
    with contextlib.ExitStack() as stack:
        address = f"127.0.0.1:{stack.enter_context(reserved_port())}"
        stages = []
        for rank in "01":
            command = [sys.executable, "-m", "pipeactor.stage", "--coordinator", address]
            stages.append(subprocess.Popen([*command, "--rank", rank], cwd=tmp_path))
            stack.enter_context(stages[-1])
            stack.callback(stages[-1].kill)

        printed = run_example("by_hand.py", address)

        assert [stage.wait(timeout=30) for stage in stages] == [0, 0]
    assert "= [1.0, 11.0, 21.0, 31.0]" in printed
    for rank, stage in enumerate(stages):
        assert f"rank {rank} is process {stage.pid} " in printed
