import math
import re
import subprocess
import sys

import pytest

from pipeactor.cli import main

LINE = "Le café est prêt.\n"


@pytest.mark.full
def test_it_learns_the_users_file_on_real_processes_and_continues_it(tmp_path):
    (tmp_path / "my text.txt").write_bytes((LINE * 20).replace("\n", "\r\n").encode("utf-8-sig"))
    flags = ["--text", "my text.txt", "--steps", "40", "--schedule", "zb-h1", "--microbatches", "3"]
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-m", "pipeactor", "demo", *flags],
        cwd=tmp_path,
        capture_output=True,
        encoding="utf-8",
        timeout=150,
    )
    assert done.returncode == 0, done.stderr

    assert len(set(re.findall(r"Stage \d: process (\d+)", done.stdout))) == 2
    assert re.search(r"40/40: loss \d\.\d+, [\d,]+ tokens/s", done.stderr)
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", done.stdout).groups())
    assert first == pytest.approx(math.log(256), abs=0.3)
    assert last < 0.2
    # The sample starts with under two lines of the file; the rest is the model's.
    assert LINE * 6 in done.stdout.partition("A sample:")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", "0"], "--steps must be at least 1"),
        (["--microbatches", "-1"], "--microbatches must be at least 1"),
        (["--stages", "11"], "stages"),
        (["--stages", "6", "--schedule", "zb-v"], "layers"),
        (["--schedule", "2f2b"], "--schedule"),
        (["--text", "missing.txt"], "missing.txt"),
        (["--text", "short.txt"], "--text has 5 bytes"),
        (["--text", "."], "directory"),
        (["--encoding", "cp1251"], "--text"),
    ],
)
def test_bad_flags_are_refused_with_the_cause(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("short")
    assert main(["demo", *flags]) != 0
    assert message in capsys.readouterr().err.splitlines()[-1]
