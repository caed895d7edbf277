"""The report of `doctor --full`. The whole run is in test_doctor.py."""

import asyncio

import jax
import numpy as np
import pytest

import pipeactor as pa
from pipeactor.cli import main
from pipeactor.cli.selftest import model, parts, runner, transfers
from pipeactor.launch.resources import Hardware
from pipeactor.launch.tpu import Host

ONE_GPU = Hardware("gpu", [0, 1], 2, ["0"], [])


def test_failed_and_skipped_parts_do_not_stop_the_rest(capsys, monkeypatch):
    def part(subject, check, shards=1):
        return runner.Check(subject, "it", check, pa.Topology(shards=shards))

    def exhaust(group):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    async def wrong():
        raise runner.WrongResultError("2 is not 3")

    async def precision():
        return jax.config.jax_default_matmul_precision

    listed = [
        part("raises", lambda: pa.spawn(exhaust, pa.Topology(), pa.InProcess())),
        part("hangs", lambda: asyncio.Event().wait()),
        part("wrong", wrong),
        part("too big", wrong, shards=2),
        part("passes", precision),
    ]
    monkeypatch.setattr(parts, "parts", lambda *_: listed)
    monkeypatch.setattr(parts.resources, "detect", lambda *_: ONE_GPU)
    monkeypatch.setattr("pipeactor.cli.installation.faults", lambda _: [])
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("PIPEACTOR_TOKEN", "hunter2")
    assert main(["doctor", "--full", "--timeout", "1.5"]) == 1
    out = capsys.readouterr().out
    said = [" ".join(line.split()) for line in out.splitlines() if line[:16].strip()]
    starts = [
        *("ok versions", "machine", "variables", "FAIL raises it: StageError: rank 0"),
        *("fix memory ran out", "FAIL hangs it: no result in 1.5 s", "fix on a busy machine"),
        *("FAIL wrong it: 2 is not 3", "skip too big it: shards=2 with devices=1 needs 2"),
        *("ok passes it: highest", "FAIL self-test 1 passed, 3 failed, 1 skipped"),
    ]
    assert [line[: len(start)] for line, start in zip(said, starts, strict=True)] == starts
    assert "1 x GPU, which the stages share" in out and "NCCL_DEBUG=INFO" in out
    assert "hunter2" not in out


@pytest.mark.parametrize(
    ("hardware", "skipped"),
    [
        (Hardware("cpu", [0], 1, [], []), []),
        (ONE_GPU, ["shards", "shards"]),
        (ONE_GPU._replace(gpus=["0", "1"]), []),
        (Hardware("tpu", [0], 1, [], list("0123"), Host("v4", 4)), ["shards"]),
        (
            Hardware("tpu", [0], 1, [], ["0"], Host("v6e", 1)),
            ["dtypes", "replicas", "replicas", "shards", "shards", "bandwidth"],
        ),
    ],
)
def test_only_what_has_no_room_is_skipped(hardware, skipped):
    listed = parts.parts(pa.Local(), hardware)
    assert [part.subject for part in listed if runner.why_skipped(part, hardware)] == skipped


def test_the_comparison_notices_wrong_numbers():
    losses, params = model.reference()
    assert model.compare(losses, params) == "within 0e+00 of one process"
    start = model.layers()[2].params
    for wrong, words in [
        (([losses[0], np.nan], params), "the loss of step 2"),
        ((losses, [*params[:2], start, params[3]]), "the update of layer 2"),
        ((losses, [*params[:2], params[2] + (params[2] - start) / 100, params[3]]), "1.0e-02"),
    ]:
        with pytest.raises(runner.WrongResultError, match=words):
            model.compare(*wrong)


@pytest.mark.full
async def test_an_array_that_arrives_changed_is_named(monkeypatch):
    arrived = transfers._arrived

    def damaged(_, x):
        array, sent = x
        is_hit = array is not None and array.dtype == "int16"
        return arrived(_, (array.at[5].add(1) if is_hit else array, sent))

    monkeypatch.setattr(transfers, "_arrived", damaged)
    monkeypatch.setenv("PIPEACTOR_STAY_ON_DEVICE", "1")  # every other dtype passes on that path
    with pytest.raises(runner.WrongResultError, match=r"^int16 was sent as [^\n]*$"):
        await transfers.dtypes(pa.InProcess(), pa.Topology(2))
