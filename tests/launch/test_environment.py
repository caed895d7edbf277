import os

import jax
import pytest

import pipeactor as pa
from pipeactor.launch.environment import (
    CPU_DEFAULTS,
    ONE_HEAP,
    Assignment,
    Slice,
    worker_environment,
)

STALE = {
    "MEGASCALE_COORDINATOR_ADDRESS": "old-host",
    "MEGASCALE_NUM_SLICES": "8",
    "MEGASCALE_SLICE_ID": "7",
}
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
FRACTION, OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


def environment(inherited=None, given=None, platform=None, path=(), **assignment):
    assigned = Assignment(**assignment)
    return worker_environment(inherited or {}, given or {}, platform, assigned, "secret", path)


@pytest.mark.parametrize(
    ("inherited", "given", "platform", "expected"),
    [
        (None, None, None, None),
        (None, None, "cpu", "cpu"),
        (None, None, "gpu", "cuda,cpu"),
        (None, None, "tpu", "tpu,cpu"),
        ("", None, "cpu", "cpu"),
        ("cpu", None, "tpu", "cpu"),
        ("cpu", "rocm", "gpu", "rocm"),
    ],
)
def test_the_users_jax_platforms_wins_over_platform(inherited, given, platform, expected):
    sources = [{} if value is None else {"JAX_PLATFORMS": value} for value in (inherited, given)]
    assert environment(*sources, platform).get("JAX_PLATFORMS") == expected


@pytest.mark.parametrize("source", ["inherited", "given"])
def test_what_is_assigned_replaces_what_was_there(source):
    old = {**STALE, "CUDA_VISIBLE_DEVICES": "0,1,2,3", "PIPEACTOR_TOKEN": "old"}
    env = environment(**{source: old}, gpus=("2", "3"), slice=Slice("10.0.0.1", 2, 1))
    assert [env[name] for name in old] == ["10.0.0.1", "2", "1", "2,3", "secret"]


def test_a_single_slice_inherits_no_other_jobs_slices():
    assert not STALE.keys() & environment(STALE, platform="tpu").keys()


@pytest.mark.parametrize("source", ["inherited", "given"])
def test_every_default_yields_to_the_user(source):
    assignment = {"threads": 3, "gpu_share": 1 / 3, "slice": Slice("h", 2, 0)}
    defaults = (
        CPU_DEFAULTS | ONE_HEAP | {"NPROC": "3", "OMP_NUM_THREADS": "3", PREALLOCATE: "false"}
    )
    defaults |= {"MEGASCALE_PORT": "8081", FRACTION: "0.3"}
    assert defaults.items() <= environment(**assignment).items()
    mine = dict.fromkeys(defaults, "mine")
    assert mine.items() <= environment(**{source: mine}, **assignment).items()


def test_one_heap_is_only_for_a_few_threads_whose_allocator_the_user_has_left_alone():
    assert "MALLOC_MMAP_MAX_" not in environment(threads=16)
    assert "MALLOC_MMAP_MAX_" not in environment({"MALLOC_MMAP_THRESHOLD_": "65536"}, threads=1)


def test_a_rank_with_its_own_gpu_preallocates_and_has_no_cpu_settings():
    assert not {PREALLOCATE, FRACTION, "NPROC", *CPU_DEFAULTS} & environment(gpus=("0",)).keys()


@pytest.mark.parametrize(
    ("inherited", "given"),
    [
        ({OLD_FRACTION: ".2"}, {}),
        ({}, {OLD_FRACTION: ".2"}),
        ({OLD_FRACTION: ".9"}, {FRACTION: ".2"}),
        ({FRACTION: ".9"}, {OLD_FRACTION: ".2"}),
    ],
)
def test_a_rank_never_gets_both_names_of_the_memory_fraction(inherited, given):
    env = environment(inherited, given, gpu_share=0.5)
    assert {name: env[name] for name in env if "FRACTION" in name} == (given or inherited)


def test_a_shard_sees_its_neighbours_gpus_and_takes_its_own():
    stale = {"JAX_LOCAL_DEVICE_IDS": "7"}
    env = environment(stale, gpus=("6", "7"), stage_gpus=("4", "5", "6", "7"))
    assert (env["CUDA_VISIBLE_DEVICES"], env["JAX_LOCAL_DEVICE_IDS"]) == ("4,5,6,7", "2,3")
    assert environment(stale, gpus=("6",))["JAX_LOCAL_DEVICE_IDS"] == "0"


def test_a_rank_with_chips_is_a_slice_of_its_own_whatever_its_host_belongs_to():
    own = {"chips": ("2", "3"), "chip_bounds": "1,2,1", "chip_port": 8500}
    expected = {
        "TPU_VISIBLE_CHIPS": "2,3",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,2,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_PORT": "8500",
        "TPU_PROCESS_ADDRESSES": "localhost:8500",
        "CLOUD_TPU_TASK_ID": "0",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    theirs = dict.fromkeys(expected, "theirs")
    assert expected.items() <= environment(theirs, **own).items()
    assert "TPU_HOST_BOUNDS" not in environment({"TPU_HOST_BOUNDS": "1,1,4"}, **own)
    given = environment(given=theirs, **own)
    assert [name for name in expected if given[name] == "theirs"] == [
        "TPU_CHIPS_PER_PROCESS_BOUNDS",
        "TPU_PROCESS_BOUNDS",
        "ALLOW_MULTIPLE_LIBTPU_LOAD",
    ]


def test_devices_replaces_an_inherited_device_count_but_not_a_given_one():
    flag = {"XLA_FLAGS": "--xla_force_host_platform_device_count=8"}
    variable = {"JAX_NUM_CPU_DEVICES": "8"}
    assert environment(flag | variable, devices=2)["JAX_NUM_CPU_DEVICES"] == "2"
    assert environment(given=variable)["JAX_NUM_CPU_DEVICES"] == "8"
    assert "JAX_NUM_CPU_DEVICES" not in environment(variable, flag)


def test_the_import_path_and_that_nothing_is_modified():
    inherited, given = {"PYTHONPATH": "/b", "KEPT": "1"}, {"PYTHONPATH": "/first"}
    env = environment(inherited, given, "cpu", ["/a", "/b"], threads=1)
    assert (env["PYTHONPATH"], env["KEPT"]) == ("/first:/a:/b", "1")
    assert (inherited, given) == ({"PYTHONPATH": "/b", "KEPT": "1"}, {"PYTHONPATH": "/first"})


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"platform": "cuda"}, ValueError, "platform must be 'cpu', 'gpu', 'tpu'"),
        ({"platform": 1}, TypeError, "platform must be a str"),
        ({"env": ["A=1"]}, TypeError, "env must be a dict"),
        ({"env": {"A": 1}}, TypeError, "'A' has a int"),
        ({"env": {"A=B": "1"}}, ValueError, "cannot be an environment variable"),
        ({"env": {"A": "\0"}}, ValueError, "cannot be an environment variable"),
    ],
)
def test_bad_options_of_local(options, error, words):
    with pytest.raises(error, match=words):
        pa.Local(**options)


async def test_local_ranks_start_with_their_environment_and_cores(monkeypatch):
    def main(group):
        assert jax.config.values["jax_cuda_visible_devices"] == "0"
        return dict(os.environ), sorted(os.sched_getaffinity(0)), jax.device_count()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
    monkeypatch.delenv(PREALLOCATE, raising=False)
    launcher = pa.Local(platform="gpu", env={"COLOUR": "red"})
    envs, cores, devices = zip(*await pa.spawn(main, pa.Topology(2), launcher), strict=True)
    assert [env["CUDA_VISIBLE_DEVICES"] for env in envs] == ["5", "3"]
    assert all(env["COLOUR"] == "red" and PREALLOCATE not in env for env in envs)
    assert devices == (1, 1)
    ours = sorted(os.sched_getaffinity(0))
    assert cores[0] + cores[1] == (ours if len(ours) > 1 else ours * 2)


async def test_a_gpu_that_is_not_there_is_an_error_and_not_a_cpu(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    launcher = pa.Local(platform="gpu", env={"CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(ValueError, match="asks for a GPU, but JAX can use none"):
        await pa.spawn(print, pa.Topology(), launcher)
