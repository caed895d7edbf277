"""The command in real environments whose packages are missing, too old or broken."""

import os
import subprocess
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from pipeactor.cli import installation
from tests.support import ROOT

INSTALLED = Path(sysconfig.get_path("purelib"))


class Environment:
    """A virtual environment that starts empty, and can borrow this one's packages."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (self.packages,) = folder.glob("lib/python*/site-packages")

    def borrow(self, but=()):
        for path in INSTALLED.iterdir():
            if path.name.split("-")[0] not in but and path.suffix != ".pth":
                (self.packages / path.name).symlink_to(path)

    def add_module(self, name, code):
        (self.packages / f"{name}.py").write_text(code)

    def add_record(self, name, version):
        (record := self.packages / f"{name}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    def run(self, *args):
        command = [self.folder / "bin/python", "-m", "pipeactor", *args]
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        return subprocess.run(command, env=env, cwd=self.folder, capture_output=True, text=True)

    def diagnosis(self):
        """The doctor's lines after the list of versions."""
        ended = self.run("doctor")
        assert (ended.returncode, ended.stderr) == (1, "")
        return [" ".join(line.split()) for line in ended.stdout.splitlines()[1:]]


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def test_the_doctor_knows_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {Requirement(line).name for line in project["dependencies"]} == {*installation.PACKAGES}


def test_with_nothing_installed_the_command_still_answers(environment):
    assert environment.run("--version").stdout.startswith("pipeactor ")
    assert "doctor" in environment.run("--help").stdout
    demo = environment.run("demo")
    assert demo.returncode == 1 and demo.stderr.endswith("doctor` says what to install\n")
    lines = environment.diagnosis()
    for name in ("jax", "packaging", "pyzmq"):
        at = lines.index(f"FAIL package {name} is missing")
        assert lines[at + 1] == f"fix pip install '{name}'"


def test_each_fault_is_named_once_and_its_victims_are_not(environment):
    environment.borrow(but=("jax", "cloudpickle", "msgpack", "zmq"))
    environment.add_record("jax", "0.9.12.dev1")
    environment.add_record("cloudpickle", "3.1")
    environment.add_module("cloudpickle", "raise RuntimeError('half\\nof it is gone')")
    environment.add_module("zmq", "import ctypes; ctypes.string_at(0)")
    assert environment.diagnosis() == [
        "FAIL package jax 0.9.12.dev1 is too old",
        "fix pip install 'jax>=0.10.2'",
        "FAIL package msgpack is missing",
        "fix pip install 'msgpack>=1.1'",
        "FAIL package cloudpickle 3.1 is broken: RuntimeError: half of it is gone",
        "fix pip install --upgrade --force-reinstall cloudpickle",
        f"FAIL package pyzmq {metadata.version('pyzmq')} is broken: "
        "the import crashed (Segmentation fault)",
        "fix pip install --upgrade --force-reinstall pyzmq",
    ]


def test_a_jaxlib_that_does_not_match_jax_is_named(environment):
    environment.borrow(but=("jaxlib",))
    environment.add_record("jaxlib", "9.0.0")
    (jaxlib := environment.packages / "jaxlib").mkdir()
    for path in (INSTALLED / "jaxlib").iterdir():
        if path.name not in ("version.py", "__pycache__"):
            (jaxlib / path.name).symlink_to(path)
    original = (INSTALLED / "jaxlib/version.py").read_text()
    (jaxlib / "version.py").write_text(original.replace(metadata.version("jaxlib"), "9.0.0"))
    problem, needs, remedy = environment.diagnosis()
    assert problem.startswith(f"FAIL package jax {metadata.version('jax')} is broken")
    assert needs.endswith("but jaxlib is 9.0.0")
    assert remedy.startswith("fix pip install 'jaxlib") and metadata.version("jax") in remedy


def test_a_jaxlib_without_a_transfer_server_needs_linux(environment):
    environment.borrow()
    as_on_macos = "import jaxlib._jax as m; vars(m).pop('TransferConnection', None)\n"
    (environment.packages / "macos.pth").write_text(as_on_macos)
    problem, remedy = environment.diagnosis()
    assert "has no transfer server" in problem
    assert remedy.startswith("fix Linux is needed")
