"""The parts of the self-test that move arrays between two stages."""

import hashlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeactor import Layer, Pipeline, Topology
from pipeactor.cli import ping_pong
from pipeactor.cli.selftest.runner import WrongResultError
from pipeactor.core import trees
from pipeactor.launch.base import Launcher
from pipeactor.transport.codec.payload import BULK_BYTES

_KEYS = "PRNG keys"


async def dtypes(launcher: Launcher, topology: Topology) -> str:
    """What arrives must be what the sender reads back from its own device."""
    names = [n for n in dir(jnp) if re.fullmatch(r"bool|(u?int|b?float|complex)\d\w*", n)]
    layers = [Layer(_make, jit=False), Layer(_arrived, jit=False)]
    passed, by_message, absent, faults, before = [], [], [], [], 0
    with jax.enable_x64(True):
        async with Pipeline(layers, stages=topology.stages, launcher=launcher) as pipe:
            for name in [*names, _KEYS]:
                sent, received = await pipe(name)
                pulled = (await pipe.stats())[1].bytes_pulled
                if sent is None:
                    absent.append(name)
                elif received != sent:
                    faults.append(f"{name} was sent as {sent}, and arrived as {received}")
                elif pulled > before:
                    passed.append(name)
                elif _is_narrow(name):
                    by_message.append(name)
                else:
                    faults.append(f"{name} did not travel by a pull")
                before = pulled
    if faults or "float32" not in passed:
        raise WrongResultError("\n".join(faults) or "the device took no float32 array")
    found = [f"{len(passed)} arrived bit for bit"]
    if by_message:
        found.append(f"so did {len(by_message)} that are narrower than a byte, in messages")
    if absent:
        found.append(f"JAX cannot put {', '.join(absent)} on this device")
    return "; ".join(found)


def _is_narrow(name: str) -> bool:
    """A device packs such items, so they travel from host memory."""
    return name not in (_KEYS, "bool") and jax.dtypes.itemsize_bits(jnp.dtype(name)) < 8


def _make(_: Any, name: str) -> tuple[Any, str | None]:
    numbers = np.random.default_rng(0).integers(120, size=BULK_BYTES + 1, dtype=np.uint32)
    if name == _KEYS:
        keys = jax.random.split(jax.random.key(0), len(numbers))
        return keys, _describe(keys)
    dtype = jnp.dtype(name)
    values = numbers % 2 if dtype.kind == "b" else numbers * (1 + 2j if dtype.kind == "c" else 1)
    try:
        array = jax.device_put(values.astype(dtype))
        return array, _describe(array)
    except (jax.errors.JaxRuntimeError, TypeError, ValueError):
        return None, None


def _arrived(_: Any, x: tuple[Any, str | None]) -> tuple[str | None, str | None]:
    array, sent = x
    return sent, None if array is None else _describe(array)


def _describe(array: jax.Array) -> str:
    data = np.asarray(jax.random.key_data(array) if trees.is_key(array) else array)
    (device,) = array.devices()
    digest = hashlib.sha256(data.tobytes()).hexdigest()[:12]
    return f"{array.dtype}{list(array.shape)} on a {device.platform}, with the hash {digest}"


async def bandwidth(launcher: Launcher, topology: Topology) -> str:
    first, _ = await ping_pong.measure(launcher)
    if not first["intact"]:
        raise WrongResultError("an array came back changed")
    speed, latency = ping_pong.BULK_MIB / first["bulk"], 1000 * first["latency"]
    return f"{speed:.0f} MiB/s; 1 KiB in a message takes {latency:.2f} ms"
