import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pipeactor.cli import main
from pipeactor.cli import schedule as command
from pipeactor.errors import PipelineError
from pipeactor.schedules import NAMES
from pipeactor.version import __version__

DOCS = Path(__file__).parents[2] / "docs"


def test_draws_to_scale(capsys):
    assert main(["schedule", "1f1b", "-p", "2", "-m", "2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == [
        "stage 0  F0 F1 ......B0--- ...B1---",
        "stage 1  ...F0 B0--- F1 B1--- ......",
    ]
    assert lines[-1].split() == ["1f1b", "9", "3", "33.3%", "2", "1"]


@pytest.mark.parametrize("costs", ["1 1 1", "0.1 0.7 0.0001", "1 2 1 --transfer 1000"])
@pytest.mark.parametrize(("name", "actions"), [("gpipe", 2), ("interleaved", 4), ("zb-v", 6)])
def test_a_wrapped_drawing_shows_every_action_once(capsys, name, actions, costs):
    assert main(f"schedule {name} -p 3 -m 21 --costs {costs}".split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 110
    for stage in range(3):
        row = " ".join(line for line in lines if line.startswith(f"stage {stage}"))
        labels = re.findall(r"[FBIW]\d+[ab]?", row)
        assert len(labels) == len(set(labels)) == 21 * actions


def test_compares_them_all_with_chunks_for_interleaved_alone(capsys):
    assert main(["schedule", "--chunks", "3", "--costs", "0.1", "0.1", "0.1"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == list(NAMES)
    assert [row[2] for row in rows] == ["0.9", "0.9", "0.3", "0.3", "0", "0", "0.15", "0.6"]


def test_svg_holds_every_action(tmp_path):
    path = tmp_path / "v.svg"
    assert main(["schedule", "zb-v", "-p", "2", "-m", "4", "--svg", str(path)]) == 0
    svg = ElementTree.parse(path)
    assert len(svg.findall("{*}rect/{*}title")) == 2 * 2 * 4 * 3
    assert svg.findtext("{*}text") == "zb-v: makespan 12.5, bubble 0, peak activations 2"


def test_the_manual_shows_what_the_command_gives(tmp_path, capsys):
    shown = re.findall(r"\$ pipeactor (.*?)\n(.*?)```", (DOCS / "schedules.md").read_text(), re.S)
    assert shown
    for arguments, output in shown:
        assert main(arguments.split()) == 0
        assert capsys.readouterr().out == output
    assert main(["schedule", "--svg", str(tmp_path / "all.svg")]) == 0
    assert (tmp_path / "all.svg").read_text() == (DOCS / "img" / "schedules.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("-p 0", "stages must be at least 1"),
        ("gpipe --chunks 2", "chunks must be 1"),
        ("--costs 1 nan 1", "costs.input_grad must be finite"),
        ("--costs 0 0 0", "costs must not all be 0"),
        ("--svg missing/out.svg", "No such file or directory"),
    ],
)
def test_bad_input_is_one_line(capsys, monkeypatch, tmp_path, arguments, text):
    monkeypatch.chdir(tmp_path)
    assert main(["schedule", *arguments.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("pipeactor schedule: error: ")
    assert text in line


@pytest.mark.parametrize(
    ("error", "status", "shown"),
    [
        (KeyboardInterrupt(), 130, ""),
        (PipelineError("lost\n  a.py\nwhy\n"), 1, "pipeactor schedule: error: lost ... why\n"),
    ],
)
def test_an_interrupted_or_failed_command(capsys, monkeypatch, error, status, shown):
    def run(args):
        raise error

    monkeypatch.setattr(command, "run", run)
    assert main(["schedule"]) == status
    assert capsys.readouterr().err == shown


def test_version_and_usage(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"pipeactor {__version__}\n"
    assert main(["schedule", "2f2b"]) == 2
    assert "invalid choice: '2f2b'" in capsys.readouterr().err


@pytest.mark.full
def test_the_module_ends_quietly_when_its_reader_leaves():
    arguments = [sys.executable, "-m", "pipeactor", "schedule", "gpipe", "-p", "16", "-m", "400"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"stage 0 ")
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
