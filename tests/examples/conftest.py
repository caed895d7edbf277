import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def examples_folder(monkeypatch):
    """Importable, as it is for a script that lies in it."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return EXAMPLES


@pytest.fixture
def run_example(tmp_path):
    """Run a script from another folder, check its exit status, and return what it printed."""

    def run(name, *arguments, status=0):
        command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run
