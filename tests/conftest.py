import gc
import importlib.util
import os
import signal
import tempfile
import threading
import time

import jax
import psutil
import pytest
from hypothesis import settings

from scripts import privileges
from tests.scale import isolation
from tests.support import Signal

# Several devices for the tests in this process. Stages in other processes start with one.
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and children inherit that, so the programs
# under test would never see Ctrl-C. A handler that does nothing is not inherited.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run whole grids and the slow variants")

    parser.addoption("--optimize", action="store_true", help="keep LLVM's optimizations on")


def pytest_configure(config):
    if not config.getoption("--full"):
        _share_compiled_programs(config)
        if not config.getoption("--optimize"):
            _compile_quickly()


@pytest.hookimpl(tryfirst=True)
def pytest_collection():
    # Not earlier: xdist's workers must start with what the `privileged` tests need.
    privileges.drop()


def _compile_quickly():
    """The tests' programs are tiny, and LLVM takes far longer to optimize them than they run.

    XLA's own passes stay on. With --optimize or --full, all compiles as it does for users.
    """
    flags = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    if flags not in (given := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{given} {flags}".strip()


def _share_compiled_programs(config):
    """Many tests compile the same small programs, so one run's workers share a fresh cache.

    Stages in other processes go without it, as they do for users. A hit still counts as a
    compilation in `jax.monitoring`, so it hides nothing from the tests that count them.
    """
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="pipeactor-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["PIPEACTOR_TESTS_CACHE"] = folder.name
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", os.environ["PIPEACTOR_TESTS_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX may read an entry that is still being written, and then compiles for itself.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """`@pytest.mark.sample(*ids)` gives the mark `full` to all other variants of a test."""
    tests = yield
    if isinstance(tests, list) and tests and (sample := tests[0].get_closest_marker("sample")):
        by_id = {test.callspec.id: test for test in tests}
        if unknown := set(sample.args) - by_id.keys():
            raise ValueError(f"{tests[0].originalname} has no variants {sorted(unknown)}")
        for name in by_id.keys() - set(sample.args):
            by_id[name].add_marker(pytest.mark.full)
    return tests


def pytest_collection_finish():
    # Tracing makes many objects; without this the collector searches the imported ones for ever.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    isolation.allowed = item.get_closest_marker("privileged") is not None
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("runs with --full")


def _skipped_if_flax_is_absent(report):
    """Flax may lag behind the newest JAX, and `scripts/test-jax` then runs without it."""
    needs_flax = report.failed and "No module named 'flax'" in report.longreprtext
    if needs_flax and not importlib.util.find_spec("flax"):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "Flax is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_if_flax_is_absent((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_if_flax_is_absent((yield))


@pytest.fixture(scope="session", autouse=True)
def private_configuration(tmp_path_factory):
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("configuration"))


def _held():
    me = psutil.Process()
    return {
        *(f"process {child.pid}" for child in me.children(recursive=True)),
        *(f"thread {t.name} {t.ident}" for t in threading.enumerate() if "pipeactor" in t.name),
        *(f"socket {s.laddr}" for s in me.net_connections("all") if s.laddr),
    }


@pytest.fixture(autouse=True)
def nothing_is_left():
    """Fails a test that leaves a process, a thread of ours or a bound socket."""
    before = _held()
    yield
    deadline = time.monotonic() + 5
    while (left := _held() - before) and time.monotonic() < deadline:
        gc.collect()
    assert not left


@pytest.fixture
def signal_named(tmp_path):
    return lambda name: Signal(tmp_path / name)
