"""The lines of the doctor's report, and what to do about an error in it."""

import re

from pipeactor.errors import StageTimeout

_REMEDIES = {
    r"initialize backend|known backends|JAX_PLATFORMS": (
        "JAX cannot start this platform. Install its plugin (pip install 'jax[cuda13]' or "
        "'jax[tpu]'), or try --platform cpu with JAX_PLATFORMS unset"
    ),
    r"XLA_FLAGS": "correct or unset XLA_FLAGS",
    r"ImportError|ModuleNotFoundError": (
        "a stage cannot import what this process can. Reinstall pipeactor in a fresh environment"
    ),
    r"RESOURCE_EXHAUSTED|[Oo]ut of memory|signal 9": (
        "memory ran out. End other jobs, or lower XLA_CLIENT_MEM_FRACTION"
    ),
    r"pull|transfer server": (
        "JAX's transfer server needs TCP connections to ephemeral ports of 127.0.0.1. Bring "
        "loopback up, and let the firewall pass them"
    ),
    r"cannot listen|Permission denied|Read-only|No space": (
        "the stages' sockets need a writable folder. Set TMPDIR to one"
    ),
}


def line(status: str, subject: str, text: str) -> None:
    print(f"{status:<5}{subject:<11}" + text.replace("\n", "\n" + " " * 16), flush=True)


def remedy(error: Exception) -> str | None:
    if isinstance(error, (StageTimeout, TimeoutError)):
        return "on a busy machine or a slow file system, allow more time with --timeout"
    return next((fix for pattern, fix in _REMEDIES.items() if re.search(pattern, str(error))), None)
