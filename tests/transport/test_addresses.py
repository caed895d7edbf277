"""What needs several hosts is in tests/scale/test_hosts.py."""

import socket

import pytest

from pipeactor.stage.main import find_auth, parse
from pipeactor.transport.sockets import addresses


@pytest.mark.parametrize(
    ("address", "parts"),
    [("10.0.0.1:80", ("10.0.0.1", 80)), ("node-1:1", ("node-1", 1)), ("[::1]:7700", ("::1", 7700))],
)
def test_an_address_splits_and_joins(address, parts):
    assert addresses.split_address(address) == parts
    assert addresses.join_address(*parts) == address


@pytest.mark.parametrize("address", ["host", ":80", "h:", "h:0", "h:65536", "::1:80", "[h]:80"])
def test_a_malformed_address_shows_the_right_form(address):
    with pytest.raises(ValueError, match=r"HOST:PORT or \[IPV6\]:PORT"):
        addresses.split_address(address)


def test_a_name_that_is_no_name():
    with pytest.raises(ValueError, match="cannot be resolved"):
        addresses.resolve("a..b")


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "localhost"])
def test_whoever_says_loopback_means_it(host):
    assert addresses.is_loopback(addresses.resolve(host))
    assert not addresses.is_loopback_alias(host)


def test_the_route_to_loopback_is_loopback():
    assert addresses.route_to("127.0.1.1") == "127.0.0.1"
    assert addresses.is_this_host("127.0.1.1")
    assert addresses.family("::1") == socket.AF_INET6


@pytest.fixture
def outside_a_job(monkeypatch):
    for name in ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "RANK", "PIPEACTOR_COORDINATOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.usefixtures("outside_a_job")
class TestTheStagesOptions:
    def test_the_rank_comes_from_the_first_source_that_has_one(self, monkeypatch):
        for rank, name in enumerate(["RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"]):
            monkeypatch.setenv(name, str(rank))
            assert parse([]).rank == rank
        assert parse(["--rank", "0"]).rank == 0

    @pytest.mark.parametrize(("value", "words"), [("", "give --rank"), ("x", "RANK=x is not a")])
    def test_a_missing_or_bad_rank(self, monkeypatch, capsys, value, words):
        monkeypatch.setenv("RANK", value)
        with pytest.raises(SystemExit):
            parse([])
        assert words in capsys.readouterr().err

    def test_a_given_host_is_kept_and_a_found_one_may_move(self):
        found, coordinator = find_auth(parse(["--rank", "0"]))
        assert (found.host, found.movable) == ("127.0.0.1", True)
        assert coordinator == "tcp://127.0.0.1:7700"
        given, _ = find_auth(parse(["--rank", "0", "--host", "127.0.0.2"]))
        assert (given.host, given.movable) == ("127.0.0.2", False)

    def test_every_interface_is_no_host(self):
        with pytest.raises(ValueError, match="no address that other ranks could connect to"):
            find_auth(parse(["--rank", "0", "--host", "0.0.0.0"]))
