"""Three hosts, which are network namespaces joined by veth pairs. The caller is on "head"."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pipeactor as pa
from scripts.privileges import WITHOUT, privileged
from tests.scale import isolation, network
from tests.scale.isolation import shell
from tests.support import finished

pytestmark = pytest.mark.privileged

NEEDS = "ip link add name hub type bridge && ip link add name v0 type veth && mount -t tmpfs x /run"
HEARTBEAT = 4.0


def build(folder, prefix):
    """Hosts 1 to 3. Each has a decoy interface too, and no host can resolve its own name."""
    mask = "64 nodad" if ":" in prefix else "24"
    privileged(socket.sethostname, "nameless")
    Path(folder, "here").write_text("127.0.0.1 localhost\n127.0.1.1 head\n")
    Path(folder, "there").write_text(f"127.0.0.1 localhost\n{prefix}1 head\n127.0.1.1 own\n")
    decoy = "ip link add name decoy type veth && ip address add 172.16.0.{}/24 dev decoy"
    shell(
        f"mount -t tmpfs x /run; mount --bind {folder}/here /etc/hosts",
        decoy.format(1) + " && ip link set decoy up",
        "ip link add name hub type bridge mcast_snooping 0; ip link set hub up",
        f"ip address add {prefix}1/{mask} dev hub",
    )
    for n in (2, 3):
        shell(
            f"ip netns add host{n}",
            f"ip netns exec host{n} sh -c '{decoy.format(n)} && ip link set decoy up'",
            f"ip link add name cable{n} type veth peer name eth netns host{n}",
            f"ip link set cable{n} master hub up",
            f"ip -n host{n} address add {prefix}{n}/{mask} dev eth",
            f"ip -n host{n} link set eth up; ip -n host{n} link set lo up",
        )


@contextlib.contextmanager
def stage(folder, host, *options, **env):
    enter = f'mount --bind {folder}/there /etc/hosts && exec "$@"'
    inside = [] if host == 1 else ["ip", "netns", "exec", f"host{host}", "sh", "-c", enter, "sh"]
    command = [*inside, *WITHOUT, sys.executable, "-m", "pipeactor.stage", *options]
    env = {**os.environ, "PIPEACTOR_COORDINATOR": "head:7700", **env}
    with privileged(
        subprocess.Popen, command, env=env, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def listening(pid):
    sockets = privileged(
        subprocess.check_output, ["nsenter", "-n", "-t", str(pid), "ss", "-Hltnp"], text=True
    )
    places = [line.split()[3] for line in sockets.splitlines() if f"pid={pid}," in line]
    return {place.rpartition(":")[0].strip("[]").removeprefix("::ffff:") for place in places}


async def train_then_cut_a_cable(folder, prefix):
    build(folder, prefix)
    with contextlib.ExitStack() as stack:
        stages = [
            stack.enter_context(process)
            for process in (
                stage(folder, 1, SLURM_PROCID="0", RANK="9"),
                stage(folder, 2, "--host", "own", OMPI_COMM_WORLD_RANK="1"),
                stage(folder, 2, "--host", f"{prefix}2", RANK="2"),
                stage(folder, 3, "--rank", "3", SLURM_PROCID="0"),
            )
        ]
        options = {"shards": 2, "heartbeat_timeout": HEARTBEAT, "start_timeout": 100}
        everywhere = pa.External("[::]:7700" if ":" in prefix else "0.0.0.0:7700")
        async with network.trainer(launcher=everywhere, **options) as trainer:
            long = [network.batch(2, seed, length=(9000,)) for seed in range(2)]
            await network.step_both(trainer, network.OneProcess(), *long)
            assert all(stats.bytes_pulled > 0 for stats in await trainer.stats())
            hosts = [listening(process.pid) for process in stages]
            assert hosts[0] == {"127.0.0.1", f"{prefix}1"}, hosts
            assert hosts[1:] == [{f"{prefix}{n}"} for n in (2, 2, 3)], hosts

            shell("ip link set cable3 down")
            cut = time.monotonic()
            with pytest.raises(pa.StageLost, match="unreachable") as caught:
                await trainer.step(*long[0])
            assert time.monotonic() - cut < HEARTBEAT + 5
            assert (caught.value.rank, caught.value.stage) == (3, 1)
        assert [(await finished(process, 30))[0] for process in stages[:2]] == [0, 0]


@pytest.mark.full
@pytest.mark.parametrize(
    "prefix", [pytest.param("10.1.0.", marks=pytest.mark.full), "fd00::"], ids=["IPv4", "IPv6"]
)
def test_stages_on_three_hosts_train_until_a_link_goes_down(tmp_path, prefix):
    needs = NEEDS + (" && ip address add fd00::1/64 dev hub" if ":" in prefix else "")
    isolation.run(train_then_cut_a_cable, tmp_path, prefix, needs=needs)


async def give_unreachable_addresses(folder):
    build(folder, "10.1.0.")
    with (
        stage(folder, 2, "--rank", "0", "--host", "127.0.0.1") as hidden,
        stage(folder, 2, "--rank", "0", "--coordinator", "10.2.0.1:7700") as unrouted,
    ):
        for process, words in (hidden, "--host 127.0.0.1 is no address"), (unrouted, "no route"):
            code, _, err = await finished(process)
            assert code == 1 and words in err, err
    with (
        stage(folder, 1, "--rank", "0", "--host", "127.0.0.1"),
        stage(folder, 2, "--rank", "1"),
        pytest.raises(ValueError, match=r"rank 1 cannot reach from 10\.1\.0\.2.*give 10\.1\.0\.1"),
    ):
        await network.trainer(launcher=pa.External("0.0.0.0:7700")).start()


@pytest.mark.full
def test_addresses_that_cannot_work_are_refused_with_the_reason(tmp_path):
    isolation.run(give_unreachable_addresses, tmp_path, needs=NEEDS)


async def listen_by_name(folder):
    build(folder, "10.1.0.")
    with open("/etc/hosts", "a") as names:  # the copy that `build` mounted
        names.write("127.0.1.1 both\n10.1.0.1 both\n")
    layers = [pa.Layer(lambda _, x: x + 1, jit=False)]
    for name, host, address in ("head", 1, "127.0.1.1"), ("both", 2, "10.1.0.1"):
        with stage(folder, host, "--rank", "0"):
            async with pa.Pipeline(layers, stages=1, launcher=pa.External(f"{name}:7700")) as pipe:
                assert await pipe(1) == 2
                assert listening(os.getpid()) == {address}


@pytest.mark.full
def test_a_name_is_listened_to_on_its_one_address_and_a_loopback_one_gets_advice(tmp_path):
    output = isolation.run(listen_by_name, tmp_path, needs=NEEDS)
    (warning,) = [line for line in output.splitlines() if "resolves to" in line]
    assert warning.startswith("head resolves to 127.0.1.1 here")
    assert 'External("0.0.0.0:7700")' in warning
