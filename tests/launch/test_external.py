import asyncio
import contextlib
import ipaddress
import os
import signal
import socket
import stat
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import pipeactor as pa
from pipeactor.transport.sockets import token
from tests.support import assert_close, eventually, finished, python, reserved_port

LAYERS = [pa.Layer(lambda p, x: x + 1), pa.Layer(lambda p, x: print("seen") or x * 2, jit=False)]


@pytest.fixture
def address():
    with reserved_port() as port:
        yield f"127.0.0.1:{port}"


@pytest.fixture
def stage(address):
    with contextlib.ExitStack() as stack:

        def start(rank, command=("-m", "pipeactor.stage"), **env):
            env["PIPEACTOR_COORDINATOR"] = address
            return stack.enter_context(python(*command, "--rank", rank, env=env))

        yield start


def connections(pid):
    return psutil.Process(pid).net_connections("tcp")


def listening(pid):
    return [c.laddr.ip for c in connections(pid) if c.status == psutil.CONN_LISTEN]


@pytest.mark.full
@pytest.mark.parametrize("external", [False, True])
async def test_all_stages_trace_a_loop_over_a_set_alike(external, address, stage, monkeypatch):
    def fn(params, x):
        branches = {name: x * params[name] for name in set(params) - {"last"}}
        x = pa.boundary(branches["a"])
        for name in "abcdef":
            x = x * params["last"] + branches[name]
        return x

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    params, x = dict(zip([*"abcdef", "last"], np.arange(7, dtype="f4"), strict=True)), np.ones(2)
    for rank in range(2 * external):
        stage(rank)
    launcher = pa.External(address) if external else pa.Local()
    async with pa.Pipeline(pa.Model(fn, params), stages=2, example=x, launcher=launcher) as pipe:
        assert_close(await pipe(x), fn(params, x))


@pytest.mark.full
async def test_stages_start_in_any_order_and_intruders_are_told_why_not(address, stage, capfd):
    early = stage(1)
    waiting = f"[rank 1] pipeactor.stage: waiting for a program at {address}\n"
    assert await asyncio.to_thread(early.stderr.readline) == waiting
    pipe = pa.Pipeline(LAYERS, stages=2, launcher=pa.External(address))
    late = stage(0)
    async with pipe:
        assert [worker.pid for worker in pipe.workers] == [late.pid, early.pid]
        older = "import pipeactor.protocol.roster as a, runpy; a.__version__ = '0.0.1'; "
        older += "runpy.run_module('pipeactor.stage', run_name='__main__')"
        intruders = {
            "duplicate": stage(0),
            "out of range": stage(2),
            "another token": stage(0, PIPEACTOR_TOKEN="guess"),
            "version mismatch: rank 1 has pipeactor 0.0.1": stage(1, ("-c", older)),
        }
        for words, process in intruders.items():
            code, _, err = await finished(process)
            assert code == 1 and words in err
        assert (await pipe(np.ones(1 << 20)))[-1] == 4
        addresses = [ip for pid in (os.getpid(), early.pid, late.pid) for ip in listening(pid)]
        assert {str(ipaddress.ip_address(ip)) for ip in addresses} == {"127.0.0.1"}
    assert await finished(early, 5) == (0, "[rank 1] seen\n", "")
    assert await finished(late, 5) in [(0, "", ""), (0, "", waiting.replace("1]", "0]"))]
    assert capfd.readouterr().out == "[rank 1] seen\n"


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="the alarm is Linux's")
async def test_the_alarm_is_not_armed_while_the_handshake_could_set_it_off(address, stage):
    def is_armed(process):
        infos = [f"/proc/{process.pid}/fdinfo/{c.fd}" for c in connections(process.pid)]
        flags = [int(Path(info).read_text().split()[3], 8) for info in infos]
        return any(flag & os.O_ASYNC for flag in flags)

    def callers_connections(process):
        ports = {c.laddr.port for c in connections(process.pid) if c.status == psutil.CONN_LISTEN}
        return [c for c in connections(process.pid) if c.raddr and c.laddr.port in ports]

    pipe = pa.Pipeline(LAYERS, stages=2, launcher=pa.External(address))
    starting, first = asyncio.create_task(pipe.start()), stage(0)
    try:
        await eventually(lambda: len(callers_connections(first)) == 2)  # to its inbox and heartbeat
        assert not is_armed(first)
        stage(1)
        await starting
        assert is_armed(first)
    finally:
        await pipe.aclose()


@pytest.mark.parametrize(("blow", "seconds"), [(signal.SIGKILL, 2), (signal.SIGSTOP, 1 + 2)])
@pytest.mark.sample("9-2")
async def test_a_stage_that_is_not_our_child_is_supervised_too(address, stage, blow, seconds):
    process = stage(0)
    launcher = pa.External(address)
    async with pa.Pipeline(LAYERS, stages=1, launcher=launcher, heartbeat_timeout=1) as pipe:
        process.send_signal(blow)
        with pytest.raises(pa.StageLost, match="rank 0"):
            async with asyncio.timeout(seconds):
                await pipe(1)


async def test_missing_ranks_are_named_when_start_times_out(address):
    with pytest.raises(pa.StageTimeout, match=r"\[0, 1\]"):
        await pa.Pipeline(
            LAYERS, stages=2, launcher=pa.External(address), start_timeout=0.2
        ).start()


async def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(OSError, match=f"{address}.*already in use"):
            await pa.Pipeline(LAYERS, stages=2, launcher=pa.External(address)).start()


def test_the_token_is_given_or_inherited_or_kept_in_a_private_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("PIPEACTOR_TOKEN", raising=False)
    made, path = token.find(None), Path(tmp_path, "pipeactor", "token")
    assert len(made) >= 32 and token.find(None) == made
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_bytes(b"\xef\xbb\xbftyped by hand\r\n")
    assert token.find(None) == "typed by hand"
    path.chmod(0o644)
    with pytest.raises(PermissionError, match="chmod 600"):
        token.find(None)
    monkeypatch.setenv("PIPEACTOR_TOKEN", "inherited")
    assert (token.find(None), token.find("given")) == ("inherited", "given")
