import re
import resource
from importlib import metadata

import pytest

from pipeactor.cli import main


def test_a_healthy_machine_passes_with_its_figures(capsys):
    assert main(["doctor", "--platform", "cpu"]) == 0
    out = capsys.readouterr().out
    assert [line.split()[:2] for line in out.splitlines()[:5]] == [
        ["ok", subject] for subject in ("versions", "devices", "latency", "bandwidth", "memlock")
    ]
    assert f"ulimit -l is {resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] // 1024} KiB" in out
    assert "slower" in out and "raise `ulimit -l`" in out
    assert f"jaxlib {metadata.version('jaxlib')}" in out
    assert "rank 1 has 1 x cpu" in out
    assert float(re.search(r"([\d.]+) ms", out)[1]) > 0
    assert float(re.search(r"(\d+) MiB/s", out)[1]) > 0


@pytest.mark.full
def test_a_platform_that_cannot_start_fails_with_the_remedy(capsys, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "abacus")
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert re.search(r"FAIL two stages .*abacus", out)
    assert "JAX_PLATFORMS unset" in out.splitlines()[-1]


def test_a_slow_start_fails_with_the_remedy(capsys):
    assert main(["doctor", "--timeout", "0.01"]) == 1
    assert "--timeout" in capsys.readouterr().out.splitlines()[-1]


def test_a_bad_timeout_is_refused(capsys):
    assert main(["doctor", "--timeout", "-1"]) == 1
    assert "--timeout" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.timeout(600)
def test_the_self_test_passes(capsys):
    assert main(["doctor", "--full", "--platform", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "18 passed, 0 failed, 0 skipped" in out.splitlines()[-1]
    assert out.count("of one process") == 12
