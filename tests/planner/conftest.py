import pytest

from pipeactor.plan import host_memory


@pytest.fixture
def only_arrays(monkeypatch):
    """Beside the compiler and the programs, a small model's arrays would hardly count."""
    for name in ("_PROGRAM_BYTES", "_COMPILER_BYTES"):
        monkeypatch.setattr(host_memory, name, 0)
        monkeypatch.setattr(host_memory, f"{name}_PER_OPERATION", 0)
