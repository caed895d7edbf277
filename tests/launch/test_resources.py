import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeactor as pa
from pipeactor.launch import resources, tpu
from pipeactor.launch.assignment import assign, cores_of
from pipeactor.launch.resources import Hardware
from tests.support import finished, python

LISTING = "GPU 0: NVIDIA A100 (UUID: GPU-aa)\nGPU 1: NVIDIA A100 (UUID: GPU-bb)\n"
SPLIT = "  MIG 3g.20gb Device 0: (UUID: MIG-cc)\n  MIG 3g.20gb Device 1: (UUID: MIG-dd)\n"


def machine(platform, count):
    names = [f"#{i}" for i in range(count)]
    gpus, chips = (names if platform == kind else [] for kind in ("gpu", "tpu"))
    return Hardware(platform, list(range(10, 10 + count)), count, gpus, chips)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("3, 1", ["3", "1"]),
        ("0,2,-1,1", ["0", "2"]),
        ("GPU-aa,MIG-cc", ["GPU-aa", "MIG-cc"]),
    ],
)
def test_gpus_stay_within_cuda_visible_devices(visible, expected):
    assert resources.gpus({"CUDA_VISIBLE_DEVICES": visible}) == expected


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("No devices found.\n", []),
        (LISTING, ["0", "1"]),
        (LISTING + SPLIT, ["GPU-aa", "MIG-cc", "MIG-dd"]),
    ],
)
def test_without_it_the_driver_is_asked(tmp_path, listing, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    assert resources.gpus({"PATH": str(tmp_path)}) == expected


def test_gpus_count_unasked_only_if_jax_has_the_plugin_for_them(tmp_path, monkeypatch):
    env = {"CUDA_VISIBLE_DEVICES": "0,1", "TPU_VISIBLE_CHIPS": ""}
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert resources.detect(env, None).platform == "cpu"
    (tmp_path / "jax_cuda13_pjrt-0.12.1.dist-info").mkdir()
    assert resources.detect(env, None).platform == "gpu"
    assert resources.detect(env | {"JAX_PLATFORMS": "cpu"}, None).gpus == []
    assert resources.detect(env, "cpu").gpus == []


@pytest.mark.parametrize(("text", "cores"), [("max 100000\n", None), ("150000 100000\n", 2)])
def test_a_containers_cpu_quota(tmp_path, text, cores):
    assert resources.cpu_quota(tmp_path / "cpu.max") is None
    (tmp_path / "cpu.max").write_text(text)
    assert resources.cpu_quota(tmp_path / "cpu.max") == cores


@pytest.mark.parametrize(
    ("options", "stages"), [({}, 6), ({"devices": 2}, 3), ({"replicas": 2, "shards": 2}, 1)]
)
def test_the_default_is_a_stage_per_accelerator(options, stages):
    launcher = pa.Local(env={"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5", "JAX_PLATFORMS": "cuda"})
    pipe = pa.Pipeline([pa.Layer(lambda _, x: x)] * 9, launcher=launcher, **options)
    assert pipe._topology.stages == stages


def test_or_else_per_core_that_this_process_may_use():
    ours = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(ours)])
    try:
        assert pa.Local("cpu", {"JAX_PLATFORMS": "cpu"})._default_ranks(1) == 1
    finally:
        os.sched_setaffinity(0, ours)
    assert machine("cpu", 12).room(1) == 12


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 3))
def test_gpus_are_shared_only_when_they_run_out(count, ranks, devices):
    if devices > count:
        with pytest.raises(ValueError, match=f"needs {devices} different GPUs"):
            assign(machine("gpu", count), pa.Topology(ranks), devices)
        return
    assigned = assign(machine("gpu", count), pa.Topology(ranks), devices)
    assert any(own.gpu_share < 1 for own in assigned) == (ranks * devices > count)
    for gpu in machine("gpu", count).gpus:
        assert sum(own.gpu_share for own in assigned if gpu in own.gpus) <= 1 + 1e-9
    for rank, own in enumerate(assigned):
        others = {gpu for other in assigned[:rank] + assigned[rank + 1 :] for gpu in other.gpus}
        assert len(set(own.gpus)) == devices
        assert (own.gpu_share < 1) == bool(others & set(own.gpus))
        assert own.threads is None


@given(st.integers(1, 20), st.integers(1, 20))
def test_cores_are_divided_and_a_rank_beyond_them_gets_one_thread(count, ranks):
    hardware = machine("cpu", count)
    shares = [cores_of(hardware, rank, ranks) for rank in range(ranks)]
    threads = [own.threads for own in assign(hardware, pa.Topology(ranks), 1)]
    if ranks > count:
        assert (shares, threads) == ([[]] * ranks, [1] * ranks)
    else:
        assert [core for share in shares for core in share] == hardware.cores
        assert threads == list(map(len, shares))
        assert max(threads) - min(threads) <= 1


def test_tpu_chips_are_divided_and_never_shared():
    host = machine("tpu", 4)
    assert [own.chips for own in assign(host, pa.Topology(2), 2)] == [("#0", "#1"), ("#2", "#3")]
    with pytest.raises(ValueError, match="need 5 TPU chips"):
        assign(host, pa.Topology(5), 1)
    with pytest.raises(ValueError, match="devices=, not shards="):
        assign(host, pa.Topology(shards=2), 1)


def test_the_shards_of_a_stage_see_the_same_gpus():
    assigned = assign(machine("gpu", 3), pa.Topology(2, shards=2), 1)
    assert [own.gpus for own in assigned] == [("#0",), ("#1",), ("#2",), ("#0",)]
    assert [own.stage_gpus for own in assigned] == [("#0", "#1")] * 2 + [("#2", "#0")] * 2


@pytest.mark.parametrize(
    ("generation", "chips", "devices", "taken", "bounds"),
    [
        ("v5e", 8, 1, 1, "1,1,1"),
        ("v4", 4, 2, 2, "1,2,1"),
        ("8i", 4, 2, 2, "2,1,1"),
        ("v6e", 2, 2, 2, "2,1,1"),
        ("v5p", 2, 2, 2, "1,2,1"),
        ("v6e", 8, 4, 4, "2,2,1"),
        ("8i", 4, 4, 4, "4,1,1"),
        ("v5e", 8, 8, 8, "4,2,1"),
        ("v6e", 8, 8, 8, "2,4,1"),
        ("v4", 8, 8, 8, "2,2,2"),
        ("v5e", 8, 3, 4, "2,2,1"),
        ("v3", 4, 8, 4, "2,2,1"),  # it has two devices on a chip
    ],
)
def test_chips_have_the_bounds_of_jaxs_test_runner(generation, chips, devices, taken, bounds):
    host = machine("tpu", chips)._replace(tpu=tpu.Host(generation, chips))
    assigned = assign(host, pa.Topology(host.room(devices)), devices)
    assert [chip for own in assigned for chip in own.chips] == host.chips
    assert {(len(own.chips), own.chip_bounds) for own in assigned} == {(taken, bounds)}


def test_the_generation_is_read_from_the_pci_bus(tmp_path):
    assert tpu.find_host(tmp_path) == tpu.Host("", 0)
    chip, network, other = ("0x1ae0", "0x0076"), ("0x1ae0", "0x0042"), ("0x8086", "0x0076")
    bus = {"00:04.0": chip, "00:04.1": chip, "00:05.0": chip, "00:06.0": network, "00:07.0": other}
    for address, (vendor, device) in bus.items():
        (tmp_path / address).mkdir()
        (tmp_path / address / "vendor").write_text(vendor + "\n")
        (tmp_path / address / "device").write_text(device + "\n")
    assert tpu.find_host(tmp_path) == tpu.Host("7x", 2)


async def test_the_limit_on_open_files_is_raised_or_else_named():
    program = """if True:
        import asyncio, resource, pipeactor as pa
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 400))
        print(asyncio.run(pa.spawn(lambda group: group.rank, pa.Topology(3), pa.InProcess())))
        asyncio.run(pa.spawn(print, pa.Topology(64), pa.InProcess()))
    """
    with python("-c", program) as process:
        _, out, err = await finished(process)
    assert out == "[0, 1, 2]\n"
    assert "64 ranks need about" in err and "the limit is 400" in err
