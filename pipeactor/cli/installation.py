"""What is wrong with the installed packages, found without importing them into this process."""

import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from packaging.requirements import Requirement


class Package(NamedTuple):
    """An installed package that pipeactor needs."""

    module: str
    needs: tuple[str, ...] = ()  # a fault in one of these would be blamed on this package too


class Fault(NamedTuple):
    """Something that is wrong with the installation, and its remedy."""

    problem: str
    remedy: str


# Each comes after the packages that it needs.
PACKAGES = {
    "numpy": Package("numpy"),
    "jaxlib": Package("jaxlib.xla_client", ("numpy",)),
    "jax": Package("jax", ("jaxlib",)),
    "cloudpickle": Package("cloudpickle"),
    "fsspec": Package("fsspec"),
    "msgpack": Package("msgpack"),
    "optax": Package("optax", ("jax",)),
    "orbax-checkpoint": Package("orbax.checkpoint", ("jax", "msgpack")),
    "packaging": Package("packaging.requirements"),
    "psutil": Package("psutil"),
    "pyzmq": Package("zmq"),
    "safetensors": Package("safetensors"),
    "tensorstore": Package("tensorstore", ("numpy",)),
}
_TRANSFER = "jaxlib's transfer server"
_IMPORTS = PACKAGES | {_TRANSFER: Package("jax.experimental.transfer", ("jax",))}

_MARK = "pipeactor imported "
_IMPORT_EACH = f"""
import importlib, json, os, sys
sys.path[:] = json.loads(sys.argv[1])
for module in sys.argv[2:]:
    importlib.import_module(module)
    print({_MARK!r} + module, flush=True)
os._exit(0)
"""


def version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def faults(timeout: float) -> list[Fault]:
    """One fault for each package that is missing, too old or broken, and none for its users."""
    wanted = {requirement.name: requirement for requirement in _requirements("pipeactor")}
    found = {}
    for name in PACKAGES:
        install = f"pip install '{wanted.get(name, name)}'"
        if (installed := version(name)) is None:
            found[name] = Fault(f"{name} is missing", install)
        elif name in wanted and not _is_met(wanted[name]):
            found[name] = Fault(f"{name} {installed} is too old", install)
    pending = list(_IMPORTS)
    while pending := [name for name in pending if not _relies_on(name, found)]:
        try:
            count, reason = _import_each(pending, timeout)
        except subprocess.TimeoutExpired:
            remedy = "on a busy machine or a slow file system, allow more time with --timeout"
            return [*found.values(), Fault(f"the imports did not finish in {timeout:g} s", remedy)]
        if count < len(pending):
            found[pending[count]] = _import_fault(pending[count], reason)
        del pending[: count + 1]
    return list(found.values())


def _relies_on(name: str, faulty: dict[str, Fault]) -> bool:
    return name in faulty or any(_relies_on(need, faulty) for need in _IMPORTS[name].needs)


def _import_each(names: list[str], timeout: float) -> tuple[int, str]:
    """How many of the packages a new process imports, and why it stops. An import may crash."""
    modules = [_IMPORTS[name].module for name in names]
    command = [sys.executable, "-P", "-c", _IMPORT_EACH, json.dumps(sys.path), *modules]
    ended = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=timeout
    )
    if ended.returncode < 0:
        reason = f"the import crashed ({signal.strsignal(-ended.returncode)})"
    else:
        # The exception's message may have many lines, and follows the last indented frame.
        frames = ended.stderr.strip().rpartition('\n  File "')[2].splitlines()[1:]
        message = [line for line in frames if line and not line.startswith(" ")]
        reason = " ".join(message) or f"the import ended the process ({ended.returncode})"
    return ended.stdout.count(_MARK), reason


def _import_fault(name: str, reason: str) -> Fault:
    if name == _TRANSFER:
        return Fault(
            f"jaxlib {version('jaxlib')} has no transfer server here: {reason}",
            "Linux is needed for stages in other processes; use a Linux host or container",
        )
    problem = f"{name} {version(name)} is broken: {reason}"
    if unmet := [each for each in _requirements(name) if not _is_met(each)]:
        have = ", ".join(f"{each.name} is {version(each.name) or 'missing'}" for each in unmet)
        needs = " ".join(f"'{each.name}{each.specifier}'" for each in unmet)
        return Fault(f"{problem}\nIt needs {needs}, but {have}", f"pip install {needs}")
    packages = "jax jaxlib" if name in ("jax", "jaxlib") else name
    return Fault(problem, f"pip install --upgrade --force-reinstall {packages}")


def _requirements(name: str) -> Iterator["Requirement"]:
    """What a package needs without its extras. Nothing, if that cannot be read."""
    try:
        from packaging.requirements import Requirement

        requirements = [Requirement(line) for line in metadata.requires(name) or []]
    except Exception:  # `packaging` is itself at fault, or this is a source tree
        return
    yield from (r for r in requirements if not r.marker or r.marker.evaluate({"extra": ""}))


def _is_met(requirement: "Requirement") -> bool:
    installed = version(requirement.name)
    return installed is not None and requirement.specifier.contains(installed, prereleases=True)
