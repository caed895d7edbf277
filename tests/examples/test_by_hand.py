import contextlib
import socket
import subprocess
import sys


def test_stages_started_first_serve_the_program_and_exit(run_example, monkeypatch, tmp_path):
    monkeypatch.setenv("PIPEACTOR_TOKEN", "a secret for this test")
    with contextlib.ExitStack() as stack:
        # Bound but not listening: the port is kept from others, and the program can still take it.
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        if sys.platform != "linux":  # only Linux lets two sockets share a port in this way
            reserved.close()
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
