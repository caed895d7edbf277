"""Host names, ports and routes."""

from __future__ import annotations

import ipaddress
import re
import socket


def split_address(address: str) -> tuple[str, int]:
    """`HOST:PORT` or `[IPV6]:PORT`."""
    if not isinstance(address, str):
        raise TypeError(f"an address must be a str like '127.0.0.1:7700', not {address!r}")
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not (host and port.isdecimal() and 0 < int(port) < 65536) or (":" in host) != bracketed:
        raise ValueError(f"an address must be HOST:PORT or [IPV6]:PORT, not {address!r}")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> str:
    """A numeric address. So that both ends choose alike, IPv4 comes first and loopback last."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise ValueError(f"the host {host!r} cannot be resolved: {error}") from None
    numeric = [str(entry[4][0]) for entry in found]
    return min(numeric, key=lambda address: (":" in address, is_loopback(address)))


def is_loopback_alias(host: str) -> bool:
    """Whether a name that other hosts may know this one by means loopback here, like 127.0.1.1."""
    means_loopback = re.fullmatch(r"[\d.]+|.*:.*|.*(localhost|loopback).*", host, re.IGNORECASE)
    return not means_loopback and is_loopback(resolve(host))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_wildcard(address: str) -> bool:
    return ipaddress.ip_address(address).is_unspecified


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def route_to(address: str) -> str:
    """This host's own address on its route to `address`. It asks the kernel and sends nothing."""
    with socket.socket(family(address), socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 1))
        except OSError as error:
            raise OSError(error.errno, f"no route to {address}: {error.strerror}") from None
        return str(probe.getsockname()[0])


def is_this_host(address: str) -> bool:
    return is_loopback(address) or is_wildcard(address) or route_to(address) == address
